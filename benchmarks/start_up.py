"""What a run costs besides its training and the launcher, now and at an earlier commit."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import ACCELERATE_LAUNCH, ROOT, check_out, real_data, spread, timed


def added_seconds(checkout: Path, scratch: Path) -> float:
    """The life of the process that the launcher would start, less its training."""
    os.environ["PYTHONPATH"] = str(checkout)
    out = Path(tempfile.mkdtemp(dir=scratch))
    flags = "--config", "lm_shakespeare_fast", "--data.path", real_data("text/tinyshakespeare.txt"), "--out", out
    _, seconds = timed(checkout / "recipes/lm.py", *flags, "--wandb.mode", "offline")
    training = json.loads((out / "summary.json").read_text())["train_seconds"]
    return seconds - training


def refusal_seconds(*flags: str) -> float:
    os.environ["PYTHONPATH"] = str(ROOT)
    began = time.perf_counter()
    refused = subprocess.run([sys.executable, ROOT / "recipes/lm.py", *flags], capture_output=True, check=False)
    if refused.returncode != 2:
        sys.exit(refused.stderr.decode())
    return time.perf_counter() - began


def one_round(earlier: Path, scratch: Path) -> dict[str, float]:
    _, launcher = timed(*ACCELERATE_LAUNCH, scratch / "empty.py")
    before = added_seconds(earlier, scratch)
    now = added_seconds(ROOT, scratch)
    return {
        "the launcher alone, s": launcher,
        "added before, s": before,
        "added now, s": now,
        "now, as a share of before": now / before,
        "a mistyped flag, s": refusal_seconds("--optim.rl", "1"),
        "a mistyped path, s": refusal_seconds("--data.path", "no/such/file.txt"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as earlier, tempfile.TemporaryDirectory() as scratch:
        check_out(options.commit, earlier)
        Path(scratch, "empty.py").touch()
        one_round(Path(earlier), Path(scratch))  # It fills the caches.
        rounds = [one_round(Path(earlier), Path(scratch)) for _ in range(options.rounds)]
    for name in rounds[0]:
        print(f"{name}: {spread([each[name] for each in rounds])}")


if __name__ == "__main__":
    main()
