"""Writing a transformers model whose weights are deferred, a file at a time."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from accel_trainer import computed, is_deferred, size_in_bytes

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
