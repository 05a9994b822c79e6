"""What the launcher, if there is one, has told this process. Importing this does not import torch."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import psutil

#: The programs and modules that are `accelerate launch`, without that last word and with it.
ACCELERATE = ("accelerate", "accelerate.commands.accelerate_cli", "accelerate_cli.py")
ACCELERATE_LAUNCH = ("accelerate-launch", "accelerate.commands.launch")
TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch")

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


def status_file() -> str | None:
    """Where launch/node.sh, if it started this process, looks for how the run ended. torchrun hides that."""
    return os.environ.get("ACCEL_TRAINER_STATUS_FILE") or None


def leave_status(status: int) -> None:
    if path := status_file():
        with contextlib.suppress(OSError):
            Path(path).write_text(str(status))


class Command(NamedTuple):
    arguments: list[str]
    folder: Path  # In which it was typed.


def accelerate_command() -> Command | None:
    """What follows `accelerate launch`, if that started this process."""
    if "ACCELERATE_DYNAMO_MODE" not in os.environ:
        return None
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process().parents():
            if (arguments := _launch_arguments(process.cmdline())) is not None:
                return Command(arguments, Path(process.cwd()))
    return None


def _launch_arguments(words: list[str]) -> list[str] | None:
    for place, word in enumerate(words):
        rest = words[place + 1 :]
        if Path(word).name in ACCELERATE_LAUNCH:
            return rest
        if Path(word).name in ACCELERATE and rest[:1] == ["launch"]:
            return rest[1:]
    return None


def threads() -> int:
    """The user's own OMP_NUM_THREADS, or else this process's share of the cores."""
    value = _users_own_variables().get("OMP_NUM_THREADS", "")
    if value.isdecimal() and int(value) > 0:
        return int(value)
    return max(1, _cores() // local_world_size())


def _users_own_variables() -> dict[str, str]:
    """The variables that the launcher was started with, since it sets some unasked."""
    if not launched():
        return dict(os.environ)
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process().parents():
            words = process.cmdline()
            if _launch_arguments(words) is not None or any(Path(word).name in TORCHRUN for word in words):
                return process.environ()
        return psutil.Process(_parent).environ()  # A program that calls the launcher itself, as a notebook does.
    return {}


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
