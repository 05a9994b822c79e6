"""Kill a run with SIGKILL at random moments, many times, and compare its end with an uninterrupted run's."""

import argparse
import json
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from multiprocessing.process import BaseProcess
from pathlib import Path

FLAGS = (
    "lm --model.width 32 --model.layers 2 --model.dropout 0.1 --ema.decay 0.99 --device cpu --precision fp32 "
    "--threads 1 --micro-batch-size 6 --checkpoint.every 3 --eval.every 20 --eval.max-examples 24 --log.every 2 "
    "--wandb.mode disabled"
)
# Forks of a process that has imported torch, so that the kills fall on the trainer's work and not on imports.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch._dynamo", "accel_trainer.loop.trainer", "accel_trainer.tasks.lm.task", "tyro"])


def work(argv: list[str], environment: dict[str, str]) -> None:
    from accel_trainer.cli import main

    os.environ.update(environment)
    with Path(f"{argv[-1]}.log").open("a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    main(argv)


def start(out: Path, updates: int, processes: int) -> list[BaseProcess]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": processes}
    job = []
    for rank in range(processes):
        environment = {k: str(v) for k, v in (group | {"RANK": rank, "LOCAL_RANK": rank}).items() if processes > 1}
        argv = [*FLAGS.split(), "--duration", str(updates), "--out", str(out)]
        job.append(FORKS.Process(target=work, args=(argv, environment)))
        job[-1].start()
    return job


def finish(out: Path, updates: int, processes: int) -> dict[str, object]:
    for process in start(out, updates, processes):
        process.join()
        if process.exitcode:
            sys.exit(Path(f"{out}.log").read_text()[-3000:])
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    losses = [(row["step"], name, row[name]) for row in rows for name in ("train/loss", "val/loss") if name in row]
    folders = out / "best", out / "last", out / f"checkpoints/step-{updates:08d}"
    files = {str(path.relative_to(out)): path.read_bytes() for f in folders for path in f.glob("*.safetensors")}
    return {"losses": losses, **files}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--updates", type=int, default=2500)
    options = parser.parse_args()
    chance, during_saves, step = random.Random(0), 0, 0

    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "killed")
        began = time.perf_counter()
        expected = finish(Path(folder, "reference"), options.updates, options.processes)
        lifetime = 1.6 * (time.perf_counter() - began) / options.kills
        for kill in range(options.kills):
            job = start(run, options.updates, options.processes)
            time.sleep(chance.uniform(0, lifetime + 0.4))  # Start-up and resuming are fair game too.
            deadline = time.monotonic() + 3
            while kill % 3 == 0 and time.monotonic() < deadline and not any(run.glob("**/.*.partial/*")):
                time.sleep(0.001)
            if any(process.exitcode is not None for process in job):
                sys.exit(f"The job ended by itself before kill {kill + 1}:\n{Path(f'{run}.log').read_text()[-2000:]}")
            for process in chance.sample(job, len(job)):
                process.kill()
                process.join()
            during_saves += any(run.glob("**/.step-*")) or any(run.glob(".[bl]*st.*"))
            step = max((int(path.name[5:]) for path in run.glob("checkpoints/step-*")), default=0)
        found = finish(run, options.updates, options.processes)

    print(
        f"{options.kills} kills, {during_saves} of them during a save; the last at update {step} of {options.updates}"
    )
    if different := [name for name in expected if found.get(name) != expected[name]]:
        sys.exit(f"DIFFERENT from the uninterrupted run: {', '.join(different)}")
    print(f"identical to the uninterrupted run: {', '.join(expected)}")


if __name__ == "__main__":
    main()
