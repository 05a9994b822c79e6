"""The errors that are shown as a message, without a traceback."""

import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

INTERRUPTED_STATUS = 130  # As a shell reports Ctrl-C.


class RunError(Exception):
    """The run cannot go on, for a reason that the message explains in full."""

    exit_status = 1


class UsageError(RunError):
    """A mistake in a flag or an input file. The message names the place, the cause and the remedy."""

    exit_status = 2


class AnotherRunError(UsageError):
    """The run folder holds a run with other data, code or settings."""


class TransientError(RunError):
    """A fault of a network, a file system or a lock, after which the same command may well succeed."""


class DivergedError(RunError):
    """Training kept going wrong, and rolling back did not help."""

    exit_status = 3


def missing_extra(needed_for: str, extra: str) -> UsageError:
    """The error for an extra that is not installed."""
    # The project is not on PyPI, so its bare name would install nothing, or someone else's package.
    in_checkout = (Path(__file__).parent.parent / "pyproject.toml").exists()
    remedy = f"Install the same wheel or checkout again with it: pip install 'PATH_TO_IT[{extra}]'"
    if in_checkout:
        remedy = f"In the checkout, run: pip install '.[{extra}]'"
    return UsageError(f"{needed_for} needs the '{extra}' extra. {remedy}")


def require_extra(needed_for: str, extra: str, *modules: str) -> None:
    """Raise `missing_extra` unless the modules are installed. None is imported."""
    if not all(map(importlib.util.find_spec, modules)):
        raise missing_extra(needed_for, extra)


@contextmanager
def out_of_memory(doing: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not re.search("out of memory|can't allocate memory", str(error)):
            raise
        raise RunError(
            f"Out of memory while {doing}. {remedy}, and the run goes on from its last checkpoint."
        ) from error
