"""The detection task."""

import json
import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from accel_trainer import (
    Draw,
    Evaluator,
    Exhibits,
    Loss,
    Moment,
    ParameterGroup,
    Progress,
    Split,
    Task,
    UsageError,
    build_user_model,
    read_json,
    replace_file,
    require_extra,
)

require_extra("Object detection", "detection", "cv2", "faster_coco_eval", "PIL", "timm", "torchvision", "yaml")

from accel_trainer.tasks.detection import export, metrics, pictures, predict, report
from accel_trainer.tasks.detection.boxes import SIDE_CHANNELS, decode
from accel_trainer.tasks.detection.config import SIZES, STRIDES, DetectionConfig
from accel_trainer.tasks.detection.data.batches import ImageBatch, LetterboxedImages, TrainingImages
from accel_trainer.tasks.detection.data.images import ImageCache
from accel_trainer.tasks.detection.data.samples import LabelledImages
from accel_trainer.tasks.detection.models.backbones import TimmBackbone
from accel_trainer.tasks.detection.models.dense_loss import detection_loss
from accel_trainer.tasks.detection.models.detector import Detector, Head
from accel_trainer.tasks.detection.readers.findings import Findings
from accel_trainer.tasks.detection.readers.loading import read_images

log = logging.getLogger(__name__)

CLASSES_FILE = "classes.json"
PICTURED_IMAGES = 8


