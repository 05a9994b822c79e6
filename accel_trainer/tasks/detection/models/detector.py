"""The built-in detector: a residual backbone, a two-way feature pyramid and an anchor-free head."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer.tasks.detection.boxes import BINS, SIDE_CHANNELS, bin_distances
from accel_trainer.tasks.detection.config import STRIDES

PRIOR_SCORE = 0.01
PRIOR_DISTANCE = 2.0  # In strides. From a flat distribution, first guesses would be far too large for small objects.


@dataclass(frozen=True)
class Size:
    widths: tuple[int, int, int, int]  # At strides 4 to 32.
    depths: tuple[int, int, int, int]  # Residual blocks at strides 4 to 32.
    pyramid: int
    head_depth: int


DIMENSIONS = {
    "pico": Size((16, 32, 48, 64), (0, 1, 1, 1), 32, 1),
    "nano": Size((24, 48, 80, 112), (0, 1, 1, 1), 48, 1),
    "small": Size((32, 64, 128, 192), (1, 2, 2, 1), 96, 2),
    "medium": Size((64, 128, 192, 320), (1, 2, 4, 2), 128, 2),
    "large": Size((64, 128, 256, 512), (2, 4, 6, 3), 192, 3),
}


def unit(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride + 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(*unit(width, width), *unit(width, width)[:2])
        nn.init.constant_(self.branch[-1].get_parameter("weight"), 0.3)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.branch(x))


class Backbone(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.channels = size.widths[-len(STRIDES) :]
        # Straight to a quarter of the size: on a CPU, one layer at half size would take a fifth of the update.
        entries = [unit(3, size.widths[0], 6, 4), *(unit(*pair, stride=2) for pair in itertools.pairwise(size.widths))]
        self.stages = nn.ModuleList(
            nn.Sequential(entry, *(Residual(width) for _ in range(depth)))
            for entry, width, depth in zip(entries, size.widths, size.depths, strict=True)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        features = [images - 0.5]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features[-len(STRIDES) :]


class Pyramid(nn.Module):
    """Meaning flows down to the fine level and detail back up. Pooling lets the top see objects that fill the image."""

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(unit(inputs, width, 1) for inputs in channels)
        self.context = unit(3 * width, width, 1)
        self.down = nn.ModuleList(unit(width, width) for _ in range(2))
        self.reduce = nn.ModuleList(unit(width, width, stride=2) for _ in range(2))
        self.up = nn.ModuleList(unit(width, width) for _ in range(2))

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        fine, middle, top = (lateral(x) for lateral, x in zip(self.lateral, features, strict=True))
        pooled = F.max_pool2d(top, 5, 1, 2)
        top = self.context(torch.cat([top, pooled, F.max_pool2d(pooled, 5, 1, 2)], 1))
        middle = self.down[0](middle + F.interpolate(top, scale_factor=2.0))
        fine = self.down[1](fine + F.interpolate(middle, scale_factor=2.0))
        middle = self.up[0](middle + self.reduce[0](fine))
        return [fine, middle, self.up[1](top + self.reduce[1](middle))]


class Head(nn.Module):
    def __init__(self, width: int, depth: int, classes: int) -> None:
        super().__init__()
        self.box_tower = nn.Sequential(*(unit(width, width) for _ in range(depth)))
        self.class_tower = nn.Sequential(*(unit(width, width) for _ in range(depth)))
        self.sides = nn.Conv2d(width, SIDE_CHANNELS, 1)
        self.classes = nn.Conv2d(width, classes, 1)
        with torch.no_grad():
            for layer in (self.sides, self.classes):
                layer.weight.normal_(std=0.01)
            self.sides.get_parameter("bias").view(4, BINS).copy_(-0.5 * (bin_distances() - PRIOR_DISTANCE).abs())
            self.classes.get_parameter("bias").fill_(math.log(PRIOR_SCORE / classes))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.sides(self.box_tower(x)), self.classes(self.class_tower(x))], 1)


class Detector(nn.Module):
    def __init__(self, name: str, classes: int, backbone: nn.Module | None = None) -> None:
        """A `backbone` gives features at the three strides, and lists their `channels`."""
        super().__init__()
        size = DIMENSIONS[name]
        self.backbone = backbone or Backbone(size)
        self.pyramid = Pyramid(self.backbone.channels, size.pyramid)  # type: ignore[arg-type]
        self.heads = nn.ModuleList(Head(size.pyramid, size.head_depth, classes) for _ in STRIDES)

    def forward(self, images: Tensor) -> list[Tensor]:
        """RGB from 0 to 1, (batch, 3, height, width), to one map for each stride, as `boxes.decode` reads them."""
        return [head(x) for head, x in zip(self.heads, self.pyramid(self.backbone(images)), strict=True)]
