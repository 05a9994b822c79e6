"""The built-in detector, on its own backbone or timm's, and a user's model that returns the same maps."""

import logging
from dataclasses import replace

import torch
from torch import nn

from accel_trainer import ParameterGroup, build_user_model
from accel_trainer.tasks.detection.models.architecture import Weights
from accel_trainer.tasks.detection.models.backbones import TRIAL_SIZE, TimmBackbone
from accel_trainer.tasks.detection.models.convolutions import use_quick_convolutions
from accel_trainer.tasks.detection.models.dense_head import DenseArchitecture
from accel_trainer.tasks.detection.models.detector import Detector, Head

log = logging.getLogger(__name__)


class BuiltInArchitecture(DenseArchitecture):
    def build(self, weights_follow: bool) -> nn.Module:
        config = self.config.model
        if config.backbone is None:
            model = Detector(config.name, len(self.classes))
        else:
            backbone = TimmBackbone(
                config.backbone,
                download=config.pretrained and not weights_follow,
                keeps_statistics=config.pretrained and config.frozen_norms,
            )
            model = Detector(config.name, len(self.classes), backbone)
            self.check_maps(model, f"--model.backbone {config.backbone}")
            use_quick_convolutions(backbone.body, torch.zeros(1, 3, TRIAL_SIZE, TRIAL_SIZE))
            if config.pretrained:
                self._freeze(backbone)
        return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _freeze(self, backbone: TimmBackbone) -> None:
        config = self.config.model
        if config.backbone_lr == 0:
            backbone.requires_grad_(False)
            return
        backbone.freeze_up_to(config.frozen_stride)
        strides = backbone.strides
        if config.frozen_stride and not strides[0] <= config.frozen_stride < strides[-1]:
            log.warning(
                "--model.frozen-stride %d freezes %s of %s, whose strides are %s.",
                config.frozen_stride,
                "nothing" if config.frozen_stride < strides[0] else "all",
                config.backbone,
                ", ".join(map(str, strides)),
            )

    def adapt_weights(self, model: nn.Module, weights: Weights, stored_classes: list[str]) -> Weights:
        return keep_shared_classes(model, weights, stored_classes, self.classes)

    def parameter_groups(self, model: nn.Module, groups: list[ParameterGroup]) -> list[ParameterGroup]:
        groups = with_output_layers_not_hidden(model, groups)
        if not self.config.model.has_pretrained_backbone:
            return groups
        in_backbone = set(model.get_submodule("backbone").parameters())
        new_groups = []
        pretrained_groups = []
        for group in groups:
            new = [parameter for parameter in group.parameters if parameter not in in_backbone]
            pretrained = [parameter for parameter in group.parameters if parameter in in_backbone]
            new_groups.append(replace(group, parameters=new))
            # Pretrained weights are left to AdamW, whose steps are gentler and, for large filters, far cheaper.
            pretrained_groups.append(ParameterGroup(pretrained, group.decay, lr_scale=self.config.model.backbone_lr))
        return new_groups + pretrained_groups


def keep_shared_classes(model: nn.Module, weights: Weights, stored_classes: list[str], classes: list[str]) -> Weights:
    """Fit weights to other classes: one that both lists name keeps its row in the heads, and the rest start afresh."""
    stored_rows = {name: row for row, name in enumerate(stored_classes)}
    adapted = dict(weights)
    for key, fresh in model.state_dict().items():
        if ".classes." not in key or key not in weights or weights[key].shape[1:] != fresh.shape[1:]:
            continue
        adapted[key] = fresh.clone()
        for row, name in enumerate(classes):
            if name in stored_rows:
                adapted[key][row] = weights[key][stored_rows[name]]
    return adapted


def with_output_layers_not_hidden(model: nn.Module, groups: list[ParameterGroup]) -> list[ParameterGroup]:
    """Move each head's two output layers out of the hidden group, which by default lacks only the very last layer."""
    hidden, other, vectors = groups
    heads = [module for module in model.modules() if isinstance(module, Head)]
    output_weights = {layer.weight for head in heads for layer in (head.sides, head.classes)}
    staying = [parameter for parameter in hidden.parameters if parameter not in output_weights]
    moving = [parameter for parameter in hidden.parameters if parameter in output_weights]
    return [replace(hidden, parameters=staying), replace(other, parameters=other.parameters + moving), vectors]


class UserArchitecture(DenseArchitecture):
    """A user's model, `--model.name module:factory`, which returns the same maps as the built-in detector.

    Its layers are unknown, unless the factory returns a `Detector`, say around a backbone of its own.
    """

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
