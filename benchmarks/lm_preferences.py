"""DPO's settings on PandaLM, by cross-validation over prompts, with LoRA on SmolLM2-135M-Instruct.

python lm_preferences.py [--folds 2] [VARIANT ...]     each fold is a process of one thread, and they run side by side

Every pair is scored once, by the last weights of a run that has not seen its prompt.
"""

import argparse
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from common import real_data, run_recipe
from lm_tuning import SMOL, read_rows, write_rows

VARIANTS = {
    "default": "",
    "faster": "--optim.lr 3e-4",
    "sigmoid_norm": "--optim.lr 3e-4 --dpo.loss sigmoid_norm --dpo.beta 2",
    "ipo": "--optim.lr 3e-4 --dpo.loss ipo",
    "with_sft": "--optim.lr 3e-4 --dpo.loss sigmoid sft=0.2",
}
SHARED = f"--model.name {SMOL} --model.lora-rank 16 --precision bf16 --threads 1 --sample.tokens 0 --eval.every 0"


def write_folds(folder: Path, folds: int) -> list[int]:
    """Returns how many pairs each fold validates on."""
    pairs = read_rows(real_data("text/pandalm_pairs.jsonl"))
    prompts = sorted({pair["prompt"] for pair in pairs})
    random.Random(0).shuffle(prompts)
    sizes = []
    for fold in range(folds):
        held_out = set(prompts[fold::folds])
        write_rows(folder / f"train-{fold}.jsonl", (pair for pair in pairs if pair["prompt"] not in held_out))
        write_rows(folder / f"val-{fold}.jsonl", (pair for pair in pairs if pair["prompt"] in held_out))
        sizes.append(sum(pair["prompt"] in held_out for pair in pairs))
    return sizes


def scores(folder: Path, variant: str, fold: int) -> dict[str, float]:
    data = ["--data.path", folder / f"train-{fold}.jsonl", "--data.val-path", folder / f"val-{fold}.jsonl"]
    flags = [*SHARED.split(), "--eval.no-at-start", *VARIANTS[variant].split(), *data]
    return run_recipe("lm", folder / f"{variant}-{fold}", *flags)["metrics"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("variants", nargs="*", help=f"Default: {', '.join(VARIANTS)}")
    parser.add_argument("--folds", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(2) as pool:
        sizes = write_folds(Path(name), options.folds)
        for variant in options.variants or VARIANTS:
            by_fold = list(pool.map(partial(scores, Path(name), variant), range(options.folds)))
            for metric in ("reward_accuracy", "longer_accuracy"):
                values = [metrics[f"val/{metric}"] for metrics in by_fold]
                pooled = sum(value * size for value, size in zip(values, sizes, strict=True)) / sum(sizes)
                print(f"{variant}: {metric} {pooled:.3f}; by fold {[round(value, 3) for value in values]}", flush=True)


if __name__ == "__main__":
    main()
