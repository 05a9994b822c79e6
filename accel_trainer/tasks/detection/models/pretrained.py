"""Object detectors from transformers: DETR, RT-DETR, D-FINE and their kin."""

import copy
import logging
import os
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from accel_trainer import Loss, ParameterGroup, UsageError, from_transformers
from accel_trainer.hf.loading import require_all_weights
from accel_trainer.hf.private import forget_kernels
from accel_trainer.tasks.detection.config import DetectionConfig, NmsConfig
from accel_trainer.tasks.detection.data.batches import ImageBatch, Targets
from accel_trainer.tasks.detection.data.boxes import ScoredBoxes, best_pairs
from accel_trainer.tasks.detection.data.samples import Resizing
from accel_trainer.tasks.detection.models.architecture import Architecture, Candidates, Weights
from accel_trainer.tasks.detection.models.backbones import keep_statistics
from accel_trainer.tasks.detection.models.pretrained_loss import Labels, SummedLoss, labels_of
from accel_trainer.tasks.detection.models.pretrained_source import FLAG, PretrainedSource, locate

log = logging.getLogger(__name__)

#: The layers that score classes learn so much faster, since they may be new.
CLASS_LR_SCALE = 10.0
#: Settings that tie a model to one size of image. Without them it works out the same values for any.
FIXED_SIZES = ("anchor_image_size", "eval_size")


class Queries(NamedTuple):
    boxes: Tensor  # (batch, queries, 4): corners, in the input's pixels.
    logits: Tensor  # (batch, queries, classes), or with a last one for no object.
    loss: Tensor | None = None  # Summed, if there were labels.


