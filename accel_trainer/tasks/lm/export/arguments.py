"""The language model's own flags of `accel-trainer export`."""

from dataclasses import dataclass
from typing import Literal

import torch
from tyro.conf import FlagCreatePairsOff

from accel_trainer import parse_arguments

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
HELP = """\
Write the model for transformers' AutoModelForCausalLM.from_pretrained.

  --adapter                    write LoRA as an adapter, and do not merge it
  --dtype auto|fp32|bf16|fp16  of the weights; auto: that of the pretrained model, or fp32 if there was none"""


@dataclass
class ExportArguments:
    adapter: FlagCreatePairsOff[bool] = False
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"

    def chosen_dtype(self, of_the_base: str | None) -> str:
        """A key of DTYPES. `of_the_base` is torch's name for a type, such as bfloat16."""
        if self.dtype != "auto":
            return self.dtype
        by_torch_name = {str(dtype).removeprefix("torch."): name for name, dtype in DTYPES.items()}
        return by_torch_name.get(of_the_base or "", "fp32")


def parse_export_arguments(argv: list[str]) -> ExportArguments:
    return parse_arguments(ExportArguments, argv, "accel-trainer export RUN --to DIR")
