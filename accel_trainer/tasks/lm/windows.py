"""A run of tokens, cut into examples."""

import math

import numpy as np
import torch
from torch import Tensor

from accel_trainer import BatchDataset, Draw
from accel_trainer.tasks.lm.tokenizer import UNKNOWN, Tokens

IGNORED = -100


class Windows(BatchDataset):
    """Windows side by side, in which every token but the very first is a target once.

    With `shifted`, a label is the token after its input. Otherwise labels copy the inputs, for a model that shifts
    them itself; it can then score one token fewer in each window, so the windows lie one closer together.
    """

    def __init__(self, tokens: Tokens, context: int, shifted: bool, training: bool, filler: int = 0) -> None:
        """`filler` is the input that stands for padding, and for a character outside the vocabulary."""
        self.tokens, self.shifted, self.training, self.filler = tokens, shifted, training, filler
        self.stride = context if shifted else context - 1

    def __len__(self) -> int:
        targets = len(self.tokens) - 1
        return targets // self.stride if self.training else math.ceil(targets / self.stride)

    def batch(self, draw: Draw) -> dict[str, Tensor]:
        """`input_ids` and `labels`, (batch, context), and `targets`, which are the labels that the loss counts."""
        starts = draw.indices * self.stride
        if self.training:
            # Each epoch cuts at new places, so that a token is seen with another context. The last window wraps round.
            starts = starts + draw.epochs * round(self.stride * 0.618) % self.stride
        places = starts[:, None] + np.arange(self.stride + 1)
        window = self.tokens.take(places, mode="wrap").astype(np.int64)
        absent = window == UNKNOWN if self.training else (window == UNKNOWN) | (places >= len(self.tokens))
        inputs, labels = np.where(absent, self.filler, window), np.where(absent, IGNORED, window)
        targets = torch.from_numpy(labels[:, 1:].copy())
        if self.shifted:
            return {"input_ids": torch.from_numpy(inputs[:, :-1].copy()), "labels": targets, "targets": targets}
        return {"input_ids": torch.from_numpy(inputs), "labels": torch.from_numpy(labels), "targets": targets}
