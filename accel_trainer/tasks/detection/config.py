"""The detector's settings."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from accel_trainer import (
    BelowOne,
    Config,
    Count,
    EmaConfig,
    EvalConfig,
    Natural,
    NonNegative,
    OptimConfig,
    Positive,
    ScheduleConfig,
    Share,
    Span,
    UsageError,
    read_json,
    user_path,
)

MODEL_SIZES = ("pico", "nano", "small", "medium", "large")
METRICS = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large", "f1", "loss")

SIZE_MULTIPLE = 32  # Of the height and the width of what a model is given.
MIN_SIZE = 64
MAX_SIZE = 4096
DEFAULT_SIZE = 320
SYNTHETIC_SIZE = 128

WHAT_DATA_MAY_BE = "Give a folder of images and labels, or a data.yaml."

#: The defaults for a transformers detector.
FINE_TUNING: dict[str, object] = {
    "batch_size": 4,
    "optim.name": "adamw",
    "optim.betas": (0.9, 0.999),
    "optim.clip": 0.1,
    "schedule.warmup": "5%",
    "augment.mosaic": 0.0,
    "eval.at_start": True,
}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")

#: The --data settings that describe the files at --data.path, and so do not hold for another path.
OF_THE_FILES = ("val_path", "test_path", "format", "voc_origin", "box_format", "subset", "skip_bad")


@dataclass
class ImagesConfig:
    """The images and their boxes."""

    path: Annotated[str | tuple[str, ...] | None, tyro.conf.arg(metavar="PATH [PATH ...]")] = None
    """One or more folders, data.yaml or annotation files, split lists or `datasets` sets. Default: synthetic shapes."""
    val_path: str | None = None
    """Validation data, in place of any in --data.path."""
    test_path: str | None = None
    """Test data, in place of any in --data.path."""
    val_fraction: BelowOne = 0.15
    """Where there is no validation split, the share of the training images that become one; 0 for none."""
    split_seed: Natural = 0
    """Decides that split."""
    size: Count | Literal["auto"] | None = None
    """An image's longer side: a multiple of 32, or auto to suit the boxes. Default: 320, or a pretrained detector's."""
    format: Literal["auto", "coco", "yolo", "voc", "labelme", "datasets"] = "auto"
    """Which labels to read, in a folder that has several kinds."""
    voc_origin: Literal["auto", "0", "1"] = "auto"
    """The number of the first pixel in VOC files. auto: 1, unless some box begins at 0."""
    box_format: Literal["xywh", "xyxy", "cxcywh"] = "xywh"
    """The four numbers of a box in a `datasets` set, in pixels."""
    skip_bad: bool = False
    """Leave out images that are corrupt or wrongly labelled, in place of stopping."""
    cache_mib: Natural = 512
    """Memory for decoded images in each process; 0 turns the cache off."""
    subset: str | None = None
    """The configuration of a `datasets` set that has several."""
    split_by: Literal["content", "count"] = "content"
    """content keeps versions of a photograph on one side. count holds out just that share, and seeks no versions."""

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(map(str, [self.path] if isinstance(self.path, str | Path) else self.path or ()))

    @property
    def fixed_size(self) -> int | None:
        return None if self.size == "auto" else self.size

    @property
    def pixels(self) -> int:
        """The pixels along an image's longer side, unless the boxes decide: `size`, or its default."""
        if self.fixed_size:
            return self.fixed_size
        return SYNTHETIC_SIZE if self.path is None else DEFAULT_SIZE


@dataclass
class AugmentConfig:
    """Random changes to the training images."""

    mosaic: Share = 0.6
    """The share of examples that are made of four images."""
    mosaic_until: Share = 0.7
    """The share of the run after which there are no more mosaics."""
    scale: NonNegative = 0.45
    """Images are enlarged or reduced by up to 1 + this."""
    shift: Share = 0.1
    """Images move by up to this share of their size."""
    flip: Share = 0.5
    """How often left and right are swapped."""
    flip_vertical: Share = 0.0
    """How often top and bottom are; 0.5 suits microscopy and aerial views."""
    colour: Share = 0.3
    """The largest relative change of brightness, contrast and saturation."""
    hue: NonNegative = 5.0
    """The largest turn of the hue, in degrees."""
    crop: Count | Literal["auto"] | None = None
    """Train on parts of the images, at most this many pixels a side, or auto: a large --data.size then costs little."""
    crop_on_object: Share = 0.7
    """The share of those parts that are placed on an object. The others are placed anywhere."""
    crop_by_class: bool = False
    """Choose among an image's classes first, and then among that one's objects, so that rare ones are seen more."""


@dataclass
class DetectorConfig:
    """The model."""

    name: str = "nano"
    """pico, nano, small, medium, large; a transformers detector's hub name or folder; or yours as module:factory."""
    backbone: str | None = None
    """A timm model, such as resnet18.a1_in1k, in place of the built-in backbone."""
    pretrained: bool = True
    """Start from the weights of the timm backbone, or of the transformers detector."""
    backbone_lr: NonNegative = 0.1
    """A pretrained backbone's learning rate, as a share of the rest's; under Muon, of --optim.adam-lr. 0 freezes it."""
    frozen_stride: Natural = 0
    """A pretrained timm backbone's stages up to this stride are not trained. They cost much and change little."""
    frozen_norms: bool = False
    """Its batch norms keep the statistics that they came with, which suits small batches."""

    @property
    def has_pretrained_backbone(self) -> bool:
        return self.backbone is not None and self.pretrained

    @property
    def is_from_transformers(self) -> bool:
        return self.name not in MODEL_SIZES and ":" not in self.name


