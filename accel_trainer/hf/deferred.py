"""Reading and writing a transformers model whose weights are deferred, and which commit of it is meant."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from safetensors.torch import save_file
from torch import Tensor

from accel_trainer.hf.loading import from_transformers
from accel_trainer.machine import size_in_bytes
from accel_trainer.runtime.sharding.deferred import computed, deferred_file, is_deferred

# Reading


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
    """As much of safetensors' `safe_open` as `from_pretrained` uses."""

    def __init__(self, path: str, *unused: object, **options: object) -> None:
        tensors = deferred_file(Path(path))
        self.keys = tensors.keys
        self.get_slice = tensors.__getitem__

    def __exit__(self, *error: object) -> None:
        pass


# Writing, a file at a time

FILE_BYTES = 2**31
ONLY_FILE = "model.safetensors"


def save_pretrained(model: Any, folder: Path) -> None:
    if not is_deferred(model):
        model.save_pretrained(folder)
        return
    from transformers.core_model_loading import revert_weight_conversion

    model.save_pretrained(folder, state_dict={})
    (folder / ONLY_FILE).unlink(missing_ok=True)
    files = _by_file(revert_weight_conversion(model, _without_ties(model)))  # In the names that its makers use.
    for name, tensors in files.items():
        values = {key: computed(tensor).contiguous() for key, tensor in tensors.items()}
        save_file(values, folder / name, metadata={"format": "pt"})
    if len(files) > 1:
        index = {
            "metadata": {"total_size": sum(size_in_bytes(tensors.values()) for tensors in files.values())},
            "weight_map": {key: name for name, tensors in files.items() for key in tensors},
        }
        (folder / f"{ONLY_FILE}.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _without_ties(model: Any) -> dict[str, Tensor]:
    """Each tensor under its first name."""
    first_names: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(tensor, name)
    return {name: tensor.detach() for tensor, name in first_names.items()}


def _by_file(tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    groups: list[dict[str, Tensor]] = [{}]
    for name, tensor in tensors.items():
        if groups[-1] and size_in_bytes([*groups[-1].values(), tensor]) > FILE_BYTES:
            groups.append({})
        groups[-1][name] = tensor
    if len(groups) == 1:
        return {ONLY_FILE: groups[0]}
    return {f"model-{number:05d}-of-{len(groups):05d}.safetensors": each for number, each in enumerate(groups, 1)}
