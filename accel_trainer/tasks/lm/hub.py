"""Which commit of a hub model is meant, and reading its weights later."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from accel_trainer import deferred_file, from_transformers


def resolve_commit(flag: str, name: str, revision: str | None) -> str | None:
    """The commit that a hub model's `revision` stands for now. None for a folder, or if no hub or cache can tell."""
    if Path(name).exists():
        return None
    with from_transformers(flag, name) as transformers:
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