class PretrainedDetector(nn.Module):
    """A transformers detector, `model`, made to take RGB from 0 to 1 and to give corners in pixels."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: Any, source: PretrainedSource, keeps_statistics: bool) -> None:
        super().__init__()
        # Its checks of its own shapes would each wait for the device.
        os.environ.setdefault("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")
        self.model = model
        self.keeps_statistics = keeps_statistics
        model.loss_function = SummedLoss(model.loss_function)
        self.register_buffer("mean", torch.tensor(source.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(source.std).view(3, 1, 1), persistent=False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.keeps_statistics:
            keep_statistics(self)
        return self

    def forward(self, images: Tensor, labels: Labels | None = None) -> Queries:
        outputs = self.model(pixel_values=(images - self.mean) / self.std, labels=labels)
        height, width = images.shape[2:]
        x, y, box_width, box_height = outputs.pred_boxes.float().unbind(2)
        left = (x - box_width / 2) * width
        top = (y - box_height / 2) * height
        boxes = torch.stack([left, top, left + box_width * width, top + box_height * height], 2)
        return Queries(boxes.detach(), outputs.logits.float().detach(), outputs.loss)


class PretrainedArchitecture(Architecture[Queries]):
    needs_nms = False
    exports_any_size = False

    def __init__(self, config: DetectionConfig, classes: list[str], source: PretrainedSource) -> None:
        super().__init__(config, classes)
        self.source = source

    def resizing(self, size: int) -> Resizing:
        """Resize without padding, which these models would take for a part of the image."""
        source = self.source
        shorter_side = source.shorter_side if size == source.longer_side else None
        return Resizing(size, stretch=source.shorter_side is None, shorter_side=shorter_side, multiple=1)

    def build(self, weights_follow: bool) -> nn.Module:
        settings = self.config.model
        model = self._from_config(self.classes)
        if settings.pretrained and not weights_follow:
            model.load_state_dict(self._with_our_classes(model, self._pretrained_weights(), self.source.classes))
            if self.classes != self.source.classes:
                rows = self._rows(self.source.classes)
                known = [name for name, row in zip(self.classes, rows, strict=True) if row >= 0]
                names = ", ".join(known) or "all are new"
                log.info("%s knows %d of the classes: %s.", settings.name, len(known), names)
        for name, parameter in model.named_parameters():
            if _is_in_backbone(name) and settings.pretrained and settings.backbone_lr == 0:
                parameter.requires_grad = False
        detector = PretrainedDetector(model, self.source, keeps_statistics=settings.pretrained)
        return detector.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _pretrained_weights(self) -> Weights:
        """Load the published weights. What is missing or left over is named here, in place of transformers' table."""
        name = self.config.model.name
        with from_transformers(FLAG, name, "detection") as transformers:
            config = self._config(transformers, self.source.classes)
            verbosity = transformers.logging.get_verbosity()
            transformers.logging.set_verbosity_error()
            try:
                original, loading = transformers.AutoModelForObjectDetection.from_pretrained(
                    locate(name), config=config, dtype=torch.float32, output_loading_info=True, use_kernels=False
                )
            finally:
                transformers.logging.set_verbosity(verbosity)
        require_all_weights(name, loading)
        weights: Weights = original.state_dict()
        return weights

    def _config(self, transformers: Any, classes: list[str]) -> Any:
        settings = copy.deepcopy(self.source.config)
        settings |= dict.fromkeys(settings.keys() & FIXED_SIZES)
        settings["id2label"] = dict(enumerate(classes))
        settings["label2id"] = {name: label for label, name in enumerate(classes)}
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        forget_kernels(config)
        return config

    def _from_config(self, classes: list[str]) -> Any:
        with from_transformers(FLAG, self.config.model.name, "detection") as transformers:
            config = self._config(transformers, classes)
            return transformers.AutoModelForObjectDetection.from_config(config, dtype=torch.float32)

    def _class_tensors(self, model: nn.Module) -> set[str]:
        """The names of the tensors with a row for each class, which are the ones that grow with one more class."""
        with torch.device("meta"):
            larger = self._from_config([*self.classes, "\n"]).state_dict()
        return {name for name, tensor in model.state_dict().items() if tensor.shape != larger[name].shape}

    def _rows(self, stored_classes: list[str]) -> list[int]:
        """Where each of our classes is among the stored ones, by name and failing that in any letter case; or -1."""
        rows = {name.casefold(): row for row, name in enumerate(stored_classes)}
        rows |= {name: row for row, name in enumerate(stored_classes)}
        return [rows.get(name, rows.get(name.casefold(), -1)) for name in self.classes]

    def _with_our_classes(self, model: nn.Module, weights: Weights, stored_classes: list[str]) -> Weights:
        """Fit weights to our classes.

        A new class starts from the mean of the stored ones, which already tells objects from background.
        """
        adapted = dict(weights)
        rows = torch.tensor(self._rows(stored_classes))
        for name in self._class_tensors(model) & weights.keys():
            by_class, for_no_object = weights[name].tensor_split([len(stored_classes)])
            with_mean_last = torch.cat([by_class, by_class.mean(0, keepdim=True)])
            adapted[name] = torch.cat([with_mean_last[rows], for_no_object])
        return adapted

    def adapt_weights(self, model: nn.Module, weights: Weights, stored_classes: list[str]) -> Weights:
        own = {name.removeprefix("model."): tensor for name, tensor in weights.items()}
        adapted = self._with_our_classes(model.get_submodule("model"), own, stored_classes)
        return {f"model.{name}": tensor for name, tensor in adapted.items()}

    def parameter_groups(self, model: nn.Module, groups: list[ParameterGroup]) -> list[ParameterGroup]:
        if not self.config.model.pretrained:
            return groups
        inner = model.get_submodule("model")
        of_classes = self._class_tensors(inner)
        scales = {}
        for name, parameter in inner.named_parameters():
            if name in of_classes:
                scales[parameter] = CLASS_LR_SCALE
            else:
                scales[parameter] = self.config.model.backbone_lr if _is_in_backbone(name) else 1.0
        scaled = []
        for scale in sorted(set(scales.values())):
            for group in groups:
                own = [parameter for parameter in group.parameters if scales[parameter] == scale]
                scaled.append(ParameterGroup(own, group.decay, hidden=group.hidden and scale == 1, lr_scale=scale))
        return scaled

    def forward(self, model: nn.Module, images: Tensor) -> Queries:
        return model(images)

    def forward_with_loss(self, model: nn.Module, batch: ImageBatch) -> tuple[Queries, Loss]:
        outputs = model(batch.inputs(), labels_of(batch))
        return outputs, self.loss(outputs, batch.targets)

    def loss(self, outputs: Queries, targets: Targets) -> Loss:
        if outputs.loss is None:
            raise UsageError(f"{FLAG} {self.config.model.name} gives no loss, so it can only predict.")
        return Loss(outputs.loss, targets.real.sum(1).clamp(min=1).sum())

    def decode(self, outputs: Queries) -> Candidates:
        """Score each query's classes. Under a softmax it has one, and the others score 0."""
        if outputs.logits.shape[2] == len(self.classes):
            return Candidates(outputs.boxes, outputs.logits.sigmoid())
        scores = outputs.logits.softmax(2)[..., :-1]
        is_best = scores.argmax(2, keepdim=True) == torch.arange(len(self.classes), device=scores.device)
        return Candidates(outputs.boxes, scores * is_best)

    def pick(self, outputs: Queries, limits: NmsConfig) -> list[ScoredBoxes]:
        images = zip(*self.decode(outputs), strict=True)
        return [best_pairs(boxes, scores, limits.min_score, limits.max_boxes) for boxes, scores in images]


def _is_in_backbone(name: str) -> bool:
    """Some families put a projector, which is trained with the rest, in the same module."""
    return "backbone" in name and "projector" not in name
