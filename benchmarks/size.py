"""Memory at real sizes, without a GPU.

python size.py plans      planned peaks for Llamas of 8B to 70B parameters, and what making each plan takes
python size.py validate   plans against real runs of 200M parameters on the CPU
python size.py lora       LoRA on a synthetic model of 1.1B parameters, sharded over two processes, against one
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from common import measured
from scaling import LARGE, launch

GIB = 2**30
SETTINGS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
SHAPES = {
    "1b": (2048, 5632, 22, 32, 32000),
    "8b": (4096, 14336, 32, 32, 128256),
    "32b": (5120, 27648, 64, 40, 152064),
    "70b": (8192, 28672, 80, 64, 128256),
}
ON_EIGHT = "--gpus 8 --batch-size 8 --parallel fsdp"
LORA = "--model.lora-rank 16"
JOBS = [
    ("8b", ON_EIGHT),
    ("32b", ON_EIGHT),
    ("70b", f"{ON_EIGHT} {LORA}"),
    ("8b", f"--batch-size 1 {LORA}"),
    ("8b", f"--batch-size 1 {LORA} --model.dtype nf4"),
]


def write_config(shape: str, folder: Path) -> Path:
    config = dict(zip(SETTINGS, SHAPES[shape], strict=True))
    config |= {"model_type": "llama", "num_key_value_heads": 8, "max_position_embeddings": 8192}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def plan(flags: str) -> dict[str, Any]:
    output, seconds, peak = measured("-m", "accel_trainer", "plan", "lm", *flags.split(), "--json")
    return json.loads(output.splitlines()[-1]) | {"seconds": seconds, "peak_gib": peak / 1024}


def plans(scratch: Path) -> None:
    for shape, flags in JOBS:
        folder = write_config(shape, scratch / shape)
        found = plan(f"--model.name {folder} --data.context 4096 --activation-checkpointing --optim.name adamw {flags}")
        line = "training {training_gib:.1f} GiB, evaluation {evaluation_gib:.1f}, host {host_gib:.0f}"
        line += "; planned in {seconds:.0f} s and {peak_gib:.1f} GiB"
        print(f"{shape} {flags}: {line.format(**found)}", flush=True)


def validate(scratch: Path) -> None:
    """A plan counts tensors. So the libraries' memory is taken off, and the allocator is made to keep nothing."""
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**16)
    shared = "--data.context 256 --batch-size 2 --precision fp32 --data.val-fraction 0 --data.tokenizer byte"
    for processes, parallel in ((1, "ddp"), (2, "ddp"), (2, "fsdp")):
        flags = f"{shared} --parallel {parallel}"
        libraries = max(launch(processes, f"{flags} --model.width 16 --debug").peaks)
        real = (max(launch(processes, f"{flags} {LARGE} --debug").peaks) - libraries) / 1024
        planned = plan(f"{flags} {LARGE} --gpus {processes}")["training_gib"]
        print(
            f"{processes} x {parallel}: planned {planned:.2f} GiB, real {real:.2f}: {planned / real - 1:+.0%}",
            flush=True,
        )


def write_model(shape: str, folder: Path, dtype: str) -> int:
    """With random weights, and one token for each byte. Returns the number of parameters."""
    import torch
    import transformers

    from accel_trainer import deferred_weights
    from accel_trainer.hf.deferred import save_pretrained
    from accel_trainer.tasks.lm.tokenizers.subwords import as_subwords
    from accel_trainer.tasks.lm.tokenizers.tokenizer import ByteTokenizer

    config = transformers.AutoConfig.from_pretrained(write_config(shape, folder))
    with deferred_weights(drawn=False):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    drawn = 0.02 * torch.randn(2**20, generator=torch.Generator().manual_seed(0))  # Drawing them all takes minutes.
    for number, weight in enumerate(weight for weight in model.parameters() if weight.ndim > 1):
        repeated = drawn.roll(number)[1:].repeat(weight.numel() // len(drawn) + 2)
        weight.data.copy_(repeated[: weight.numel()].view(weight.shape).to(weight.dtype))
    save_pretrained(model, folder)
    as_subwords(ByteTokenizer()).inner.save_pretrained(folder)
    return sum(weight.numel() for weight in model.parameters())


def lora(scratch: Path) -> None:
    folder = scratch / "model"
    parameters = write_model("1b", folder, "bfloat16")
    print(f"{parameters:,} parameters, which are {4 * parameters / GIB:.2f} GiB in fp32")
    flags = f"--model.name {folder} {LORA} --data.context 32 --batch-size 2 --duration 2 --log.every 1"
    flags += " --data.val-fraction 0.01 --eval.max-examples 1 --eval.every 0 --eval.no-at-start --sample.tokens 1"
    for processes, more in ((2, "--parallel fsdp"), (1, "--parallel ddp")):
        run = launch(processes, f"{flags} {more}")
        losses = [*(update["train/loss"] for update in run.updates), run.summary["metrics"]["val/loss"]]
        peaks = " and ".join(f"{peak / 1024:.2f}" for peak in run.peaks)
        print(f"{more}: peaks of {peaks} GiB; losses {' '.join(f'{loss:.5f}' for loss in losses)}", flush=True)


def main() -> None:
    parts = {"plans": plans, "validate": validate, "lora": lora}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    with tempfile.TemporaryDirectory() as scratch:
        parts[parser.parse_args().part](Path(scratch))


if __name__ == "__main__":
    main()
