"""Distilling SmolLM2-360M-Instruct into SmolLM2-135M-Instruct, against plain fine-tuning for the same time.

python benchmarks/lm_distill.py [--seconds 60]

The rows are the synthetic sums of recipes/sums.py, with replies such as "12 + 34 = 46". Each method trains LoRA for as
many updates as fit the time, by a short trial. The score is the share of right greedy answers to 200 other sums.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

from common import ROOT, measured, run_recipe

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
SCORED = 200
TRIAL_UPDATES = 4
SCORING = ["--score.answers", SCORED, "--score.pattern", r"\d+", "--score.max-tokens", 24]
TRAINING = ["--model.name", STUDENT, "--model.lora-rank", 16, "--sample.tokens", 0, "--data.val-fraction", 0]
DISTILLING = ["--objective", "distill", "--teacher", TEACHER]
METHODS = {
    "fine-tuning": ("replies.jsonl", []),
    "distilling on the replies": ("replies.jsonl", DISTILLING),
    "distilling on prompts alone": ("prompts.jsonl", [*DISTILLING, "--rollout.max-tokens", 24]),
}


def write_rows(folder: Path) -> None:
    measured(ROOT / "recipes" / "sums.py", folder / "sums.jsonl")
    chats = []
    for row in map(json.loads, (folder / "sums.jsonl").read_text().splitlines()):
        a, b = re.findall(r"\d+", row["prompt"][0]["content"])
        chats.append([*row["prompt"], {"role": "assistant", "content": f"{a} + {b} = {row['answer']}"}])
    files = {"scored": chats[:SCORED], "replies": chats[SCORED:], "prompts": [chat[:1] for chat in chats[SCORED:]]}
    for name, own in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in own))


def accuracy(model: object, folder: Path) -> float:
    flags = ["--data.path", folder / "scored.jsonl", "--precision", "bf16", *SCORING]
    printed, _, _ = measured("-m", "accel_trainer", "evaluate", model, *flags)
    return json.loads(printed)["val/exact_match"]


def main(seconds: float, folder: Path) -> None:
    write_rows(folder)
    for model in (STUDENT, TEACHER):
        print(f"{model}: {accuracy(model, folder):.3f}", flush=True)
    for name, (file, flags) in METHODS.items():
        flags = [*TRAINING, "--data.path", folder / file, *flags]
        trial = run_recipe("lm", folder / f"{name}, trial", *flags, "--duration", TRIAL_UPDATES)
        updates = round(seconds * TRIAL_UPDATES / trial["train_seconds"])
        run = run_recipe("lm", folder / name, *flags, "--duration", updates)
        print(
            f"{name}: {accuracy(folder / name, folder):.3f}, {updates} updates in {run['train_seconds']:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60)
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args().seconds, Path(temporary))
