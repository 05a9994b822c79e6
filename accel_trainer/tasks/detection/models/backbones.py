"""Backbones from timm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer import UsageError
from accel_trainer.tasks.detection.config import STRIDES

# Transformers are built for one image size unless told otherwise, and each family is told in its own way.
ANY_IMAGE_SIZE: list[dict[str, Any]] = [
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
    {},
]


class TimmBackbone(nn.Module):
    """The last features at each stride. A model with one resolution, such as a ViT, has its last three resampled."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, download: bool) -> None:
        super().__init__()
        self.body = _create(name, download)
        info = self.body.feature_info.get_dicts()  # type: ignore[union-attr,operator]
        self._picks = [
            min(reversed(range(len(info))), key=lambda index: abs(info[index]["reduction"] - stride))
            for stride in STRIDES
        ]
        self.channels = [info[index]["num_chs"] for index in self._picks]
        self._channels_last = "NHWC" in str(getattr(self.body, "output_fmt", ""))
        settings = getattr(self.body, "pretrained_cfg", {})
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(settings.get(key, (0.5,) * 3)).view(3, 1, 1))

    def forward(self, images: Tensor) -> list[Tensor]:
        features, levels = self.body((images - self.mean) / self.std), []
        for index, stride in zip(self._picks, STRIDES, strict=True):
            x = features[index].permute(0, 3, 1, 2) if self._channels_last else features[index]
            shape = images.shape[2] // stride, images.shape[3] // stride
            levels.append(x if x.shape[2:] == shape else F.interpolate(x, shape, mode="bilinear"))
        return levels


def _create(name: str, download: bool) -> nn.Module:
    import timm

    known = name.removeprefix("timm/")
    if not timm.is_model(known):
        similar = timm.list_models(f"{known[:5]}*")[:5]
        hint = f" Similar names: {', '.join(similar)}." if similar else ""
        raise UsageError(f"--model.backbone {name} is not a timm model.{hint}")
    for options in ANY_IMAGE_SIZE:
        try:
            timm.create_model(known, features_only=True, **options)
            break
        except (TypeError, AssertionError):
            continue
        except RuntimeError as error:
            raise UsageError(f"--model.backbone {name} cannot be used: {error}") from None
    try:
        return timm.create_model(known, pretrained=download, features_only=True, **options)
    except Exception as error:  # The hub's client has errors of its own for each cause.
        raise UsageError(
            f"--model.backbone {name}: its weights could not be fetched ({str(error).strip().splitlines()[0]}). "
            "Check the name and the network, or add --model.no-pretrained."
        ) from None
