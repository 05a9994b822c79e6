"""The scale of the readings."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from accel_trainer.tasks.traffic.series import Floats, in_pieces


@dataclass
class Scaler:
    """One mean and one deviation for each channel, over all sensors."""

    mean: list[float]
    std: list[float]

    @classmethod
    def fit(cls, values: Floats) -> Self:
        """`values` is (steps, sensors, channels) of the training span, NaN where missing."""
        pieces = list(in_pieces(values))
        count = np.maximum(1, sum((~np.isnan(piece)).sum((0, 1)) for piece in pieces))
        mean = sum(np.nansum(piece, (0, 1), dtype=np.float64) for piece in pieces) / count
        variance = sum(np.nansum((piece - mean) ** 2, (0, 1)) for piece in pieces) / count
        return cls(mean.tolist(), [deviation or 1.0 for deviation in np.sqrt(variance).tolist()])
