"""Loading from transformers: quietly, with its errors as messages, and with remote code only on request."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from accel_trainer import RunError, UsageError, deferred_file, read_error, require_extra


def import_transformers(needed_for: str) -> Any:
    require_extra(needed_for, "lm", "transformers")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers


@contextmanager
def loading(flag: str, name: object) -> Iterator[Any]:
    """Gives the transformers module, and turns what goes wrong into a message about `flag` and its value."""
    transformers = import_transformers(f"{flag} {name}")
    try:
        yield transformers
    except RunError:
        raise
    except Exception as error:  # Each loader and the hub's client have errors of their own.
        if "trust_remote_code" in str(error):
            raise UsageError(f"{flag} {name} comes with code of its own. If you trust it, add --trust-code.") from None
        reason = " ".join(str(error).split())[:300]
        is_local = Path(str(name)).exists()
        problem = "cannot be loaded" if is_local else "does not exist here, and cannot be loaded from the hub"
        raise read_error(error, f"{flag} {name} {problem}: {reason}") from None


def resolve_commit(flag: str, name: str, revision: str | None) -> str | None:
    """The commit that a hub model's `revision` stands for now. None for a folder, or if no hub or cache can tell."""
    if Path(name).exists():
        return None
    with loading(flag, name) as transformers:
        # On failure this gives `revision` back, and loading the model then says what is wrong.
        resolved = transformers.utils.hub.resolve_revision(name, revision)
    return getattr(resolved, "resolved", None)


@contextmanager
def reading_later() -> Iterator[None]:
    """In here `from_pretrained` finds, renames, joins and ties weights as ever, but leaves them deferred.

    It can go when transformers takes a reader for its files.
    """
    with patch("transformers.modeling_utils.safe_open", _DeferredFile):
        yield


class _DeferredFile:
    """As much of `safe_open` as `from_pretrained` uses."""

    def __init__(self, path: str, *unused: object, **options: object) -> None:
        tensors = deferred_file(Path(path))
        self.keys = tensors.keys
        self.get_slice = tensors.__getitem__

    def __exit__(self, *error: object) -> None:
        pass
