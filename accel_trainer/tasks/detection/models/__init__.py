"""The detectors that the recipe trains. The rest of the task sees each through `Architecture`."""

from typing import Any

from accel_trainer.tasks.detection.config import MODEL_SIZES, DetectionConfig
from accel_trainer.tasks.detection.models.architecture import Architecture
from accel_trainer.tasks.detection.models.built_in import BuiltInArchitecture, UserArchitecture


def choose_architecture(config: DetectionConfig, classes: list[str]) -> Architecture[Any]:
    if config.model.name in MODEL_SIZES:
        return BuiltInArchitecture(config, classes)
    return UserArchitecture(config, classes)
