"""Damage sound files at random and read them, under a cap on memory and time. Prints each distinct traceback once."""

import argparse
import contextlib
import itertools
import os
import resource
import sys
import tempfile
import time

import psutil
from common import ROOT

sys.path.insert(0, str(ROOT / "tests"))
import fuzzing

EXTRA_BYTES = 3 * 2**30  # Of address space, beyond what the libraries have taken.


def fuzz(name: str, seconds: float, first_seed: int) -> int:
    """Returns the number of distinct faults."""
    deadline = time.monotonic() + seconds
    by_place: dict[str, str] = {}
    trials = 0
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["ACCEL_TRAINER_CACHE"] = ".cache"
        for fault in fuzzing.faults(name, itertools.count(first_seed)):
            trials += 1
            if fault is not None:
                place = [line for line in fault.splitlines() if line.startswith("  File")][-1]
                by_place.setdefault(place, fault)
            if time.monotonic() > deadline:
                break
    print(
        *by_place.values(), f"{name}: {trials:,} damaged files, {len(by_place)} distinct faults", sep="\n", flush=True
    )
    return len(by_place)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--readers", nargs="+", choices=fuzzing.READERS, default=list(fuzzing.READERS))
    parser.add_argument("--seconds", type=float, default=180, help="for each reader")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["WANDB_MODE"] = "disabled"
    cap = psutil.Process().memory_info().vms + EXTRA_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    faults = sum(fuzz(name, options.seconds, options.seed) for name in options.readers)
    sys.exit(1 if faults else 0)


if __name__ == "__main__":
    main()