class DetectionTask(Task[DetectionConfig]):
    name = "detection"
    weight_decay = 0.05

    def __init__(self, config: DetectionConfig) -> None:
        super().__init__(config)
        self.findings = Findings()
        self.found: dict[Split, metrics.Detections] = {}  # By the latest evaluation of each split.
        self._cache = ImageCache(config.data.pixels, config.data.cache_mib)
        self._stored_ids: dict[str, int] | None = None
        self._training, self._scoring_everything = True, False
        self._source = "synthetic shapes, since no --data.path was given"

    @cached_property
    def data(self) -> LabelledImages:
        known = None if self._training else self.classes
        loaded = read_images(self.config.data, known, all_as_val=self._scoring_everything)
        self._source, data, self.findings = loaded.source, loaded.images, loaded.findings
        log.info("%s", report.describe(self._source, data, self.findings, brief=True))
        return data

    @cached_property
    def category_ids(self) -> dict[str, int]:
        """The model's classes in order, each with its id in the data's own files."""
        if not self._training and self._stored_ids is not None:
            return self._stored_ids
        ids = self.data.splits["train"][0].category_ids
        return {name: ids.get(name, -1) for name in self.data.classes}

    @property
    def classes(self) -> list[str]:
        return list(self.category_ids)

    def dataset(self, split: Split) -> TrainingImages | LetterboxedImages | None:
        if split not in self.data.splits:
            return None
        return self._training_images() if split == "train" else self.letterboxed(split)

    def _training_images(self) -> TrainingImages:
        return TrainingImages(self.data.splits["train"], self._cache, self.config.augment)

    def letterboxed(self, split: Split) -> LetterboxedImages:
        return LetterboxedImages(self.data.splits[split], self._cache)

    def build_model(self) -> nn.Module:
        config, classes = self.config.model, len(self.classes)
        if config.name not in SIZES:
            model = build_user_model(config.name, classes=classes, outputs=SIDE_CHANNELS + classes)
            self._check_maps(model, f"--model.name {config.name}")
        elif config.backbone is None:
            model = Detector(config.name, classes)
        else:
            backbone = TimmBackbone(config.backbone, download=config.pretrained and self._stored_ids is None)
            model = Detector(
                config.name, classes, backbone.requires_grad_(not self._pretrained or config.backbone_lr > 0)
            )
            self._check_maps(model, f"--model.backbone {config.backbone}")
        return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def _pretrained(self) -> bool:
        return self.config.model.backbone is not None and self.config.model.pretrained

    @torch.no_grad()
    def _check_maps(self, model: nn.Module, flag: str) -> None:
        height, width = 2 * STRIDES[-1], 3 * STRIDES[-1]
        wanted = [(1, SIDE_CHANNELS + len(self.classes), height // stride, width // stride) for stride in STRIDES]
        try:
            maps = model.eval()(torch.zeros(1, 3, height, width))
            given: object = [tuple(level.shape) for level in maps]
        except (RuntimeError, AssertionError, TypeError, AttributeError) as error:
            given = f"the error '{error}'"
        if given != wanted:
            raise UsageError(f"{flag}: images of shape (1, 3, {height}, {width}) must give {wanted}, not {given}.")

    def loss(self, model: nn.Module, batch: ImageBatch, progress: Progress) -> Loss:
        return detection_loss(decode(model(batch.inputs())), batch.targets, self.config.loss)

    def parameter_groups(self, model: nn.Module) -> list[ParameterGroup]:
        groups = super().parameter_groups(model)
        if not isinstance(model, Detector):
            return groups
        hidden, other, _ = groups
        outputs = {m.weight for head in model.modules() if isinstance(head, Head) for m in (head.sides, head.classes)}
        other.parameters += [p for p in hidden.parameters if p in outputs]
        hidden.parameters = [p for p in hidden.parameters if p not in outputs]
        # Pretrained weights are left to AdamW, whose steps are gentler and, for large filters, far cheaper.
        trained = set(model.backbone.parameters() if self._pretrained else ())
        scale = self.config.model.backbone_lr
        backbone = [ParameterGroup([p for p in g.parameters if p in trained], g.decay, False, scale) for g in groups]
        for group in groups:
            group.parameters = [p for p in group.parameters if p not in trained]
        return groups + backbone

    def default_lr(self) -> float:
        return {"muon": 0.03, "sgd": 0.02}.get(self.config.optim.name, 0.003)

    def evaluator(self, split: Split, progress: Progress) -> Evaluator:
        return DetectionEvaluator(self, split)

    def eval_batch_size(self, micro_batch_size: int) -> int:
        """Fixed, so that every image has the same batch, and so the same last bits, on any number of processes."""
        return metrics.BATCH_SIZE

    def identity(self) -> dict[str, Any]:
        data = {split: self.data.digest(split) for split in ("train", "val")}
        data |= {"classes": ", ".join(self.classes), "size": str(self.config.data.pixels)}  # type: ignore[dict-item]
        return {"data": data, "model": {"name": self.config.model.name, "backbone": self.config.model.backbone}}

    def assets(self) -> dict[str, bytes]:
        description = {"classes": self.classes, "category_ids": list(self.category_ids.values())}
        return {CLASSES_FILE: json.dumps(description | {"size": self.config.data.pixels}, indent=2).encode()}

    def load_assets(self, folder: Path, training: bool) -> None:
        match read_json(folder / CLASSES_FILE):
            case {"classes": list(names), "category_ids": list(ids), "size": int(size)}:
                self._stored_ids, self._training = dict(zip(names, ids, strict=True)), training
            case _:
                raise UsageError(f"{folder / CLASSES_FILE} is not a detector's list of classes.")
        if not training:
            self._cache.longer_side = self.config.data.size = self.config.data.size or size

    def load_weights(self, model: nn.Module, weights: dict[str, Tensor]) -> None:
        """A class that both stages have keeps its row, found by name. The others start afresh."""
        before = {name: row for row, name in enumerate(self._stored_ids or ())}
        if list(before) != self.classes:
            shared = [(row, before[name]) for row, name in enumerate(self.classes) if name in before]
            for key, fresh in model.state_dict().items():
                built_in = isinstance(model, Detector)
                if key in weights and built_in and ".classes." in key and weights[key].shape[1:] == fresh.shape[1:]:
                    stored, weights[key] = weights[key], fresh.clone()
                    for row, stored_row in shared:
                        weights[key][row] = stored[stored_row]
                elif key in weights and not built_in and weights[key].shape != fresh.shape:
                    weights[key] = fresh
            log.info("%d of the %d classes are known from the earlier stage.", len(shared), len(self.classes))
        super().load_weights(model, weights)

    def score_on(self, path: str) -> None:
        self.config.data.path, self._scoring_everything = path, True

    def conclude(self, model: nn.Module, scores: dict[str, float], folder: Path | None) -> dict[str, Any]:
        if folder is None:
            return {}
        if "val" in self.data.splits:  # The latest validation may not have been of the best weights, or of all images.
            self.found["val"] = metrics.detect(model, self.letterboxed("val"), self.config.nms)
        for split, found in self.found.items():
            rows = metrics.results(self.data.splits[split], found, self.classes)
            replace_file(folder / "predictions" / f"{split}.json", metrics.to_json(rows))
        if self.found:
            log.info("By class:%s", report.by_class(self.classes, scores))
        return {"classes": self.classes}

    def exhibits(self, model: nn.Module, moment: Moment) -> Exhibits:
        if moment == "start":
            data, seeds = self._training_images(), np.arange(PICTURED_IMAGES, dtype=np.uint64)
            indices = np.arange(PICTURED_IMAGES) * len(data) // PICTURED_IMAGES
            batch = data.batch(Draw(indices, np.zeros_like(indices), seeds, Progress(0, 0, 1)))
            return {
                "pictures/training_batch.png": pictures.training_batch(batch, self.classes),
                "data_report.txt": report.describe(self._source, self.data, self.findings, False).encode(
                    errors="replace"
                ),
            }
        if moment == "evaluation" or self.config.debug or not self.found:
            return {}
        split: Split = "test" if "test" in self.found else "val"
        samples, found = self.data.splits[split], self.found[split]
        exhibits = {"pictures/predictions.png": pictures.beside_truth(samples, found, self.classes)}
        if curves := metrics.score(samples, found, self.classes).curves:
            exhibits["pictures/precision_recall.png"] = pictures.precision_recall(curves, split)
        return exhibits

    def predict(self, model: nn.Module, argv: list[str]) -> None:
        predict.predict(model, self.config, self.category_ids, argv)

    def export(self, model: nn.Module, folder: Path, argv: list[str]) -> None:
        if argv:
            raise UsageError(f"A detector's export takes only --to DIR, not {argv[0]}.")
        export.export(model, self.config, self.category_ids, folder)


class DetectionEvaluator(Evaluator):
    def __init__(self, task: DetectionTask, split: Split) -> None:
        self.task, self.split, self.data = task, split, task.letterboxed(split)
        self.found: metrics.Detections = {}
        self.losses: dict[int, tuple[float, float]] = {}  # By each batch's first image, to be summed in one order.

    def update(self, model: nn.Module, batch: list[ImageBatch]) -> None:
        for images in batch:
            decoded = decode(model(images.inputs()))
            loss = detection_loss(decoded, images.targets, self.task.config.loss)
            self.losses[int(images.indices[0])] = float(loss.total), float(loss.count)
            self.found |= metrics.detections(decoded, images, self.data, self.task.config.nms)

    def state(self) -> tuple[metrics.Detections, dict[int, tuple[float, float]]]:
        return self.found, self.losses

    def compute(self, states: Sequence[Any]) -> dict[str, float]:
        for found, losses in states:
            self.found |= found
            self.losses |= losses
        self.task.found[self.split] = self.found
        total, count = np.sum([self.losses[index] for index in sorted(self.losses)], 0)
        return metrics.score(self.data.samples, self.found, self.task.classes).metrics | {"loss": total / (count or 1)}
