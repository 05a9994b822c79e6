"""`accel-trainer export RUN --to DIR`: the detector as ONNX."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from accel_trainer import RunError, onnx_session, refuse_others_onnx, to_onnx, write_onnx
from accel_trainer.tasks.detection.config import SIZE_MULTIPLE, NmsConfig
from accel_trainer.tasks.detection.data.images import GREY
from accel_trainer.tasks.detection.model_info import ModelInfo
from accel_trainer.tasks.detection.models.architecture import Architecture

log = logging.getLogger(__name__)

BOX_TOLERANCE = 0.05  # Pixels.
SCORE_TOLERANCE = 1e-3


class Decoding(nn.Module):
    """The model, and its decoding to boxes and scores."""

    def __init__(self, model: nn.Module, architecture: Architecture[Any]) -> None:
        super().__init__()
        self.model = model
        self.architecture = architecture

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        candidates = self.architecture.decode(self.architecture.forward(self.model, images))
        return candidates.boxes, candidates.scores


class _Difference(NamedTuple):
    """The largest between onnxruntime's results and torch's."""

    boxes: float
    scores: float


def export(model: nn.Module, architecture: Architecture[Any], info: ModelInfo, limits: NmsConfig, folder: Path) -> None:
    refuse_others_onnx(folder, "before non-maximum suppression")
    network = Decoding(model, architecture).eval()
    content = _to_onnx(network, info.image_size)

    difference = _compare(content, network, info.image_size)
    agreement = f"boxes differ from torch's by {difference.boxes:.1e} pixels and scores by {difference.scores:.1e}"
    agrees = difference.boxes <= BOX_TOLERANCE and difference.scores <= SCORE_TOLERANCE  # NaN does not.
    if not agrees:
        raise RunError(f"In onnxruntime, {agreement}, which is too much. Nothing was written.")

    write_onnx(folder, content, json.dumps(_description(info, limits), indent=2) + "\n")
    log.info("Wrote %s and model.json. In onnxruntime, %s.", folder / "model.onnx", agreement)


def _to_onnx(network: Decoding, size: int) -> bytes:
    """For any batch size, height and width."""
    example = torch.rand(2, 3, size, size + SIZE_MULTIPLE)
    dynamic = torch.export.Dim.DYNAMIC
    shapes = [{0: dynamic, 2: dynamic, 3: dynamic}]
    return to_onnx(network, {"images": example}, ["boxes", "scores"], dynamic_shapes=shapes)


def _compare(content: bytes, network: Decoding, size: int) -> _Difference:
    """On other shapes than the one that was traced."""
    session = onnx_session(content)
    box_differences = []
    score_differences = []
    for shape in ((1, 3, size, size), (3, 3, size - SIZE_MULTIPLE, size)):
        images = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        onnx_boxes, onnx_scores = session.run(None, {"images": images.numpy()})
        boxes, scores = network(images)
        box_differences.append(abs(onnx_boxes - boxes.numpy()).max())
        score_differences.append(abs(onnx_scores - scores.numpy()).max())
    return _Difference(float(np.max(box_differences)), float(np.max(score_differences)))


def _description(info: ModelInfo, limits: NmsConfig) -> dict[str, Any]:
    return info.as_dict() | {
        "images": (
            f"float32 (batch, 3, height, width), RGB from 0 to 1. Scale the longer side to {info.image_size}, "
            f"then pad the right and bottom with {GREY}/255 to multiples of {SIZE_MULTIPLE}."
        ),
        "boxes": "(batch, positions, 4): left, top, right and bottom in the input's pixels",
        "scores": "(batch, positions, classes), before non-maximum suppression",
        "nms": dataclasses.asdict(limits),
    }
