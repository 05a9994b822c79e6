"""Several processes on one machine.

python scaling.py speed     two processes of one thread against one, on the language model
python scaling.py memory    peak memory of each of two processes under FSDP and DDP, with 200M parameters
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from common import ROOT, high_water, spread

QUIET = "--threads 1 --device cpu --precision fp32 --data.val-fraction 0 --sample.tokens 0"
SPEED = {
    "lm_shakespeare.toml": f"--config {ROOT}/recipes/configs/lm_shakespeare.toml --duration 30",
    "the same, batch 96": f"--config {ROOT}/recipes/configs/lm_shakespeare.toml --duration 10 --batch-size 96",
}
LARGE = "--model.layers 16 --model.local-layers 0 --model.width 1024 --model.mlp-ratio 2.75 --optim.name adamw"


def launch(processes: int, flags: str) -> tuple[dict, list[float]]:
    """The summary, and each process's peak MiB."""
    import psutil

    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        command += [
            "--nproc-per-node",
            str(processes),
            ROOT / "recipes/lm.py",
            "--out",
            out,
            "--wandb.mode",
            "disabled",
        ]
        launcher = psutil.Popen([*command, *f"{QUIET} {flags}".split()], stdout=subprocess.DEVNULL)
        peaks: dict[int, float] = {}
        while launcher.poll() is None:
            peaks |= {child.pid: peak for child in launcher.children() if (peak := high_water(child.pid))}
            try:
                launcher.wait(0.3)
            except psutil.TimeoutExpired:
                continue
        return json.loads(Path(out, "summary.json").read_text()), [peaks[pid] for pid in sorted(peaks)][-processes:]


def main() -> None:
    if sys.argv[1:] == ["memory"]:
        for parallel in ("ddp", "fsdp"):
            summary, peaks = launch(2, f"{LARGE} --batch-size 2 --duration 3 --parallel {parallel}")
            print(f"{parallel}: {summary['parameters']:,} parameters, peaks of {[round(peak) for peak in peaks]} MiB")
        return
    for name, flags in SPEED.items():
        turns = [[launch(processes, flags)[0]["train_seconds"] for processes in (1, 2)] for _ in range(3)]
        print(f"{name}: {spread([one / two for one, two in turns])} times the throughput", flush=True)


if __name__ == "__main__":
    main()
