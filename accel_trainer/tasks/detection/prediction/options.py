"""What `predict` is told, on the command line or from Python."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from accel_trainer import UsageError
from accel_trainer.tasks.detection.config import MIN_SIZE, NmsConfig, check_size
from accel_trainer.tasks.detection.data.resizing import Resizing
from accel_trainer.tasks.detection.models.architecture import Architecture
from accel_trainer.tasks.detection.prediction.finder import Finder


@dataclass(kw_only=True)
class Options:
    min_score: float | None = None
    """Lower scores are dropped. Default: the threshold that was chosen on validation data, or else 0.3."""
    size: int | None = None
    """Pixels along the longer side, as the model sees an image or a tile. Default: as in training."""
    tile: int | None = None
    """Search a large image in tiles of so many of its own pixels. About the size of the training photographs."""

    def finder(
        self, model: nn.Module, architecture: Architecture[Any], resizing: Resizing, limits: NmsConfig
    ) -> Finder:
        """`resizing` and `limits` hold what is not given here."""
        if self.min_score is not None:
            check_min_score(self.min_score)
            limits = replace(limits, min_score=self.min_score)
        if self.size is not None:
            check_size("--size", self.size)
            resizing = architecture.resizing(self.size)
        if self.tile is not None and self.tile < MIN_SIZE:
            raise UsageError(f"--tile {self.tile}: expected a tile's side in pixels, at least {MIN_SIZE}.")
        return Finder(model, architecture, resizing, limits, self.tile)


def check_min_score(min_score: float) -> None:
    if not 0 <= min_score < 1:
        raise UsageError(f"--min-score {min_score}: expected a number from 0 to below 1.")
