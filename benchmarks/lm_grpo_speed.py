"""GRPO's updates a second and peak memory against TRL's, on SmolLM2-135M-Instruct with LoRA and 8 samples a prompt.

python benchmarks/lm_grpo_speed.py [--rounds 2] [--updates 6] [--cases sums gsm8k]

sums    4 synthetic sums an update, 16 tokens, the rewards of recipes/sums.py. Some groups have no spread.
gsm8k   4 of GSM8K's questions, 64 tokens, and a reward that varies in every group, so that none is skipped.

The first update is not timed. TRL runs without gradient checkpointing, and with each of the forms in --peers.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from common import ROOT, measured, real_data, spread

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = 4
SAMPLES = 8
RANK = 16
LR = 1e-4
MAX_TOKENS = {"sums": 16, "gsm8k": 64}
SUMS = ROOT / "recipes" / "sums.py"
REWARDS = {"sums": [(SUMS, "correct"), (SUMS, "number_only")], "gsm8k": [(Path(__file__).resolve(), "digits")]}
#: TRL's weights, and whether it autocasts to bf16.
PEERS = {"bf16": ("bfloat16", True), "autocast": ("float32", True), "fp32": ("float32", False)}

ends: list[float] = []


def digits(completions: list[list[dict[str, str]]], **others: Any) -> list[float]:
    texts = [chat[-1]["content"] for chat in completions]
    return [sum(map(str.isdigit, text)) / (1 + len(text)) for text in texts]


def ours(case: str, rows: str, updates: int) -> None:
    from accel_trainer.cli import main
    from accel_trainer.loop.step import Step

    apply = Step.apply

    def timed_apply(*arguments: Any) -> None:
        apply(*arguments)
        ends.append(time.perf_counter())

    Step.apply = timed_apply
    flags = f"--model.lora-rank {RANK} --batch-size {PROMPTS} --rollout.max-tokens {MAX_TOKENS[case]} --optim.lr {LR}"
    flags += f" --duration {updates} --data.val-fraction 0 --sample.tokens 0 --wandb.mode disabled --objective grpo"
    rewards = [f"{file}:{name}" for file, name in REWARDS[case]]
    with tempfile.TemporaryDirectory() as out:
        main(["lm", "--model.name", MODEL, "--data.path", rows, "--out", out, *flags.split(), "--reward", *rewards])


def theirs(case: str, rows: str, updates: int, form: str) -> None:
    import runpy

    import datasets
    import peft
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **options: Any) -> None:
            ends.append(time.perf_counter())

    dtype, autocasts = PEERS[form]
    with tempfile.TemporaryDirectory() as out:
        settings = trl.GRPOConfig(
            out,
            max_steps=updates,
            per_device_train_batch_size=PROMPTS * SAMPLES,
            num_generations=SAMPLES,
            max_completion_length=MAX_TOKENS[case],
            learning_rate=LR,
            bf16=autocasts,
            use_cpu=True,
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": dtype},
            save_strategy="no",
            report_to=[],
        )
        trl.GRPOTrainer(
            MODEL,
            [runpy.run_path(str(file))[name] for file, name in REWARDS[case]],
            settings,
            datasets.Dataset.from_list(list(map(json.loads, Path(rows).read_text().splitlines()))),
            peft_config=peft.LoraConfig(
                task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"
            ),
            callbacks=[Clock()],
        ).train()


def write_rows(case: str, path: Path) -> None:
    if case == "sums":
        measured(SUMS, path)
        return
    lines = real_data("text/gsm8k_2000.jsonl").read_text().splitlines()[:200]
    rows = [{"prompt": [{"role": "user", "content": json.loads(line)["question"]}]} for line in lines]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def compare(case: str, sides: list[str], rounds: int, updates: int) -> None:
    seconds: dict[str, list[float]] = {side: [] for side in sides}
    mib: dict[str, list[float]] = {side: [] for side in sides}
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.jsonl")
        write_rows(case, rows)
        for _ in range(rounds):
            for side in sides:
                printed, _, peak = measured(__file__, "side", side, case, rows, updates)
                seconds[side].append(float(printed.split()[-1]))
                mib[side].append(peak)
    for side in sides:
        ratio = statistics.median(seconds[side]) / statistics.median(seconds["ours"])
        print(f"{case:6}{side:9}{spread(seconds[side])} s an update, {ratio:.2f} x ours, {spread(mib[side], 0)} MiB")


if __name__ == "__main__" and sys.argv[1:2] == ["side"]:
    side, case, rows, updates = sys.argv[2:]
    ours(case, rows, int(updates)) if side == "ours" else theirs(case, rows, int(updates), side)
    print("\n", (ends[-1] - ends[0]) / (len(ends) - 1))
elif __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--updates", type=int, default=6)
    parser.add_argument("--cases", nargs="+", choices=MAX_TOKENS, default=list(MAX_TOKENS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["bf16"])
    asked = parser.parse_args()
    for case in asked.cases:
        compare(case, ["ours", *asked.peers], asked.rounds, asked.updates)
