"""What is known of a step besides its readings: covariates and public holidays."""

import logging
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.series import Covariate, Floats, listed

log = logging.getLogger(__name__)

MAX_CATEGORIES = 64
#: So much of each tail is left out of the mean and the deviation. One impossible value would squash all others.
CLIPPED_TAIL = 0.001
MAX_DEVIATIONS = 5.0


# Covariates


@dataclass
class Column:
    name: str
    categories: list[str] | None = None
    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def fit(cls, name: str, covariate: Covariate, training_steps: int) -> Self:
        known = covariate.values[:training_steps]
        known = known[~np.isnan(known)]
        if not known.size:
            raise UsageError(f"The covariate {name} has no value in the training span. Leave it out.")
        if covariate.categories is not None:
            numbers, counts = np.unique(known.astype(np.int64), return_counts=True)
            commonest = numbers[np.argsort(-counts, kind="stable")][:MAX_CATEGORIES]
            return cls(name, categories=sorted(covariate.categories[number] for number in commonest))
        ordinary = known.clip(*np.quantile(known, [CLIPPED_TAIL, 1 - CLIPPED_TAIL]))
        deviation = ordinary.std(dtype=np.float64) or known.std(dtype=np.float64) or 1.0
        return cls(name, mean=float(ordinary.mean(dtype=np.float64)), std=float(deviation))

    @property
    def width(self) -> int:
        """How many features the column makes."""
        return 2 if self.categories is None else len(self.categories)

    def values_of(self, covariate: Covariate) -> Floats:
        """A file's values, with categories numbered as they are here. Any other category is missing."""
        if self.categories is None or covariate.categories is None:
            return covariate.values
        if unknown := [category for category in covariate.categories if category not in self.categories]:
            log.warning(
                "%s: these are rare or absent in training, and count as missing: %s.", self.name, listed(unknown)
            )
        numbers = {category: number for number, category in enumerate(self.categories)}
        renumbered = np.array([*(numbers.get(each, np.nan) for each in covariate.categories), np.nan], np.float32)
        return renumbered[np.nan_to_num(covariate.values, nan=-1).astype(np.int64)]

    def features(self, values: Tensor) -> Tensor:
        """Scale numbers and one-hot encode categories: (...), NaN where missing, to (..., width)."""
        if self.categories is not None:
            return (values[..., None] == torch.arange(self.width, device=values.device)).float()
        missing = values.isnan()
        scaled = ((values - self.mean) / self.std).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        return torch.stack([torch.where(missing, 0.0, scaled), missing.float()], -1)
