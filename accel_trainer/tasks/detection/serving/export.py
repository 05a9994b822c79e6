"""`accel-trainer export RUN --to DIR`: the detector as ONNX, with or without non-maximum suppression."""

import json
import logging
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from accel_trainer import RunError, onnx_session, refuse_others_onnx, to_onnx, write_onnx
from accel_trainer.tasks.detection.config import SIZE_MULTIPLE, NmsConfig
from accel_trainer.tasks.detection.data.images import GREY
from accel_trainer.tasks.detection.models.architecture import Architecture
from accel_trainer.tasks.detection.models.model_info import ModelInfo
from accel_trainer.tasks.detection.serving.finder import check_min_score

log = logging.getLogger(__name__)

BOX_TOLERANCE = 0.05  # Pixels.
SCORE_TOLERANCE = 1e-3
OUR_WORDS = "(batch, 3, height, width), RGB from 0 to 1"  # In the model.json of every version.

NMS_INPUTS = ("all_boxes", "all_scores")

# Each row of `nms_kept` is an image, a class and a candidate.
_NMS_GRAPH = """
nms (float[B, N, 4] all_boxes, float[B, N, C] all_scores)
=> (float[detections, 4] boxes, float[detections] scores, int64[detections] labels, int64[detections] image_indices)
<
    int64[1] nms_most = {{{max_boxes}}}, float[1] nms_iou = {{{iou:.6f}}}, float[1] nms_score = {{{min_score:.6f}}},
    int64 nms_first = {{0}}, int64 nms_second = {{1}}, int64[2] nms_without_class = {{0, 2}}
>
{{
    nms_by_class = Transpose <perm = [0, 2, 1]> (all_scores)
    nms_kept = NonMaxSuppression (all_boxes, nms_by_class, nms_most, nms_iou, nms_score)
    nms_places = Gather <axis = 1> (nms_kept, nms_without_class)
    boxes = GatherND (all_boxes, nms_places)
    scores = GatherND (nms_by_class, nms_kept)
    labels = Gather <axis = 1> (nms_kept, nms_second)
    image_indices = Gather <axis = 1> (nms_kept, nms_first)
}}
"""


@dataclass
class ExportArguments:
    nms: bool = False
    min_score: float | None = None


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
    """The largest differences between onnxruntime's results and torch's."""

    boxes: float
    scores: float


def export(
    model: nn.Module,
    architecture: Architecture[Any],
    info: ModelInfo,
    limits: NmsConfig,
    arguments: ExportArguments,
    folder: Path,
) -> None:
    if arguments.min_score is not None:
        check_min_score(arguments.min_score)
        limits = replace(limits, min_score=arguments.min_score)
    if not architecture.needs_nms:
        limits = replace(limits, iou=1.0)
    refuse_others_onnx(folder, OUR_WORDS)
    network = Decoding(model, architecture).eval()
    content = _to_onnx(network, info.image_size, NMS_INPUTS if arguments.nms else ("boxes", "scores"))

    difference = _compare(content, network, info.image_size)
    agreement = f"boxes differ from torch's by {difference.boxes:.1e} pixels and scores by {difference.scores:.1e}"
    agrees = difference.boxes <= BOX_TOLERANCE and difference.scores <= SCORE_TOLERANCE  # NaN does not.
    if not agrees:
        raise RunError(f"In onnxruntime, {agreement}, which is too much. Nothing was written.")
    if arguments.nms:
        content = _add_nms(content, limits)
        onnx_session(content)  # Which checks the graph.

    description = _description(info, architecture, limits, arguments.nms)
    write_onnx(folder, content, json.dumps(description, indent=2) + "\n")
    log.info("Wrote %s and model.json. In onnxruntime, %s.", folder / "model.onnx", agreement)


def _to_onnx(network: Decoding, size: int, outputs: tuple[str, str]) -> bytes:
    if not network.architecture.exports_any_size:
        with patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"):  # ONNX has no assertions.
            return to_onnx(network, {"images": torch.rand(1, 3, size, size)}, outputs)
    example = torch.rand(2, 3, size, size + SIZE_MULTIPLE)
    dynamic = torch.export.Dim.DYNAMIC
    return to_onnx(network, {"images": example}, outputs, dynamic_shapes=[{0: dynamic, 2: dynamic, 3: dynamic}])


def _compare(content: bytes, network: Decoding, size: int) -> _Difference:
    """Compare ONNX with torch, also on other shapes than the one that was traced, if it takes any."""
    session = onnx_session(content)
    shapes = [(1, 3, size, size)]
    if network.architecture.exports_any_size:
        shapes.append((3, 3, size - SIZE_MULTIPLE, size))
    box_differences = []
    score_differences = []
    for shape in shapes:
        images = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        onnx_boxes, onnx_scores = session.run(None, {"images": images.numpy()})
        boxes, scores = network(images)
        box_differences.append(abs(onnx_boxes - boxes.numpy()).max())
        score_differences.append(abs(onnx_scores - scores.numpy()).max())
    return _Difference(float(np.max(box_differences)), float(np.max(score_differences)))


def _add_nms(content: bytes, limits: NmsConfig) -> bytes:
    """Add the threshold and non-maximum suppression to an ONNX model whose outputs are named NMS_INPUTS.

    `limits.max_boxes` then holds for each class of an image.
    """
    import onnx.parser

    model = onnx.load_from_string(content)
    added = onnx.parser.parse_graph(_NMS_GRAPH.format(**vars(limits)))
    model.graph.node.extend(added.node)
    model.graph.initializer.extend(added.initializer)
    model.graph.ClearField("output")
    model.graph.output.extend(added.output)
    return model.SerializeToString()


def _description(info: ModelInfo, architecture: Architecture[Any], limits: NmsConfig, with_nms: bool) -> dict[str, Any]:
    images = f"float32 {OUR_WORDS}. {_how_to_resize(architecture, info.image_size)}"
    images += " Resize with Pillow's bilinear filter, which antialiases; another filter changes the scores."
    corners = "left, top, right and bottom in the input's pixels, not clipped to the image"
    outputs = {
        "boxes": f"(batch, positions, 4): {corners}",
        "scores": "(batch, positions, classes), before the threshold and any non-maximum suppression",
    }
    if with_nms:
        outputs = {
            "boxes": f"(detections, 4): {corners}. In order of image, class and falling score",
            "scores": "(detections,)",
            "labels": "(detections,): places in `classes`",
            "image_indices": "(detections,): places in the batch",
        }
    nms = asdict(limits) | {"needed": architecture.needs_nms and not with_nms, "by_class": True, "included": with_nms}
    return info.as_dict() | {"images": images, **outputs, "threshold": limits.min_score, "nms": nms}


def _how_to_resize(architecture: Architecture[Any], size: int) -> str:
    if not architecture.exports_any_size:
        return f"One image, stretched to {size} by {size}."
    resizing = architecture.resizing(size)
    if resizing.stretch:
        return f"Stretch the image to {resizing.longer_side} by {resizing.longer_side}."
    scale = f"Scale the longer side to {resizing.longer_side}"
    if resizing.multiple == 1:
        return f"{scale}, without padding."
    return f"{scale}, then pad the right and bottom with {GREY}/255 to multiples of {resizing.multiple}."
