"""`accel-trainer export RUN --to DIR`: the detector as ONNX."""

import contextlib
import dataclasses
import io
import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from accel_trainer import RunError, replace_file, require_extra
from accel_trainer.tasks.detection.boxes import decode
from accel_trainer.tasks.detection.config import STRIDES, DetectionConfig
from accel_trainer.tasks.detection.data.images import GREY

log = logging.getLogger(__name__)

BOX_TOLERANCE, SCORE_TOLERANCE = 0.05, 1e-3


class Decoding(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        decoded = decode(self.model(images))
        return decoded.boxes, decoded.class_logits.sigmoid()


def export(model: nn.Module, config: DetectionConfig, ids: dict[str, int], folder: Path) -> None:
    require_extra("Export to ONNX", "onnx", "onnx", "onnxscript", "onnxruntime")
    import onnxruntime

    network, size, step = Decoding(model).eval(), config.data.pixels, STRIDES[-1]
    free = {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        program = torch.onnx.export(
            network,
            (torch.rand(2, 3, size, size + step),),
            input_names=["images"],
            output_names=["boxes", "scores"],
            dynamic_shapes=[free],
            dynamo=True,
        )
    assert program is not None
    content = program.model_proto.SerializeToString()

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    worst = np.zeros(2)
    for shape in ((1, 3, size, size), (3, 3, size - step, size)):
        images = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        pairs = zip(session.run(None, {"images": images.numpy()}), network(images), strict=True)
        worst = np.maximum(worst, [abs(theirs - ours.numpy()).max() for theirs, ours in pairs])
    agreement = f"boxes differ from torch's by {worst[0]:.1e} pixels and scores by {worst[1]:.1e}"
    if not (worst <= (BOX_TOLERANCE, SCORE_TOLERANCE)).all():
        raise RunError(f"In onnxruntime, {agreement}, which is too much. Nothing was written.")

    description = {
        "classes": list(ids),
        "category_ids": list(ids.values()),
        "size": size,
        "images": f"float32 (batch, 3, height, width), RGB from 0 to 1. Scale the longer side to {size}, then pad the "
        f"right and bottom with {GREY}/255 to multiples of {step}.",
        "boxes": "(batch, positions, 4): left, top, right and bottom in the input's pixels",
        "scores": "(batch, positions, classes), before non-maximum suppression",
        "nms": dataclasses.asdict(config.nms),
    }
    replace_file(folder / "model.onnx", content)
    replace_file(folder / "model.json", (json.dumps(description, indent=2) + "\n").encode())
    log.info("Wrote %s and model.json. In onnxruntime, %s.", folder / "model.onnx", agreement)