@dataclass
class DetectionLossConfig:
    """The three losses, and which positions answer for which box."""

    box: NonNegative = 2.5
    """Weight of the generalised IoU loss."""
    dfl: NonNegative = 0.5
    """Weight of the distribution focal loss."""
    cls: NonNegative = 1.0
    """Weight of the class loss."""
    top_k: Count = 10
    """Positions per box."""
    alpha: NonNegative = 0.5
    """A position's alignment with a box is score^alpha * IoU^beta."""
    beta: Positive = 4.0
    """See alpha."""


@dataclass
class NmsConfig:
    """Which predictions are kept for scoring."""

    min_score: BelowOne = 0.002
    """Lower scores are dropped."""
    iou: Share = 0.6
    """Of two boxes of one class that overlap by more than this, the better stays."""
    max_boxes: Count = 300
    """Per image."""


@dataclass
class DetectionConfig(Config):
    inherited = (
        "model",
        "data.size",
        "data.val_fraction",
        "data.split_seed",
        "data.split_by",
        "augment",
        "loss",
        "nms",
    )
    inherited_unless = {("data.path",): tuple(f"data.{name}" for name in OF_THE_FILES)}  # noqa: RUF012
    paths = (*Config.paths, "data.path", "data.val_path", "data.test_path")
    required_paths = dict.fromkeys(("data.path", "data.val_path", "data.test_path"), WHAT_DATA_MAY_BE)
    common_flags = {  # noqa: RUF012 (a class variable in Config)
        "data.path": "images with COCO, YOLO, VOC or labelme labels; without it, synthetic shapes",
        "data.size": "pixels along an image's longer side",
        "model.name": "pico, nano, small, medium or large, or a transformers detector",
        "model.backbone": "a pretrained timm model, in place of the built-in backbone",
        **Config.common_flags,
    }

    duration: Span = 1250
    """Updates (500) or epochs (3ep). The synthetic shapes take 500."""
    batch_size: Count = 8
    """Images per update, over all processes."""
    optim: OptimConfig = field(default_factory=lambda: OptimConfig("muon", adam_lr=0.005, betas=(0.9, 0.99), clip=10.0))
    schedule: ScheduleConfig = field(default_factory=lambda: ScheduleConfig(warmup="2%", decay="70%"))
    ema: EmaConfig = field(default_factory=lambda: EmaConfig(decay=0.99))
    eval: EvalConfig = field(default_factory=lambda: EvalConfig(every="20%", metric="ap", mode="max"))
    data: ImagesConfig = field(default_factory=ImagesConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    model: DetectorConfig = field(default_factory=DetectorConfig)
    loss: DetectionLossConfig = field(default_factory=DetectionLossConfig)
    nms: NmsConfig = field(default_factory=NmsConfig)

    @property
    def usual_lr(self) -> float:
        if self.model.is_from_transformers:
            return {"muon": 4e-4, "sgd": 1e-2}.get(self.optim.name, 1e-4)
        return {"muon": 0.03, "sgd": 0.02}.get(self.optim.name, 0.003)

    def implied_settings(self) -> dict[str, object]:
        implied: dict[str, object] = {"optim.lr": self.usual_lr}
        if not self.model.is_from_transformers:  # Its size is in its own files.
            implied["data.size"] = self.data.pixels
        return implied

    def suited_defaults(self) -> dict[str, object]:
        suited: dict[str, object] = {"duration": 500} if self.data.path is None else {}
        if self.model.is_from_transformers:
            suited |= FINE_TUNING
        return suited

    @classmethod
    def for_pretrained(cls, name: str) -> list[str] | None:
        file = _config_file(name)
        return ["--model.name", name] if file is not None and names_a_detector(read_json(file)) else None

    def check(self) -> None:
        super().check()
        if self.data.path == ():
            raise UsageError(f"--data.path needs a value. {WHAT_DATA_MAY_BE}")
        self._check_model()
        check_size("--data.size", self.data.pixels)
        if isinstance(self.augment.crop, int):
            check_size("--augment.crop", self.augment.crop)
        self._check_metric()

    def _check_model(self) -> None:
        if self.model.backbone and self.model.name not in MODEL_SIZES:
            raise UsageError("--model.backbone is for the built-in detector. Leave it out with any other model.")

    def _check_metric(self) -> None:
        metric = self.eval.metric.removeprefix("val/")
        without_class = metric.split("/")[0]
        if without_class not in METRICS:
            raise UsageError(f"--eval.metric {metric}: expected one of {', '.join(METRICS)}.")
        mode = "min" if metric == "loss" else "max"
        if self.eval.mode != mode:
            raise UsageError(f"--eval.metric {metric} needs --eval.mode {mode}.")


def check_size(flag: str, size: int) -> None:
    if size % SIZE_MULTIPLE != 0 or not MIN_SIZE <= size <= MAX_SIZE:
        raise UsageError(
            f"{flag} {size}: expected a multiple of {SIZE_MULTIPLE} from {MIN_SIZE} to {MAX_SIZE}, "
            f"such as {DEFAULT_SIZE}."
        )


def names_a_detector(transformers_config: Mapping[str, Any]) -> bool:
    return any(str(name).endswith("ForObjectDetection") for name in transformers_config.get("architectures") or ())


def _config_file(name: str) -> Path | None:
    """The config of a transformers model in a folder or on the hub."""
    path = user_path(name)
    if (path / "config.json").is_file():
        return path / "config.json"
    if not _HUB_NAME.fullmatch(name) or path.parent.exists() or path.parts[0] == "runs":
        return None
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception:  # The client has an error for each cause. Loading it as a language model will name that.
        return None
