"""The user's own model, `--model.name module:factory`, which returns the same maps as the built-in detector."""

import torch
from torch import nn

from accel_trainer import ParameterGroup, build_user_model
from accel_trainer.tasks.detection.models.architecture import Weights
from accel_trainer.tasks.detection.models.built_in import keep_shared_classes, with_output_layers_not_hidden
from accel_trainer.tasks.detection.models.dense import DenseArchitecture
from accel_trainer.tasks.detection.models.detector import Detector


class UserArchitecture(DenseArchitecture):
    """Its layers are unknown, unless the factory returns a `Detector`, say around a backbone of its own."""

    def build(self, weights_follow: bool) -> nn.Module:
        name = self.config.model.name
        model = build_user_model(name, classes=len(self.classes), outputs=self.map_channels)
        self.check_maps(model, f"--model.name {name}")
        return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def adapt_weights(self, model: nn.Module, weights: Weights, stored_classes: list[str]) -> Weights:
        if isinstance(model, Detector):
            return keep_shared_classes(model, weights, stored_classes, self.classes)
        return super().adapt_weights(model, weights, stored_classes)

    def parameter_groups(self, model: nn.Module, groups: list[ParameterGroup]) -> list[ParameterGroup]:
        if isinstance(model, Detector):
            return with_output_layers_not_hidden(model, groups)
        return groups
