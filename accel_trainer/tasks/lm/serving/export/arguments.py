"""The language model's own flags of `accel-trainer export`."""

from dataclasses import dataclass
from typing import Literal

import torch
from tyro.conf import FlagCreatePairsOff

from accel_trainer import UsageError, parse_arguments

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
HELP = """\
Write the model for transformers' AutoModelForCausalLM.from_pretrained or, with --to FILE.gguf, for llama.cpp.

  --adapter                    write LoRA as an adapter, and do not merge it
  --dtype auto|fp32|bf16|fp16  of the weights; auto: the pretrained model's if that keeps what was learnt, or else fp32
  --quantize TYPE              of a GGUF file: Q8_0, Q4_K_M, or another of llama-quantize's"""


@dataclass
class ExportArguments:
    adapter: FlagCreatePairsOff[bool] = False
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    quantize: str | None = None


def parse_export_arguments(argv: list[str], has_lora: bool) -> ExportArguments:
    arguments = parse_arguments(ExportArguments, argv, "accel-trainer export RUN --to DIR")
    if arguments.adapter and not has_lora:
        raise UsageError("--adapter is for a run with LoRA, and this one trained all its weights.")
    return arguments
