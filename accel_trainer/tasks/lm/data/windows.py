"""Tokens as a data set: running text cut into windows, or whole examples."""

import math

import numpy as np

from accel_trainer import BatchDataset, Draw
from accel_trainer.tasks.lm.data.packing import UNKNOWN, Example, Flags, Packer, TextBatch, Tokens

GOLDEN_SECTION = 0.618  # Steps of this share of a window stay far from all earlier ones.


class Windows(BatchDataset):
    """Windows side by side, in which every token but the first of a document is a target once."""

    def __init__(self, tokens: Tokens, trained: Flags | None, packer: Packer, training: bool) -> None:
        self.tokens = tokens
        self.trained = trained
        self.packer = packer
        self.training = training

    def __len__(self) -> int:
        windows = (len(self.tokens) - 1) / self.packer.length
        return math.floor(windows) if self.training else math.ceil(windows)

    def batch(self, draw: Draw) -> TextBatch:
        length = self.packer.length
        starts = draw.indices * length
        if self.training:
            # Each epoch cuts at new places, so that a token is seen with another context.
            shift_per_epoch = round(length * GOLDEN_SECTION)
            starts = starts + (draw.epochs * shift_per_epoch) % length
        places = starts[:, None] + np.arange(length + 1)

        # The last window wraps round in training, and is padded when it is scored.
        wrapped = places % len(self.tokens)
        tokens = self.tokens[wrapped].astype(np.int64)
        if not self.training:
            tokens[places >= len(self.tokens)] = UNKNOWN
        trained = None if self.trained is None else self.trained[wrapped]
        return self.packer.windows(tokens, trained)


class Examples(BatchDataset):
    def __init__(self, tokens: Tokens, trained: Flags, bounds: Tokens, packer: Packer) -> None:
        """Example i is tokens[bounds[i] : bounds[i + 1]]."""
        self.tokens = tokens
        self.trained = trained
        self.bounds = bounds
        self.packer = packer

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def example(self, index: int) -> Example:
        start, stop = self.bounds[index : index + 2]
        return Example(self.tokens[start:stop].astype(np.int64), self.trained[start:stop])

    def batch(self, draw: Draw) -> TextBatch:
        return self.packer.examples([self.example(index) for index in draw.indices])
