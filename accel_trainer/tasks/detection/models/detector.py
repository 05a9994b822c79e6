"""The built-in network: a residual backbone, a two-way feature pyramid and an anchor-free head."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation

from accel_trainer.tasks.detection.models.dense_head import BINS, SIDE_CHANNELS, STRIDES, bin_distances

PRIOR_SCORE = 0.01
#: On features that are already good, a prior above a rare class's share of the positions soon makes all of its weights
#: negative. Its objects then learn to switch every ReLU off, and their scores stay at the prior for good.
PRIOR_SCORE_ON_A_BACKBONE = 0.0005
PRIOR_DISTANCE = 2.0  # In strides. From a flat distribution, first guesses would be far too large for small objects.
PRIOR_SHARPNESS = 0.5  # How much a bin's first logit falls with each stride from that distance.
OUTPUT_STD = 0.01
RESIDUAL_GAIN = 0.3  # A residual branch's first scale.


@dataclass(frozen=True)
class Dimensions:
    widths: tuple[int, int, int, int]  # At strides 4 to 32.
    depths: tuple[int, int, int, int]  # Residual blocks at strides 4 to 32.
    pyramid_width: int
    head_depth: int


DIMENSIONS = {
    "pico": Dimensions(widths=(16, 32, 48, 64), depths=(0, 1, 1, 1), pyramid_width=32, head_depth=1),
    "nano": Dimensions(widths=(24, 48, 80, 112), depths=(0, 1, 1, 1), pyramid_width=48, head_depth=1),
    "small": Dimensions(widths=(32, 64, 128, 192), depths=(1, 2, 2, 1), pyramid_width=96, head_depth=2),
    "medium": Dimensions(widths=(64, 128, 192, 320), depths=(1, 2, 4, 2), pyramid_width=128, head_depth=2),
    "large": Dimensions(widths=(64, 128, 256, 512), depths=(2, 4, 6, 3), pyramid_width=192, head_depth=3),
}


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        last_norm = nn.BatchNorm2d(width)
        nn.init.constant_(last_norm.weight, RESIDUAL_GAIN)
        self.branch = nn.Sequential(
            *Conv2dNormActivation(width, width),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            last_norm,
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.branch(x))


class Backbone(nn.Module):
    def __init__(self, dimensions: Dimensions) -> None:
        super().__init__()
        widths = dimensions.widths
        self.channels = widths[-len(STRIDES) :]
        # Straight to a quarter of the size: on a CPU, one layer at half size would take a fifth of the update.
        # The padding is such that the size is divided by exactly the stride.
        downsamplers = [Conv2dNormActivation(3, widths[0], kernel_size=6, stride=4, padding=1)]
        for inputs, outputs in itertools.pairwise(widths):
            downsamplers.append(Conv2dNormActivation(inputs, outputs, stride=2))
        self.stages = nn.ModuleList()
        for downsampler, width, depth in zip(downsamplers, widths, dimensions.depths, strict=True):
            blocks = [Residual(width) for _ in range(depth)]
            self.stages.append(nn.Sequential(downsampler, *blocks))

    def forward(self, images: Tensor) -> list[Tensor]:
        x = images - 0.5
        features = []
        for stage in self.stages:
            x = stage(x)
            features.append(x)
        return features[-len(STRIDES) :]


class Pyramid(nn.Module):
    """Meaning flows down to the fine level and detail back up. Pooling lets the top see objects that fill the image."""

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(Conv2dNormActivation(inputs, width, kernel_size=1) for inputs in channels)
        self.context = Conv2dNormActivation(3 * width, width, kernel_size=1)
        self.down = nn.ModuleList(Conv2dNormActivation(width, width) for _ in range(2))
        self.reduce = nn.ModuleList(Conv2dNormActivation(width, width, stride=2) for _ in range(2))
        self.up = nn.ModuleList(Conv2dNormActivation(width, width) for _ in range(2))

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        fine = self.lateral[0](features[0])
        middle = self.lateral[1](features[1])
        top = self.lateral[2](features[2])

        pooled = F.max_pool2d(top, kernel_size=5, stride=1, padding=2)
        pooled_twice = F.max_pool2d(pooled, kernel_size=5, stride=1, padding=2)
        top = self.context(torch.cat([top, pooled, pooled_twice], 1))

        middle = self.down[0](middle + F.interpolate(top, scale_factor=2.0))
        fine = self.down[1](fine + F.interpolate(middle, scale_factor=2.0))

        middle = self.up[0](middle + self.reduce[0](fine))
        top = self.up[1](top + self.reduce[1](middle))
        return [fine, middle, top]


class Head(nn.Module):
    def __init__(self, width: int, depth: int, classes: int, prior: float) -> None:
        super().__init__()
        self.box_tower = nn.Sequential(*(Conv2dNormActivation(width, width) for _ in range(depth)))
        self.class_tower = nn.Sequential(*(Conv2dNormActivation(width, width) for _ in range(depth)))
        self.sides = nn.Conv2d(width, SIDE_CHANNELS, 1)
        self.classes = nn.Conv2d(width, classes, 1)

        side_prior = -PRIOR_SHARPNESS * (bin_distances() - PRIOR_DISTANCE).abs()
        with torch.no_grad():
            self.sides.weight.normal_(std=OUTPUT_STD)
            self.classes.weight.normal_(std=OUTPUT_STD)
            self.sides.get_parameter("bias").view(4, BINS).copy_(side_prior)
            self.classes.get_parameter("bias").fill_(math.log(prior / classes))

    def forward(self, x: Tensor) -> Tensor:
        side_logits = self.sides(self.box_tower(x))
        class_logits = self.classes(self.class_tower(x))
        return torch.cat([side_logits, class_logits], 1)


class Detector(nn.Module):
    """The built-in network. Another `backbone` must give features at the three strides, and list their `channels`."""

    def __init__(self, name: str, classes: int, backbone: nn.Module | None = None) -> None:
        super().__init__()
        dimensions = DIMENSIONS[name]
        width = dimensions.pyramid_width
        self.backbone = backbone or Backbone(dimensions)
        self.pyramid = Pyramid(self.backbone.channels, width)  # type: ignore[arg-type]
        prior = PRIOR_SCORE if backbone is None else PRIOR_SCORE_ON_A_BACKBONE
        self.heads = nn.ModuleList(Head(width, dimensions.head_depth, classes, prior) for _ in STRIDES)

    def forward(self, images: Tensor) -> list[Tensor]:
        """RGB from 0 to 1, (batch, 3, height, width), to one map for each stride, as `decode_maps` reads them."""
        levels = self.pyramid(self.backbone(images))
        return [head(level) for head, level in zip(self.heads, levels, strict=True)]
