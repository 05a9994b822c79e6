"""What all models that return a map for each stride share: their loss, their decoding and NMS."""

import torch
from torch import Tensor, nn

from accel_trainer import Loss, UsageError
from accel_trainer.tasks.detection.boxes import ScoredBoxes, nms
from accel_trainer.tasks.detection.config import NmsConfig
from accel_trainer.tasks.detection.data.batches import Targets
from accel_trainer.tasks.detection.models.architecture import Architecture, Candidates
from accel_trainer.tasks.detection.models.dense_decoding import SIDE_CHANNELS, STRIDES, DenseOutputs, decode_maps
from accel_trainer.tasks.detection.models.dense_loss import dense_loss


class DenseArchitecture(Architecture[DenseOutputs]):
    @property
    def map_channels(self) -> int:
        return SIDE_CHANNELS + len(self.classes)

    def forward(self, model: nn.Module, images: Tensor) -> DenseOutputs:
        return decode_maps(model(images))

    def loss(self, outputs: DenseOutputs, targets: Targets) -> Loss:
        return dense_loss(outputs, targets, self.config.loss)

    def decode(self, outputs: DenseOutputs) -> Candidates:
        return Candidates(outputs.boxes, outputs.class_logits.sigmoid())

    def pick(self, outputs: DenseOutputs, limits: NmsConfig) -> list[ScoredBoxes]:
        images = zip(outputs.boxes, outputs.class_logits, strict=True)
        return [nms(boxes, logits.sigmoid(), limits) for boxes, logits in images]

    @torch.no_grad()
    def check_maps(self, model: nn.Module, flag: str) -> None:
        """Refuse a model that does not return the maps. `flag` is the one that chose it."""
        height = 2 * STRIDES[-1]
        width = 3 * STRIDES[-1]
        wanted = [(1, self.map_channels, height // stride, width // stride) for stride in STRIDES]
        try:
            maps = model.eval()(torch.zeros(1, 3, height, width))
            given: object = [tuple(level.shape) for level in maps]
        except (RuntimeError, AssertionError, TypeError, AttributeError) as error:
            given = f"the error '{error}'"
        if given != wanted:
            raise UsageError(f"{flag}: images of shape (1, 3, {height}, {width}) must give {wanted}, not {given}.")
