"""What the benchmarks share."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
ACCELERATE_LAUNCH = (Path(sys.executable).with_name("accelerate"), "launch")


def real_data(name: str) -> Path:
    path = Path(os.environ.get("ACCEL_TRAINER_DATA", "data")) / name
    if not path.exists():
        sys.exit(f"{path} does not exist. Set ACCEL_TRAINER_DATA to the folder that holds {name}.")
    return path.resolve()


def high_water(pid: int) -> float | None:
    """A live process's peak MiB. getrusage would start from its parent's size."""
    try:
        found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    except OSError:
        return None
    return int(found[1]) / 1024 if found else None


def measured(*arguments: object) -> tuple[str, float, float]:
    """Run Python in a new process. Returns what it printed, its seconds from start to exit, and its peak MiB."""
    began, peak = time.perf_counter(), 0.0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=output, stderr=errors)
        while process.poll() is None:
            peak = high_water(process.pid) or peak
            time.sleep(0.05)
        output.seek(0), errors.seek(0)
        if process.returncode:
            sys.exit(output.read() + errors.read())
        return output.read(), time.perf_counter() - began, peak


def timed(*arguments: object) -> tuple[str, float]:
    return measured(*arguments)[:2]


def run_recipe(recipe: str, out: Path, *flags: object, launcher: Sequence[object] = ()) -> dict[str, Any]:
    """The run's summary, with `wall_seconds` for the whole command."""
    script = ROOT / "recipes" / f"{recipe}.py"
    _, seconds = timed(*launcher, script, "--out", out, "--wandb.mode", "offline", *flags)
    return json.loads((out / "summary.json").read_text()) | {"wall_seconds": seconds}


def check_out(commit: str, folder: str | Path) -> None:
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def spread(values: list[float], digits: int = 2) -> str:
    """The median, and the range."""
    if len(values) == 1:
        return f"{values[0]:.{digits}f}"
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
