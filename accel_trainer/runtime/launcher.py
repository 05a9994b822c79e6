"""What the launcher, if there is one, has told this process. Importing this does not import torch."""

import contextlib
import functools
import itertools
import os
from pathlib import Path

import psutil

# Read early, so that a launcher that dies while torch loads is still noticed.
_parent = os.getppid()


def _note_new_parent() -> None:
    global _parent
    _parent = os.getppid()


os.register_at_fork(after_in_child=_note_new_parent)  # notebook_launcher forks a process that has imported this.


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def launched() -> bool:
    """Whether torchrun or `accelerate launch` started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_MODE" in os.environ


def died() -> bool:
    return launched() and os.getppid() != _parent


def wants_cpu() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes")


@functools.cache
def wants_fsdp() -> bool:
    """The variable is taken away, or Accelerate and transformers would each set up their own idea of FSDP."""
    return os.environ.pop("ACCELERATE_USE_FSDP", "").lower() == "true"


def wants_deepspeed() -> bool:
    return os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"


def status_file() -> str | None:
    """Where launch/node.sh, if it started this process, looks for how the run ended. torchrun hides that."""
    return os.environ.get("ACCEL_TRAINER_STATUS_FILE") or None


def leave_status(status: int) -> None:
    if path := status_file():
        with contextlib.suppress(OSError):
            Path(path).write_text(str(status))


def accumulation() -> int:
    value = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS") or option("gradient_accumulation_steps") or ""
    return max(int(value), 1) if value.isdigit() else 1


def option(name: str) -> str | None:
    """A flag on the launcher's own command line. Its variables cannot tell `no` or `1` from a flag left out."""
    if not launched():
        return None
    try:
        command = psutil.Process(_parent).cmdline()
    except psutil.Error:
        return None
    words = [part for word in command for part in word.split("=", 1)]
    spellings = (f"--{name}", f"--{name.replace('_', '-')}")
    return next((value for word, value in itertools.pairwise(words) if word in spellings), None)


def precision() -> str | None:
    """The precision that the launcher was asked for, if any."""
    value = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if value != "no":
        return value
    return "fp32" if option("mixed_precision") == "no" else None


def threads() -> int:
    """OMP_NUM_THREADS, unless it is the 1 that launchers set unasked; then this process's share of the cores."""
    value = os.environ.get("OMP_NUM_THREADS", "")
    unasked = value == "1" and launched() and option("num_cpu_threads_per_process") is None
    if value.isdigit() and int(value) > 0 and not unasked:
        return int(value)
    return max(1, _cores() // local_world_size())


def _cores() -> int:
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(max(1, int(quota) // int(period)))
    except (OSError, ValueError):
        pass  # No container limit.
    return min(limits)
