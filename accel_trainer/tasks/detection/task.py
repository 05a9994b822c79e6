"""The detection task."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from accel_trainer import (
    Evaluator,
    Exhibits,
    Loss,
    Moment,
    ParameterGroup,
    Progress,
    Split,
    Task,
    UsageError,
    replace_file,
    require_extra,
)

require_extra("Object detection", "detection", "cv2", "faster_coco_eval", "PIL", "timm", "torchvision", "yaml")

from accel_trainer.tasks.detection import export, pictures, predict, report
from accel_trainer.tasks.detection.config import DetectionConfig
from accel_trainer.tasks.detection.data.batches import ImageBatch, LetterboxedImages, TrainingImages
from accel_trainer.tasks.detection.data.images import ImageCache
from accel_trainer.tasks.detection.data.samples import Sample
from accel_trainer.tasks.detection.detections import BATCH_SIZE, DetectionsByImage, detect, results_file
from accel_trainer.tasks.detection.evaluator import DetectionEvaluator
from accel_trainer.tasks.detection.metrics import coco_scores
from accel_trainer.tasks.detection.model_info import ModelInfo
from accel_trainer.tasks.detection.models import choose_architecture
from accel_trainer.tasks.detection.models.architecture import Architecture
from accel_trainer.tasks.detection.readers.loading import LoadedData, read_images

log = logging.getLogger(__name__)


class DetectionTask(Task[DetectionConfig]):
    name = "detection"
    weight_decay = 0.05
    scores_other_data = True
    written_names = ("predictions",)

    def __init__(self, config: DetectionConfig) -> None:
        super().__init__(config)
        self._test_evaluator: DetectionEvaluator | None = None  # The latest, whose detections `conclude` writes.
        self._final_detections: dict[Split, DetectionsByImage] = {}  # From `conclude`, for the last pictures.

    # What follows from the settings and the run's mode

    @cached_property
    def data(self) -> LoadedData:
        config = self.config.data
        other_data = self.run_mode.other_data
        if other_data is not None:
            config = replace(config, path=other_data)
        known_classes = None if self.run_mode.training else self.info.classes
        data = read_images(config, known_classes, all_as_val=other_data is not None)
        log.info("%s", report.describe_data(data, brief=True))
        return data

    @property
    def splits(self) -> dict[Split, list[Sample]]:
        return self.data.images.splits

    @cached_property
    def earlier_info(self) -> ModelInfo | None:
        """Of the weights that the task starts from, if any."""
        folder = self.run_mode.stored
        return None if folder is None else ModelInfo.read(folder)

    @cached_property
    def info(self) -> ModelInfo:
        """In training the data decides the classes. Otherwise the stored model does, and no data need be read."""
        earlier = self.earlier_info
        if earlier is not None and not self.run_mode.training:
            return replace(earlier, image_size=self.config.data.size or earlier.image_size)
        ids = self.splits["train"][0].category_ids
        category_ids = {name: ids.get(name, -1) for name in self.data.images.classes}
        return ModelInfo(category_ids, self.config.data.pixels)

    @cached_property
    def architecture(self) -> Architecture[Any]:
        return choose_architecture(self.config, self.info.classes)

    @cached_property
    def _image_cache(self) -> ImageCache:
        return ImageCache(self.info.image_size, self.config.data.cache_mib)

    def _training_images(self) -> TrainingImages:
        return TrainingImages(self.splits["train"], self._image_cache, self.config.augment)

    def _letterboxed_images(self, split: Split) -> LetterboxedImages:
        return LetterboxedImages(self.splits[split], self._image_cache)

    # What every task has

    def build_model(self) -> nn.Module:
        return self.architecture.build(weights_follow=self.run_mode.stored is not None)

    def dataset(self, split: Split) -> TrainingImages | LetterboxedImages | None:
        if split not in self.splits:
            return None
        return self._training_images() if split == "train" else self._letterboxed_images(split)

    def loss(self, model: nn.Module, batch: ImageBatch, progress: Progress) -> Loss:
        outputs = self.architecture.forward(model, batch.inputs())
        return self.architecture.loss(outputs, batch.targets)

    # Batches and metrics

    def evaluator(self, split: Split, progress: Progress) -> Evaluator:
        evaluator = DetectionEvaluator(self.architecture, self._letterboxed_images(split), self.config.nms)
        if split == "test":
            self._test_evaluator = evaluator
        return evaluator

    def eval_batch_size(self, micro_batch_size: int) -> int:
        return BATCH_SIZE

    # Optimisation

    def default_lr(self) -> float:
        return {"muon": 0.03, "sgd": 0.02}.get(self.config.optim.name, 0.003)

    def parameter_groups(self, model: nn.Module) -> list[ParameterGroup]:
        return self.architecture.parameter_groups(model, super().parameter_groups(model))

    # Saving and resuming

    def identity(self) -> dict[str, Any]:
        return {
            "data": {
                "train": self.data.images.digest("train"),
                "val": self.data.images.digest("val"),
                "classes": ", ".join(self.info.classes),
                "size": str(self.info.image_size),
            },
            "model": {"name": self.config.model.name, "backbone": self.config.model.backbone},
        }

    def assets(self) -> dict[str, bytes]:
        return self.info.files()

    def load_assets(self, folder: Path, training: bool) -> None:
        super().load_assets(folder, training)
        _ = self.earlier_info  # Read now, so that a wrong folder is refused before the images are checked.

    def load_weights(self, model: nn.Module, weights: dict[str, Tensor]) -> None:
        classes = self.info.classes
        earlier_classes = self.earlier_info.classes if self.earlier_info else []
        if earlier_classes != classes:
            weights = self.architecture.adapt_weights(model, weights, earlier_classes)
            shared = set(classes) & set(earlier_classes)
            log.info("%d of the %d classes are known from the earlier stage.", len(shared), len(classes))
        super().load_weights(model, weights)

    # Showing results

    def exhibits(self, model: nn.Module, moment: Moment) -> Exhibits:
        if moment == "start":
            return {
                "pictures/training_batch.png": pictures.training_batch(self._training_images(), self.info.classes),
                "data_report.txt": report.describe_data(self.data, brief=False).encode(errors="replace"),
            }
        if moment == "end" and self._final_detections:
            return self._final_pictures("test" if "test" in self._final_detections else "val")
        return {}

    def _final_pictures(self, split: Split) -> Exhibits:
        samples = self.splits[split]
        detections = self._final_detections[split]
        exhibits = {"pictures/predictions.png": pictures.beside_truth(samples, detections, self.info.classes)}
        curves = coco_scores(samples, detections, self.info.classes).curves
        if curves:
            exhibits["pictures/precision_recall.png"] = pictures.precision_recall(curves, split)
        return exhibits

    def conclude(self, model: nn.Module, metrics: dict[str, float], folder: Path | None) -> dict[str, Any]:
        if folder is None:
            return {}
        if "val" in self.splits:  # The latest validation may not have been of the best weights, or of all images.
            images = self._letterboxed_images("val")
            self._final_detections["val"] = detect(model, self.architecture, images, self.config.nms)
        if self._test_evaluator is not None:
            self._final_detections["test"] = self._test_evaluator.detections

        classes = self.info.classes
        for split, detections in self._final_detections.items():
            content = results_file(self.splits[split], detections, classes)
            replace_file(folder / "predictions" / f"{split}.json", content)
        if self._final_detections:
            log.info("By class:%s", report.scores_by_class(classes, metrics))
        return {"classes": classes}

    # Commands on a stored run

    def infer(self, model: nn.Module, input: Any, **options: Any) -> list[dict[str, Any]]:
        """`input` is a file's path, a PIL image or an array of pixels. The one option is min_score."""
        return predict.objects_in(input, model, self.architecture, self.info, self.config.nms, **options)

    def predict(self, model: nn.Module, argv: list[str]) -> None:
        predict.predict(model, self.architecture, self.info, self.config.nms, argv)

    def export(self, model: nn.Module, folder: Path, argv: list[str]) -> None:
        """Write the detector as model.onnx, with model.json to describe it. There are no further flags."""
        if argv:
            raise UsageError(f"A detector's export takes only --to DIR, not {argv[0]}.")
        export.export(model, self.architecture, self.info, self.config.nms, folder)
