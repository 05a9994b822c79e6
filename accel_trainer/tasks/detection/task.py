"""The detection task."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from accel_trainer import (
    Evaluator,
    Exhibits,
    Highlights,
    Inspection,
    Loss,
    Moment,
    ParameterGroup,
    Progress,
    Split,
    Task,
    UsageError,
    parse_arguments,
    require_extra,
)

require_extra(
    "Object detection", "detection", "av", "cv2", "faster_coco_eval", "timm", "torchvision", "trackforge", "yaml"
)

from accel_trainer.common.splits import TrainedOn, must_keep_earlier_split
from accel_trainer.tasks.detection.config import DetectionConfig, NmsConfig
from accel_trainer.tasks.detection.data import report
from accel_trainer.tasks.detection.data.batches import ImageBatch, LetterboxedImages, TrainingImages
from accel_trainer.tasks.detection.data.images import ImageCache
from accel_trainer.tasks.detection.data.samples import Sample
from accel_trainer.tasks.detection.data.scales import Scales, fit_scales
from accel_trainer.tasks.detection.data.splits import SPLIT_MADE, leave_out_what_was_trained_on, name_keys, own_keys
from accel_trainer.tasks.detection.models import choose_architecture
from accel_trainer.tasks.detection.models.architecture import Architecture
from accel_trainer.tasks.detection.models.model_info import ModelInfo
from accel_trainer.tasks.detection.models.pretrained import PretrainedArchitecture
from accel_trainer.tasks.detection.models.pretrained_source import PretrainedSource
from accel_trainer.tasks.detection.readers.entries import TWO_CLASS_LISTS
from accel_trainer.tasks.detection.readers.loading import LoadedData, read_images
from accel_trainer.tasks.detection.scoring import pictures
from accel_trainer.tasks.detection.scoring.detections import BATCH_SIZE, DetectionsByImage, detect
from accel_trainer.tasks.detection.scoring.evaluator import DetectionEvaluator
from accel_trainer.tasks.detection.scoring.matching import DEFAULT_THRESHOLD
from accel_trainer.tasks.detection.scoring.results import FinalResults
from accel_trainer.tasks.detection.serving.export import ExportArguments, export
from accel_trainer.tasks.detection.serving.finder import Finder, PredictOptions
from accel_trainer.tasks.detection.serving.predict import PredictArguments, objects_in, predict

log = logging.getLogger(__name__)


class DetectionTask(Task[DetectionConfig]):
    name = "detection"
    weight_decay = 0.05
    scores_other_data = True
    digests_its_data = True
    written_names = ("predictions",)
    highlights = Highlights(breakdown="class")

    def __init__(self, config: DetectionConfig) -> None:
        super().__init__(config)
        self._test_evaluator: DetectionEvaluator | None = None  # The latest, whose detections `conclude` writes.
        self._results: FinalResults | None = None  # From `conclude`, for the last pictures.
        self._is_inspected = False

    # What follows from the settings and the run's mode

    @cached_property
    def data(self) -> LoadedData:
        config = replace(self.config.data, split_by=self._split_by)
        other_data = self.run_mode.other_data
        if other_data is not None:
            config = replace(config, path=other_data)
        known_classes = None if self.run_mode.training else self.info.classes
        data = read_images(config, known_classes, all_as_val=other_data is not None)
        is_new_data = self.run_mode.is_a_new_run or other_data is not None
        if is_new_data and (disagreements := data.repairs.places.get(TWO_CLASS_LISTS)):
            raise UsageError(f"Two lists of classes disagree: {disagreements[0]}. Keep the one that the labels follow.")
        if other_data is not None:
            leave_out_what_was_trained_on(data.images, TrainedOn.of_weights(self.run_mode.stored))
            if not data.images.splits:
                raise UsageError(f"The weights were trained on all of {other_data}. Give other images to score.")
        elif config.split_by == "content":
            leave_out_what_was_trained_on(data.images, TrainedOn.before(self.run_mode))
        elif self._keeps_an_unrecorded_split and len(config.paths) > 1 and SPLIT_MADE in data.repairs.places:
            raise UsageError(
                "The earlier stage has no record of what it trained on, so a validation split of these sets could "
                "hold some of that. Give new images as --data.val-path, or leave out --init-from."
            )
        if not self._is_inspected:  # That prints the report itself.
            log.info("%s", report.describe_data(data, brief=True))
        return data

    @property
    def _keeps_an_unrecorded_split(self) -> bool:
        return any(must_keep_earlier_split(self.run_mode, path) for path in self.config.data.paths or (None,))

    @property
    def _split_by(self) -> Literal["content", "count"]:
        keeps_the_split = not self.run_mode.is_a_new_run or self._keeps_an_unrecorded_split
        return self.earlier_info.split_by if self.earlier_info and keeps_the_split else self.config.data.split_by

    @cached_property
    def _trained_on_files(self) -> dict[str, bytes]:
        """The files that say what the weights were trained on."""
        record = TrainedOn.before(self.run_mode)
        trained = self.splits["train"]
        return record.with_examples(own_keys(trained), name_keys(trained)).files_after(record)

    @property
    def splits(self) -> dict[Split, list[Sample]]:
        return self.data.images.splits

    @cached_property
    def earlier_info(self) -> ModelInfo | None:
        """The classes and size of the weights that the task starts from, if any."""
        folder = self.run_mode.stored
        return None if folder is None else ModelInfo.read(folder)

    @cached_property
    def info(self) -> ModelInfo:
        """The classes and size: in training the data's, and otherwise the stored model's, so that no data is read."""
        size = self.config.data.fixed_size
        earlier = self.earlier_info
        source = self._pretrained_source
        if earlier is not None and not self.run_mode.training:
            return replace(earlier, image_size=size or earlier.image_size)
        if source is not None and not self.run_mode.training:
            return ModelInfo({name: label for label, name in enumerate(source.classes)}, size or source.longer_side)
        ids = self.splits["train"][0].category_ids
        category_ids = {name: ids.get(name, -1) for name in self.data.images.classes}
        scales = self._training_scales()
        return ModelInfo(category_ids, scales.size, self._split_by, scales.crop)

    def _training_scales(self) -> Scales:
        """A resumed run keeps what was chosen for it, whatever would be chosen now."""
        source = self._pretrained_source
        size = self.config.data.size or (self.config.data.pixels if source is None else source.fine_tuning_size)
        crop = self.config.augment.crop
        if self.earlier_info is not None and self.run_mode.resuming:
            size = self.earlier_info.image_size if size == "auto" else size
            crop = self.earlier_info.crop if crop == "auto" else crop
        return fit_scales(self.splits["train"], size, crop)

    @cached_property
    def _pretrained_source(self) -> PretrainedSource | None:
        if not self.config.model.is_from_transformers:
            return None
        folder = self.run_mode.stored
        return PretrainedSource.fetch(self.config.model.name) if folder is None else PretrainedSource.read(folder)

    @property
    def _threshold(self) -> float:
        """The score above which a detection counts, for the weights in use."""
        return self.run_mode.validation.get("val/threshold", DEFAULT_THRESHOLD)

    @property
    def _limits_in_use(self) -> NmsConfig:
        return replace(self.config.nms, min_score=self._threshold)

    @cached_property
    def architecture(self) -> Architecture[Any]:
        if self._pretrained_source is not None:
            return PretrainedArchitecture(self.config, self.info.classes, self._pretrained_source)
        return choose_architecture(self.config, self.info.classes)

    @cached_property
    def _image_cache(self) -> ImageCache:
        return ImageCache(self.architecture.resizing(self.info.image_size), self.config.data.cache_mib)

    def _training_images(self) -> TrainingImages:
        return TrainingImages(
            self.splits["train"], self._image_cache, replace(self.config.augment, crop=self.info.crop)
        )

    def _letterboxed_images(self, split: Split) -> LetterboxedImages:
        return LetterboxedImages(self.splits[split], self._image_cache)

    # What every task has

    def build_model(self) -> nn.Module:
        settings = self.config.model
        asks_to_freeze = settings.frozen_stride or settings.frozen_norms
        if asks_to_freeze and not settings.has_pretrained_backbone and self.run_mode.training:
            log.warning("--model.frozen-stride and --model.frozen-norms are only for a pretrained --model.backbone.")
        return self.architecture.build(weights_follow=self.run_mode.stored is not None)

    def dataset(self, split: Split) -> TrainingImages | LetterboxedImages | None:
        if split not in self.splits:
            return None
        return self._training_images() if split == "train" else self._letterboxed_images(split)

    def loss(self, model: nn.Module, batch: ImageBatch, progress: Progress) -> Loss:
        _, loss = self.architecture.forward_with_loss(model, batch)
        return loss

    # Batches and metrics

    def evaluator(self, split: Split, progress: Progress) -> Evaluator:
        threshold = None if split == "val" and self.run_mode.training else self._threshold
        evaluator = DetectionEvaluator(self.architecture, self._letterboxed_images(split), self.config.nms, threshold)
        if split == "test":
            self._test_evaluator = evaluator
        return evaluator

    def eval_batch_size(self, micro_batch_size: int) -> int:
        return BATCH_SIZE

    # Optimisation

    def default_lr(self) -> float:
        return self.config.usual_lr

    def parameter_groups(self, model: nn.Module) -> list[ParameterGroup]:
        return self.architecture.parameter_groups(model, super().parameter_groups(model))

    # Saving and resuming

    def identity(self) -> dict[str, Any]:
        model = self.config.model
        return {
            "data": {
                "train": self.data.images.digest("train"),
                "val": self.data.images.digest("val"),
                "classes": ", ".join(self.info.classes),
                "size": str(self.info.image_size),
                "split_by": self.config.data.split_by,
            },
            "model": {"name": model.name, "backbone": model.backbone, "frozen_stride": model.frozen_stride},
        }

    def assets(self) -> dict[str, bytes]:
        source = self._pretrained_source
        return self.info.files() | self._trained_on_files | ({} if source is None else source.files())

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

    def inspect_data(self, examples: int) -> Inspection:
        self._is_inspected = True
        return report.inspection(self.data, self._training_images(), examples)

    def exhibits(self, model: nn.Module, moment: Moment) -> Exhibits:
        if moment == "start":
            return {
                "pictures/training_batch.png": pictures.training_batch(self._training_images(), self.info.classes),
                report.REPORT_FILE: report.in_full(self.data),
            }
        if moment == "end" and self._results is not None:
            return self._results.pictures()
        return {}

    def conclude(self, model: nn.Module, metrics: dict[str, float], folder: Path | None) -> dict[str, Any]:
        if folder is None:
            return {}
        classes = self.info.classes
        detections: dict[Split, DetectionsByImage] = {}
        if "val" in self.splits:  # The latest validation may not have been of the best weights, or of all images.
            detections["val"] = detect(model, self.architecture, self._letterboxed_images("val"), self.config.nms)
        if self._test_evaluator is not None:
            detections["test"] = self._test_evaluator.detections
        if detections:
            self._results = FinalResults(self.splits, detections, classes, self._threshold)
            self._results.write(folder / "predictions")
            log.info("By class, with a threshold of %g:%s", self._threshold, report.scores_by_class(classes, metrics))
        return {"classes": classes, "threshold": self._threshold}

    # Commands on a stored run

    def infer(self, model: nn.Module, input: Any, **options: Any) -> list[dict[str, Any]]:
        """Find objects in a file, a PIL image or an array of pixels. The options are those of `PredictOptions`."""
        return objects_in(input, self._finder(model, PredictOptions(**options)), self.info)

    def predict(self, model: nn.Module, argv: list[str]) -> None:
        arguments = parse_arguments(PredictArguments, argv, "accel-trainer predict RUN")
        if arguments.min_score is None and "val/threshold" not in self.run_mode.validation:
            log.info(
                "These weights have no threshold from a validation, so it is %g. See --min-score.", self._threshold
            )
        predict(arguments, self._finder(model, arguments), self.info)

    def _finder(self, model: nn.Module, options: PredictOptions) -> Finder:
        return options.finder(model, self.architecture, self._image_cache.resizing, self._limits_in_use)

    def export(self, model: nn.Module, folder: Path, argv: list[str]) -> None:
        """Writes the detector as model.onnx, with model.json to describe it.

        --nms          put the threshold and non-maximum suppression in the model, so that it returns final detections
        --min-score X  the threshold. Default: the one that was chosen on validation data, or else 0.3
        """
        arguments = parse_arguments(ExportArguments, argv, "accel-trainer export RUN --to DIR")
        export(model, self.architecture, self.info, self._limits_in_use, arguments, folder)
