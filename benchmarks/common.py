"""What the benchmarks share."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent


def real_data(name: str) -> Path:
    path = Path(os.environ.get("ACCEL_TRAINER_DATA", "data")) / name
    if not path.exists():
        sys.exit(f"{path} does not exist. Set ACCEL_TRAINER_DATA to the folder that holds {name}.")
    return path.resolve()


def timed(*arguments: object) -> tuple[str, float]:
    """Run Python in a new process. Returns what it printed, and its seconds from start to exit."""
    began = time.perf_counter()
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    return result.stdout, time.perf_counter() - began


def run_recipe(recipe: str, out: Path, *flags: object) -> dict[str, Any]:
    """The run's summary, with `wall_seconds` for the whole command."""
    _, seconds = timed(ROOT / "recipes" / f"{recipe}.py", "--out", out, "--wandb.mode", "offline", *flags)
    return json.loads((out / "summary.json").read_text()) | {"wall_seconds": seconds}


def spread(values: list[float], digits: int = 2) -> str:
    """The median, and the range."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
