"""Interrupt runs at random moments, many times, and compare the end of each with an uninterrupted run's."""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

from common import ROOT

SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGHUP)
COMMON = (
    "--device cpu --precision fp32 --threads 1 --ema.decay 0.99 --checkpoint.every 3 --eval.every 20 "
    "--eval.max-examples 8 --log.every 1 --wandb.mode disabled"
)
DECODER = "lm --model.width 32 --model.layers 2 --model.dropout 0.1 --micro-batch-size 6 --sample.tokens 8"
TUNING = "lm --model.name llama --batch-size 4 --sample.tokens 4"
PROMPTS = "--data.path prompts.jsonl --rollout.max-tokens 6"
GRPO = f"{TUNING} --objective grpo --reward rewards.py:noisy {PROMPTS}"
REWARDS = (
    "import random\ndef noisy(completions, **_):\n    return [len(text) + random.random() for text in completions]"
)
UPDATES_BETWEEN = 8  # Interruptions, at most.


class Case(NamedTuple):
    flags: str
    interruptions: int
    processes: int = 1
    loses_its_disk: bool = False


CASES = {
    "lm": Case(DECODER, 50),
    "lm-ddp": Case(DECODER, 20, processes=2),
    "lm-fsdp": Case(f"{DECODER} --parallel fsdp", 20, processes=2),
    "stream": Case(f"{DECODER} --data.path shards --data.stream --data.shuffle-tokens 3000", 40),
    "lora": Case(f"{TUNING} --data.path pairs.jsonl --model.lora-rank 2 --model.lora-dropout 0.1", 30),
    "dpo": Case(f"{TUNING} --data.path preferences.jsonl", 30),
    "grpo": Case(f"{GRPO} --grpo.beta 0.1", 30),
    "grpo-fsdp": Case(f"{GRPO} --model.lora-rank 2 --grpo.beta 0.1 --parallel fsdp", 15, processes=2),
    "distill": Case(f"{TUNING} --objective distill --teacher teacher {PROMPTS}", 30),
    "traffic": Case("traffic --data.path speeds.npy", 40),
    "detection": Case("detection --data.path images --data.size 64 --model.name pico --batch-size 2", 30),
    "fit": Case("fit", 20),
    "fit-stream": Case("fit-stream", 20, processes=2),
    "mirror": Case(f"{DECODER} --checkpoint.mirror {{out}}-mirror", 40, loses_its_disk=True),
}
# Forks of a process that has imported torch, so that the signals fall on the trainer's work and not on imports.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        *("torch._dynamo", "torch.distributed.fsdp", "accel_trainer.loop.trainer", "tyro", "matplotlib.figure", "peft"),
        *(f"accel_trainer.tasks.{recipe}.task" for recipe in ("lm", "traffic", "detection")),
    ]
)


def write_synthetic_data() -> None:
    sys.path.insert(0, str(ROOT / "tests"))
    import labelled
    import numpy as np
    import tiny_models

    rows = [{"prompt": row["question"], "response": row["answer"]} for row in tiny_models.pairs(200)]
    tiny_models.save("llama")
    tiny_models.write_rows("pairs.jsonl", rows)
    preferences = [{"prompt": row["prompt"], "chosen": row["response"], "rejected": "No."} for row in rows]
    tiny_models.write_rows("preferences.jsonl", preferences)
    tiny_models.save("qwen3", "teacher")
    tiny_models.write_rows("prompts.jsonl", [{"prompt": row["prompt"]} for row in rows])
    Path("rewards.py").write_text(REWARDS)
    Path("shards").mkdir()
    for shard in range(4):
        documents = [{"text": f"{row['prompt']} {row['response']} " * 5} for row in rows[shard::4]]
        tiny_models.write_rows(f"shards/{shard}.jsonl", documents)
    np.save("speeds.npy", np.random.default_rng(0).uniform(1, 9, (600, 5)))
    labelled.coco_set("images")


def work(argv: list[str], environment: dict[str, str], folder: Path) -> None:
    from accel_trainer.cli import main

    os.environ.update(environment)
    os.chdir(folder)
    with Path(f"{argv[-1]}.log").open("a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    if argv[0].startswith("fit"):
        fit_as_a_script(argv)
    else:
        main(argv)


def fit_as_a_script(argv: list[str]) -> None:
    """With dropout, augmentation, its own optimizer and a ReduceLROnPlateau, on a weighted sampler or a stream."""
    import torch
    from torch import nn
    from torch.utils import data

    from accel_trainer import Config, fit, parse

    torch.manual_seed(0)
    x = torch.randn(200, 4)
    rows = data.TensorDataset(x, x[:, :3].argmax(1))

    class Augmented(data.IterableDataset):
        def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
            return ((x[index] + 0.1 * torch.randn(4), rows[index][1]) for index in torch.randperm(200))

    weighted = data.DataLoader(rows, 24, sampler=data.WeightedRandomSampler(x[:, 0].abs(), 200))
    model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 3))
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(torch.optim.Adam(model.parameters(), 0.05), "min", 0.7, 0, 0.2)
    own = {"loss": nn.CrossEntropyLoss(), "schedule": plateau, "config": parse(Config, argv[1:])}
    fit(model, weighted if argv[0] == "fit" else Augmented(), rows, **own)


