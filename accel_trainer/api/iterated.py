"""An IterableDataset under `fit`: the examples of one pass after another, each at its own position."""

import bisect
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from accel_trainer.data.sketch import Sketch, sketch_of_values
from accel_trainer.errors import UsageError
from accel_trainer.io.splits import Split
from accel_trainer.runtime.seeding import derive_seed, own_randomness, seed_globals
from accel_trainer.task import Batch, Draw, Stream

MOST_COUNTED = 10_000_000  # A pass with more examples is taken to have no end.
TRIED_EXAMPLES = 4
_END = object()


class Iterated(Stream):
    """Every process reads all the examples, and keeps its own. To go back, it reads a pass again from its start."""

    can_rewind = True

    def __init__(self, examples: Any, collate: Callable[[list[Any]], Batch], split: Split, seed: int) -> None:
        self.iterable = examples
        self.collate = collate
        self.split = split
        #: The position at which each pass began, so that a resume need read only the latest.
        self.pass_starts = [0]
        self._seed = seed
        self._size = len(examples) if hasattr(examples, "__len__") and split == "train" else self.ENDLESS
        self._iterator: Iterator[Any] | None = None
        self._pass = 0
        self._position = 0

    def __len__(self) -> int:
        return self._size

    def count(self) -> None:
        """Read one pass, so that there are epochs. A held-out split's own length is not trusted: it may be a guess."""
        if self._size != self.ENDLESS:
            return
        with own_randomness(0):
            self._size = sum(1 for _ in islice(self._read(0), MOST_COUNTED + 1))
        if self._size > MOST_COUNTED:
            remedy = "Give every span in updates" if self.split == "train" else "Give a part of it"
            raise UsageError(f"The {self.split} data has no end within {MOST_COUNTED:,} examples. {remedy}.")

    def first_examples(self) -> Sketch:
        """It is refused unless a second pass begins with the same ones, since a resume could not be exact."""
        with own_randomness(0):
            first, again = (sketch_of_values(list(islice(self._read(0), TRIED_EXAMPLES))) for _ in range(2))
        if not first.matches(again):
            raise UsageError(
                f"The {self.split} data gives other examples when it is read again, so a run could not resume. Let its "
                "__iter__ begin anew, and draw from the global generators or from the epoch that set_epoch gives."
            )
        return first

    def go_by(self, pass_starts: list[int]) -> None:
        """Those that a checkpoint has."""
        self.pass_starts = list(pass_starts)
        self._iterator = None

    def batch(self, draw: Draw) -> Batch:
        positions = draw.indices if draw.positions is None else draw.positions
        return self.collate([self._example_at(position) for position in positions.tolist()])

    def _example_at(self, position: int) -> Any:
        number = bisect.bisect_right(self.pass_starts, position) - 1
        if self._iterator is None or position < self._position or number > self._pass:
            self._begin(number)
        while True:
            assert self._iterator is not None
            example = next(self._iterator, _END)
            if example is not _END:
                self._position += 1
                if self._position > position:
                    return example
            elif self._position == self.pass_starts[self._pass]:
                raise UsageError(f"Pass {self._pass + 1} over the {self.split} data gave no examples.")
            else:
                self.pass_starts[self._pass + 1 :] = [self._position]
                self._begin(self._pass + 1)

    def _begin(self, number: int) -> None:
        self._pass = number
        self._position = self.pass_starts[number]
        self._iterator = self._read(number)

    def _read(self, number: int) -> Iterator[Any]:
        """One pass. The global generators are seeded for each example, since the model draws from them in between."""
        if hasattr(self.iterable, "set_epoch"):
            self.iterable.set_epoch(number)
        seed = derive_seed(self._seed, self.split, number)
        seed_globals(seed)
        for place, example in enumerate(self.iterable):
            yield example
            seed_globals(derive_seed(seed, place))
