"""All that the task, the evaluator, predict and export know of a model."""

from abc import ABC, abstractmethod
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor, nn

from accel_trainer import Loss, ParameterGroup
from accel_trainer.tasks.detection.config import DetectionConfig, NmsConfig
from accel_trainer.tasks.detection.data.batches import ImageBatch, Targets
from accel_trainer.tasks.detection.data.boxes import ScoredBoxes
from accel_trainer.tasks.detection.data.samples import Resizing

Outputs = TypeVar("Outputs")
Weights = dict[str, Tensor]


class Candidates(NamedTuple):
    """Every box that a model proposes, before any is picked. The ONNX model returns these."""

    boxes: Tensor  # (batch, candidates, 4): left, top, right and bottom, in the input's pixels.
    scores: Tensor  # (batch, candidates, classes), from 0 to 1.


class Architecture(ABC, Generic[Outputs]):
    """A kind of detector: how it is built, what its loss is, and how its outputs become boxes.

    It holds no weights and is no part of the model, which the loop may wrap or compile. Only its own methods read
    `Outputs`, so one forward pass serves both the loss and the detections.
    """

    #: Whether it proposes an object several times, so that `pick` and an export must suppress all but the best.
    needs_nms = True
    #: Whether an export takes images of any size, and not only of the stored one.
    exports_any_size = True

    def __init__(self, config: DetectionConfig, classes: list[str]) -> None:
        self.config = config
        self.classes = classes

    @abstractmethod
    def build(self, weights_follow: bool) -> nn.Module:
        """Make the model. With `weights_follow`, stored weights are about to be loaded, so none need be downloaded."""

    @abstractmethod
    def forward(self, model: nn.Module, images: Tensor) -> Outputs:
        """Call `model` once, on RGB from 0 to 1, (batch, 3, height, width)."""

    @abstractmethod
    def loss(self, outputs: Outputs, targets: Targets) -> Loss: ...

    def forward_with_loss(self, model: nn.Module, batch: ImageBatch) -> tuple[Outputs, Loss]:
        """Run the model on a batch and take its loss. Override this for a model that wants to see the targets."""
        outputs = self.forward(model, batch.inputs())
        return outputs, self.loss(outputs, batch.targets)

    @abstractmethod
    def decode(self, outputs: Outputs) -> Candidates:
        """Turn the outputs into candidates. This is traced for ONNX, so no shape may depend on the values."""

    @abstractmethod
    def pick(self, outputs: Outputs, limits: NmsConfig) -> list[ScoredBoxes]:
        """Each image's detections, in the input's pixels: by non-maximum suppression, if the model needs it."""

    def resizing(self, size: int) -> Resizing:
        return Resizing(size)

    def adapt_weights(self, model: nn.Module, weights: Weights, stored_classes: list[str]) -> Weights:
        """`weights`, which were trained on other classes, made to fit the newly built `model`.

        By default, a tensor whose shape has changed starts afresh.
        """
        adapted = dict(weights)
        for name, fresh in model.state_dict().items():
            if name in weights and weights[name].shape != fresh.shape:
                adapted[name] = fresh
        return adapted

    def parameter_groups(self, model: nn.Module, groups: list[ParameterGroup]) -> list[ParameterGroup]:
        """Adjust the groups that any task would have: hidden matrices, other matrices, and norms and biases."""
        return groups