def start(case: Case, out: Path, updates: int) -> list[BaseProcess]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    argv = [*case.flags.format(out=out).split(), *COMMON.split(), "--duration", str(updates), "--out", str(out)]
    job = []
    for rank in range(case.processes):
        environment = {"ACCEL_TRAINER_CACHE": ".cache"}
        if case.processes > 1:
            group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "RANK": rank, "LOCAL_RANK": rank}
            group |= {"WORLD_SIZE": case.processes, "LOCAL_WORLD_SIZE": case.processes}
            environment |= {name: str(value) for name, value in group.items()}
        job.append(FORKS.Process(target=work, args=(argv, environment, Path.cwd())))
        job[-1].start()
    return job


def fail(out: Path, what: str) -> None:
    sys.exit(f"{out}: {what}\n{Path(f'{out}.log').read_text()[-3000:]}")


def finish(case: Case, out: Path, updates: int) -> dict[str, object]:
    for process in start(case, out, updates):
        process.join()
        if process.exitcode:
            fail(out, f"exit status {process.exitcode}")
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    losses = [(row["step"], name, row[name]) for row in rows for name in ("train/loss", "val/loss") if name in row]
    folders = [out / "best", out / "last", out / f"checkpoints/step-{updates:08d}"]
    files = [file for folder in folders for file in folder.glob("*.safetensors")]
    return {"losses": losses} | {str(file.relative_to(out)): file.read_bytes() for file in files}


def newest_step(out: Path) -> int:
    with contextlib.suppress(OSError):  # The run may be removing one.
        return max((int(path.parent.name[5:13]) for path in out.glob("checkpoints/step-*/manifest.json")), default=0)
    return 0


def is_saving(out: Path) -> bool:
    return any(out.glob("checkpoints/.step-*")) or any(out.glob(".[bl]*st.*"))


def interrupt(case: Case, out: Path, updates: int, number: int, chance: random.Random) -> str:
    """Start the job, and signal it. One in five is hit early, while it starts or resumes. Returns what was done."""
    step = newest_step(Path(f"{out}-mirror") if case.loses_its_disk else out)
    job = start(case, out, updates)
    deadline = time.monotonic() + (chance.uniform(0, 1) if chance.random() < 0.2 else 120)
    goal = step + chance.randrange(1, UPDATES_BETWEEN - 4)
    while time.monotonic() < deadline and newest_step(out) < goal and all(process.is_alive() for process in job):
        time.sleep(0.002)
    time.sleep(chance.uniform(0, 0.01))
    if not all(process.is_alive() for process in job):
        fail(out, f"it ended by itself before interruption {number + 1}")

    chosen = SIGNALS[number % len(SIGNALS)]
    for process in chance.sample(job, len(job)):
        os.kill(process.pid, chosen)
    for process in job:
        process.join()
    # A process that has yet to set its handlers dies of the signal, and its peers then fail.
    if len(job) == 1 and job[0].exitcode not in (0, -chosen):
        fail(out, f"exit status {job[0].exitcode} after {chosen.name}")
    return f"{chosen.name} in a save" if is_saving(out) else chosen.name


def soak(name: str, case: Case) -> bool:
    chance = random.Random(0)
    updates = UPDATES_BETWEEN * case.interruptions + 40
    expected = finish(case, Path(f"{name}-reference"), updates)
    out = Path(name)
    done: Counter[str] = Counter()
    for number in range(case.interruptions):
        done[interrupt(case, out, updates, number, chance)] += 1
        step = newest_step(out)
        if case.loses_its_disk:
            shutil.rmtree(out, ignore_errors=True)
    found = finish(case, out, updates)

    different = [part for part in expected if found.get(part) != expected[part]]
    verdict = f"DIFFERENT: {', '.join(different)}" if different else "identical"
    print(f"{name}: {dict(sorted(done.items()))}, the last at update {step} of {updates}: {verdict}", flush=True)
    return not different


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    names = parser.parse_args().cases
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_synthetic_data()
        identical = [soak(name, CASES[name]) for name in names]
    print(f"{sum(CASES[name].interruptions for name in names)} interruptions in all")
    sys.exit(0 if all(identical) else 1)


if __name__ == "__main__":
    main()
