"""The built-in decoder, as a transformers folder with a modelling file of its own."""

import ast
import inspect
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from accel_trainer import import_transformers
from accel_trainer.hf.deferred import save_pretrained
from accel_trainer.tasks.lm.config import DecoderConfig
from accel_trainer.tasks.lm.models import decoder
from accel_trainer.tasks.lm.serving.export.formats import ExportFormat

MODULE = "modeling_decoder"
SIZES = ("layers", "local_layers", "width", "heads", "mlp_ratio", "bigrams", "dropout")
HEADER = """\
# Written by `accel-trainer export`, and in need of torch and transformers alone.
# For a loss, give `labels` to AccelDecoderForCausalLM: the functions for Decoder's own are not included.
from __future__ import annotations

"""


class DecoderFormat(ExportFormat):
    name = "decoder"
    trust_code = True  # The code is our own.

    def __init__(self, config: DecoderConfig, vocab_size: int, context: int, end_tokens: Collection[int]) -> None:
        self._transformers = import_transformers("`accel-trainer export`")
        from accel_trainer.tasks.lm.serving.export import modeling_decoder  # It imports transformers.

        self._modeling = modeling_decoder
        self._end_tokens = sorted(end_tokens)
        sizes = {name: getattr(config, name) for name in SIZES}
        self._config = modeling_decoder.AccelDecoderConfig(sizes, vocab_size, context)
        self._config.auto_map = {
            "AutoConfig": f"{MODULE}.{modeling_decoder.AccelDecoderConfig.__name__}",
            "AutoModelForCausalLM": f"{MODULE}.{modeling_decoder.AccelDecoderForCausalLM.__name__}",
        }

    def convert(self, model: nn.Module) -> Any:
        with torch.device("meta"):
            converted = self._modeling.AccelDecoderForCausalLM(self._config)
        tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        converted.decoder.load_state_dict(tensors, assign=True)
        return converted

    def save(self, converted: Any, folder: Path) -> None:
        ends = self._end_tokens or None
        converted.generation_config = self._transformers.GenerationConfig(eos_token_id=ends, use_cache=False)
        save_pretrained(converted, folder)
        # The architecture's one source is copied, so that an export cannot fall behind it.
        source = "\n\n".join(_without_our_imports(module) for module in (decoder, self._modeling))
        (folder / f"{MODULE}.py").write_text(HEADER + source, "utf-8")


def _without_our_imports(module: ModuleType) -> str:
    lines = inspect.getsource(module).splitlines(keepends=True)
    for statement in reversed(ast.parse("".join(lines)).body):
        if isinstance(statement, ast.ImportFrom) and str(statement.module).startswith("accel_trainer"):
            del lines[statement.lineno - 1 : statement.end_lineno]
    return "".join(lines)
