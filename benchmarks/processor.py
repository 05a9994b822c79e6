"""What a CPU gives, with the sides in turns, each in its own process.

python processor.py precision   each workload's update in fp32 and in bf16, and which of them `auto` takes
python processor.py busy        with half of the cores taken, against one thread; and what watching for that costs
python processor.py photos      `detection_photos` against the commit 0fe0f81
python processor.py quality     each recipe's result in fp32 and by default
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from common import ROOT, check_out, measured, real_data, spread
from traffic_quality import metro_flags

COMMAND = "import sys; sys.path.insert(0, {folder!r}); {first}from accel_trainer.cli import main; main()"
WITHOUT_WATCHING = "import accel_trainer.runtime.sharing as s; s.share_the_cores = lambda: None; "


class Turn(NamedTuple):
    milliseconds: float  # The mean of the updates after the first quarter.
    memory: float
    precision: str
    metrics: dict[str, float]


#: The same work for both commits, whose presets differ.
MOBILENET = "--model.backbone mobilenetv3_large_100.ra_in1k --model.frozen-stride 4 --data.size 512 --augment.crop 320"


def workloads() -> dict[str, tuple[list[Any], int]]:
    """Each one's command, and the updates that take a few seconds."""
    text = ["--data.path", real_data("text/tinyshakespeare.txt"), "--sample.tokens", 0]
    pems08 = ["--data.path", real_data("traffic/pems08/PEMS08.npz")]
    los_loop = ["--data.path", real_data("traffic/los_loop/los_speed.h5"), "--duration", 200, "--eval.every", 0]
    return {
        "lm_shakespeare_fast": (["lm", "--config", "lm_shakespeare_fast", *text], 200),
        "lm_shakespeare": (["lm", "--config", "lm_shakespeare", *text], 48),
        "detection_small": (
            ["detection", "--config", "detection_small", "--data.path", real_data("detection/bccd")],
            40,
        ),
        "detection_photos": (
            [
                "detection",
                "--config",
                "detection_photos",
                "--data.path",
                real_data("detection/aquarium"),
                *MOBILENET.split(),
            ],
            32,
        ),
        "metro": (["traffic", *metro_flags()], 300),
        "horizon_96": (["traffic", "--data.horizon", 96], 120),
        "traffic_agcrn": (["traffic", "--config", "traffic_agcrn", *pems08, "--batch-size", 4], 24),
        "agcrn_los_loop": (["traffic", "--config", "traffic_agcrn", *los_loop, "--batch-size", 4], 24),
    }


def turn(flags: list[Any], updates: int | None, folder: Path = ROOT, first: str = "") -> Turn:
    """Without `updates` it is the whole run."""
    short = [] if updates is None else ["--duration", updates, "--eval.every", 0, "--eval.max-examples", 2]
    with tempfile.TemporaryDirectory() as name:
        out = Path(name, "run")
        command = COMMAND.format(folder=str(folder), first=first)
        _, _, memory = measured(
            "-c", command, *flags, *short, "--log.every", 4, "--wandb.mode", "disabled", "--out", out
        )
        rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        config = json.loads((out / "config.json").read_text())
        metrics = json.loads((out / "summary.json").read_text())["metrics"]
    rates = [row["train/examples_per_second"] for row in rows if "train/examples_per_second" in row]
    milliseconds = 1000 * config["batch_size"] / statistics.harmonic_mean(rates[len(rates) // 4 :])
    return Turn(milliseconds, memory, config["resolved"]["precision"], metrics)


def ratios(pairs: list[tuple[Turn, Turn]]) -> str:
    times = spread([first.milliseconds / second.milliseconds for first, second in pairs])
    memory = spread([first.memory / second.memory for first, second in pairs])
    return f"{times} of the time, {spread([first.milliseconds for first, _ in pairs], 1)} ms, {memory} of the memory"


@contextmanager
def half_of_the_cores_taken() -> Iterator[None]:
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range((os.cpu_count() or 2) // 2)]
    try:
        yield
    finally:
        for process in others:
            process.kill()


def precision(flags: list[Any], updates: int, rounds: int) -> str:
    chosen = turn(flags, 4).precision
    in_bf16 = flags if chosen == "bf16" else [*flags, "--precision", "bf16"]
    pairs = [(turn(in_bf16, updates), turn([*flags, "--precision", "fp32"], updates)) for _ in range(rounds)]
    return f"auto takes {chosen}; bf16 has {ratios(pairs)}"


def busy(flags: list[Any], updates: int, rounds: int) -> str:
    quiet = [(turn(flags, updates), turn(flags, updates, first=WITHOUT_WATCHING)) for _ in range(rounds)]
    with half_of_the_cores_taken():
        shared = [(turn(flags, updates), turn([*flags, "--threads", 1], updates)) for _ in range(rounds)]
    return f"busy, against one thread: {ratios(shared)}\n  quiet, against not watching: {ratios(quiet)}"


def photos(flags: list[Any], updates: int, rounds: int) -> str:
    with tempfile.TemporaryDirectory() as name:
        check_out("0fe0f81", name)
        pairs = [(turn(flags, 2 * updates, Path(name)), turn(flags, 2 * updates)) for _ in range(rounds)]
    return f"0fe0f81 has {ratios(pairs)}"


def quality(flags: list[Any], updates: int, rounds: int) -> str:
    lines = []
    for seed in range(rounds):
        for asked in ("fp32", "auto"):
            found = turn([*flags, "--precision", asked, "--seed", seed], None)
            scores = {
                name: round(found.metrics[name], 4)
                for name in found.metrics
                if name.endswith(("/loss", "/ap", "/ap50", "/mae"))
            }
            lines.append(f"seed {seed} in {found.precision}: {found.milliseconds:.1f} ms, {scores}")
    return "\n  ".join(lines)


def main() -> None:
    cases = {case.__name__: case for case in (precision, busy, photos, quality)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("workloads", nargs="*", help="Default: all")
    parser.add_argument("--rounds", type=int, default=3)
    options, further_flags = parser.parse_known_args()
    known = workloads()
    for name in ["detection_photos"] if options.case == "photos" else options.workloads or known:
        flags, updates = known[name]
        print(f"{name}: {cases[options.case]([*flags, *further_flags], updates, options.rounds)}", flush=True)


if __name__ == "__main__":
    main()
