"""Backbones from timm, and keeping a pretrained model's batch norms as they are."""

import logging
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer import UsageError
from accel_trainer.tasks.detection.models.dense_head import STRIDES

log = logging.getLogger(__name__)

# Transformers are built for one image size unless told otherwise, and each family is told in its own way.
ANY_IMAGE_SIZE: list[dict[str, Any]] = [
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
    {},
]
TRIAL_SIZE = 64
DEFAULT_STATISTIC = (0.5, 0.5, 0.5)  # The mean and the standard deviation, for a model that states neither.


def keep_statistics(model: nn.Module) -> None:
    """Have batch norms keep what they learnt from large batches, which also makes a batch's images independent."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval()


class TimmBackbone(nn.Module):
    """A timm model's last features at each stride. Those of a model with one resolution, like a ViT, are resampled."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, download: bool, keeps_statistics: bool) -> None:
        super().__init__()
        self.body = _create_timm_model(name, download)
        stages = self.body.feature_info.get_dicts()  # type: ignore[union-attr,operator]
        self._reductions = [stage["reduction"] for stage in stages]
        self._keeps_statistics = keeps_statistics
        self._stage_indices = [_last_nearest(self._reductions, stride) for stride in STRIDES]
        self.channels = [stages[index]["num_chs"] for index in self._stage_indices]
        self._channels_last = "NHWC" in str(getattr(self.body, "output_fmt", ""))
        settings = getattr(self.body, "pretrained_cfg", {})
        for statistic in ("mean", "std"):
            values = torch.tensor(settings.get(statistic, DEFAULT_STATISTIC))
            self.register_buffer(statistic, values.view(3, 1, 1))

    @property
    def strides(self) -> list[int]:
        return sorted(set(self._reductions))

    def freeze_up_to(self, stride: int) -> None:
        """Freeze the weights that the features up to that stride depend on, which a trial's gradients show."""
        early_stages = [index for index, reduction in enumerate(self._reductions) if reduction <= stride]
        if not early_stages:
            return
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        with torch.enable_grad():
            features = self.body.eval()(torch.zeros(1, 3, TRIAL_SIZE, TRIAL_SIZE))[early_stages[-1]]
            gradients = torch.autograd.grad(features.sum(), parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad = gradient is None

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self._keeps_statistics:
            keep_statistics(self)
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        height, width = images.shape[2:]
        features = self.body((images - self.mean) / self.std)
        levels = []
        for index, stride in zip(self._stage_indices, STRIDES, strict=True):
            level = features[index]
            if self._channels_last:
                level = level.permute(0, 3, 1, 2)
            size = (height // stride, width // stride)
            if level.shape[2:] != size:
                level = F.interpolate(level, size, mode="bilinear")
            levels.append(level)
        return levels


def _last_nearest(reductions: list[int], stride: int) -> int:
    last_first = reversed(range(len(reductions)))
    return min(last_first, key=lambda index: abs(reductions[index] - stride))


def _create_timm_model(name: str, download: bool) -> nn.Module:
    import timm

    timm_name = name.removeprefix("timm/")
    if not timm.is_model(timm_name):
        similar = timm.list_models(f"{timm_name[:5]}*")[:5]
        hint = f" Similar names: {', '.join(similar)}." if similar else ""
        raise UsageError(f"--model.backbone {name} is not a timm model.{hint}")
    try:
        options = _options_for_any_size(timm_name)
    except RuntimeError as error:
        raise UsageError(f"--model.backbone {name} cannot be used: {error}") from None
    logging.getLogger("timm.models._builder").addFilter(_is_not_about_the_classifier)
    try:
        body = timm.create_model(timm_name, pretrained=download, features_only=True, **options)
    except Exception as error:  # The hub's client has errors of its own for each cause.
        cause = str(error).strip().splitlines()[0]
        raise UsageError(
            f"--model.backbone {name}: its weights could not be fetched ({cause}). "
            "Check the name and the network, or add --model.no-pretrained."
        ) from None
    if download:
        log.info("The backbone has the pretrained weights of timm/%s.", timm_name)
    return body


def _is_not_about_the_classifier(record: logging.LogRecord) -> bool:
    """timm warns that the classifier's weights are left over, which a backbone never uses."""
    return not record.getMessage().startswith("Unexpected keys")


def _options_for_any_size(timm_name: str) -> dict[str, Any]:
    """Find the options with which a model takes any size, by building it without its weights."""
    import timm

    for options in ANY_IMAGE_SIZE:
        try:
            timm.create_model(timm_name, features_only=True, **options)
        except (TypeError, AssertionError):
            continue
        return options
    return {}
