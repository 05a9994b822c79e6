"""Tokens as a data set: running text cut into windows, or whole examples."""

import math

import numpy as np

from accel_trainer import BatchDataset, Draw
from accel_trainer.tasks.lm.data.packing import UNKNOWN, Example, Flags, Packer, TextBatch, Tokens


class Windows(BatchDataset):
    """Windows side by side, in which every token but the first of a document is a target once."""

    def __init__(self, tokens: Tokens, trained: Flags | None, packer: Packer, training: bool) -> None:
        self.tokens, self.trained, self.packer, self.training = tokens, trained, packer, training

    def __len__(self) -> int:
        windows = (len(self.tokens) - 1) / self.packer.length
        return math.floor(windows) if self.training else math.ceil(windows)

    def batch(self, draw: Draw) -> TextBatch:
        length = self.packer.length
        starts = draw.indices * length
        if self.training:
            # Each epoch cuts at new places, so that a token is seen with another context. The last window wraps round.
            starts = starts + draw.epochs * round(length * 0.618) % length
        places = starts[:, None] + np.arange(length + 1)
        tokens = self.tokens[places % len(self.tokens)].astype(np.int64)
        if not self.training:
            tokens[places >= len(self.tokens)] = UNKNOWN
        return self.packer.windows(tokens, None if self.trained is None else self.trained[places % len(self.tokens)])


class Examples(BatchDataset):
    def __init__(self, tokens: Tokens, trained: Flags, bounds: Tokens, packer: Packer) -> None:
        """Example i is tokens[bounds[i] : bounds[i + 1]]."""
        self.tokens, self.trained, self.bounds, self.packer = tokens, trained, bounds, packer

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def example(self, index: int) -> Example:
        place = slice(*self.bounds[index : index + 2])
        return Example(self.tokens[place].astype(np.int64), self.trained[place])

    def batch(self, draw: Draw) -> TextBatch:
        return self.packer.examples([self.example(index) for index in draw.indices])
