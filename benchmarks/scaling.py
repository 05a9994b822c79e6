"""Several processes on one machine.

python scaling.py speed     two processes of one thread against one, on the language model
python scaling.py memory    peak memory of each of two processes under FSDP and DDP, with 200M parameters
"""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
from common import ROOT, high_water, spread

QUIET = "--threads 1 --device cpu --precision fp32 --data.val-fraction 0 --sample.tokens 0 --wandb.mode disabled"
PRESET = f"--config {ROOT}/recipes/configs/lm_shakespeare.toml --log.every 1"
SPEED = {
    "lm_shakespeare.toml": f"{PRESET} --duration 63",
    "the same, batch 96": f"{PRESET} --duration 15 --batch-size 96",
}
WARM_UP, ROUNDS = 3, 3
LARGE = "--model.layers 16 --model.local-layers 0 --model.width 1024 --model.mlp-ratio 2.75 --optim.name adamw"


class Launched(NamedTuple):
    summary: dict  # Empty under --debug, as are the updates.
    updates: list[dict]
    peaks: list[float]  # Each process's, in MiB.


def launch(processes: int, flags: str) -> Launched:
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        command += ["--nproc-per-node", str(processes), ROOT / "recipes/lm.py", "--out", out]
        launcher = psutil.Popen([*command, *f"{QUIET} {flags}".split()], stdout=output, stderr=subprocess.STDOUT)
        peaks: dict[int, float] = {}
        while launcher.poll() is None:
            peaks |= {child.pid: peak for child in launcher.children() if (peak := high_water(child.pid))}
            try:
                launcher.wait(0.2)
            except psutil.TimeoutExpired:
                continue
        if launcher.returncode:
            output.seek(0)
            sys.exit(output.read())
        own_peaks = [peaks[pid] for pid in sorted(peaks)][-processes:]
        if "--debug" in flags:
            return Launched({}, [], own_peaks)
        rows = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
        summary = json.loads(Path(out, "summary.json").read_text())
        return Launched(summary, [row for row in rows if "train/loss" in row], own_peaks)


def speed(processes: int, flags: str) -> float:
    """Examples a second, after the warm-up."""
    updates = launch(processes, flags).updates[WARM_UP:]
    return len(updates) / sum(1 / update["train/examples_per_second"] for update in updates)


def unconnected(flags: str) -> float:
    """What the machine allows: two separate runs at once, at the pace of the slower."""
    with ThreadPoolExecutor(2) as pool:
        return 2 * min(pool.map(speed, (1, 1), (flags, flags)))


def main() -> None:
    if sys.argv[1:] == ["memory"]:
        for parallel in ("ddp", "fsdp"):
            summary, _, peaks = launch(2, f"{LARGE} --batch-size 2 --duration 3 --parallel {parallel}")
            print(f"{parallel}: {summary['parameters']:,} parameters, peaks of {[round(peak) for peak in peaks]} MiB")
        return
    for name, flags in SPEED.items():
        turns = [(speed(1, flags), speed(2, flags), unconnected(flags)) for _ in range(ROUNDS)]
        ours, ceiling = (spread([turn[column] / turn[0] for turn in turns]) for column in (1, 2))
        print(f"{name}: {ours} times the throughput; two unconnected runs have {ceiling}", flush=True)


if __name__ == "__main__":
    main()
