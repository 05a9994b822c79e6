"""Timing work that a GPU does later than it is asked to, without waiting for it."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Stopwatch:
    def __init__(self) -> None:
        self._seconds = 0.0
        self._pending: deque[tuple[Any, Any]] = deque()  # Events before and after work on the GPU.

    @property
    def seconds(self) -> float:
        """Of all the work that has ended."""
        self._collect()
        return self._seconds

    def _collect(self) -> None:
        while self._pending and self._pending[0][1].query():
            start, end = self._pending.popleft()
            self._seconds += start.elapsed_time(end) / 1000

    @contextmanager
    def running(self, on_the_gpu: bool) -> Iterator[None]:
        if not on_the_gpu:
            began = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - began
            return
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()
        yield
        end.record()
        self._pending.append((start, end))
        self._collect()  # So that events do not pile up when nobody asks.
