"""An export as ONNX: model.onnx, and beside it model.json, which says how to use it."""

import contextlib
import io
import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from accel_trainer.errors import RunError, require_extra
from accel_trainer.io.files import replace_file, replacing
from accel_trainer.io.ownership import refuse_overwriting


def refuse_others_onnx(folder: Path, words: str) -> None:
    """Refuse, unless the folder has no export, or one of ours, whose model.json has these `words`."""
    description = folder / "model.json"
    refuse_overwriting(description, "--to", lambda start: words.encode() in start)
    refuse_overwriting(folder / "model.onnx", "--to", lambda start: description.exists())


def to_onnx(network: nn.Module, example: Mapping[str, Tensor], outputs: Sequence[str], **options: Any) -> bytes:
    """`example` has the inputs by name, in order. The options are those of `torch.onnx.export`."""
    require_extra("Export to ONNX", "onnx", "onnx", "onnxscript", "onnxruntime")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        inputs = tuple(example.values())
        try:
            program = torch.onnx.export(
                network, inputs, input_names=list(example), output_names=outputs, dynamo=True, **options
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).partition("\n")[0]
            raise RunError(f"torch cannot write this model as ONNX: {cause} Nothing was written.") from error
    assert program is not None
    model = program.model_proto
    _remove_notes(model)
    return model.SerializeToString()


def _remove_notes(message: Any) -> None:
    """torch notes on each node the paths and the source lines that it came from."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for part in value if isinstance(value, Sequence) else [value]:
                _remove_notes(part)


def onnx_session(content: bytes) -> Any:
    import onnxruntime

    return onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])


def write_onnx(folder: Path, content: bytes, description: str) -> None:
    """An earlier network goes first and the new one comes last, so that none is ever beside another's description."""
    with replacing(folder / "model.onnx") as aside:
        aside.write_bytes(content)
        (folder / "model.onnx").unlink(missing_ok=True)
        replace_file(folder / "model.json", description.encode())
