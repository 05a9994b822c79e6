"""Using a sharded model when the processes do not all call it equally often, as in evaluating and sampling.

Gathering a block takes every process. So before each block a process says which one it wants, and all gather the
earliest that anyone wants. A process that has nothing left to compute goes on answering until no other has.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any


class Gatherer:
    def __init__(self, blocks: list[Any], least_of_all: Callable[[int], int]) -> None:
        """`least_of_all` is a collective: the least of the numbers that the processes give it."""
        self._blocks = blocks
        self._least_of_all = least_of_all
        self._nothing = len(blocks)  # What a process wants when it is idle.
        self._latest = self._nothing
        self._is_on = False

    @contextmanager
    def on_demand(self) -> Iterator[None]:
        """All processes must enter together, and call `serve` before any other collective within."""
        with ExitStack() as hooks:
            for number, block in enumerate(self._blocks):
                hooks.enter_context(block.register_forward_pre_hook(partial(self._ask_for, number), prepend=True))
            self._is_on = True
            yield  # After an error there is no one to serve: all processes end.
            self.serve()
            self._is_on = False

    def serve(self) -> None:
        """Gather what the others want, until all are idle."""
        while self._is_on and self._gather_earliest(self._nothing) != self._nothing:
            pass

    def _ask_for(self, number: int, block: object, inputs: object) -> None:
        while self._gather_earliest(number) != number:
            pass

    def _gather_earliest(self, wanted: int) -> int:
        # A block shards itself again after its forward pass. But this process may not have called it, or failed in it.
        if self._latest != self._nothing:
            self._blocks[self._latest].reshard()
        self._latest = self._least_of_all(wanted)
        if self._latest != self._nothing:
            self._blocks[self._latest].unshard()
        return self._latest
