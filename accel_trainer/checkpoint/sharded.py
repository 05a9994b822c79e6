"""Saving under FSDP: each process writes its own rows, and process 0 also all the rest."""

import secrets
from pathlib import Path
from typing import Any

from accel_trainer.checkpoint.storage.folder import Files, write_folder, write_part
from accel_trainer.checkpoint.storage.shards import Handover, Tensors, part_name
from accel_trainer.checkpoint.storage.writer import BackgroundWriter, Snapshot
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.runtime.sharding.dtensor import gathered, is_sharded, local


def gather_on_main(weights: Tensors, runtime: Runtime) -> Snapshot:
    """Gather the weights so that best/ and last/ hold one file, which any tool reads.

    One tensor is on the device at a time.
    """
    snapshot = Snapshot()
    for name, shard in weights.items():
        tensor = gathered(shard)
        if runtime.is_main:
            snapshot[name] = tensor.to("cpu", copy=True).contiguous()
    return snapshot


def write_in_parts(folders: dict[Path, Files], writer: BackgroundWriter, runtime: Runtime) -> None:
    """Begin writing this process's share of `folders`. Of several copies of the model, the first is written."""
    token = runtime.on_main(lambda: secrets.token_hex(4))
    if runtime.rank >= runtime.shards:
        return
    handovers = {
        folder: Handover(folder.with_name(f".{folder.name}.parts-{token}"), runtime.shards, abandoned=writer.closed)
        for folder, files in folders.items()
        if any(_is_in_parts(name, content) for name, content in files.items())
    }

    def write(folder: Path, files: Files) -> None:
        if runtime.is_main:
            write_folder(folder, files, handovers.get(folder))
        elif folder in handovers:
            write_part(handovers[folder], runtime.rank, files)

    writer.write({folder: _own_files(files, runtime) for folder, files in folders.items()}, write)


def _is_in_parts(name: str, content: object) -> bool:
    return isinstance(content, dict) and not isinstance(content, Snapshot) and name != "extras.safetensors"


def _own_files(files: Files, runtime: Runtime) -> Files:
    own: dict[str, Any] = {}
    for name, content in files.items():
        if isinstance(content, dict) and _is_in_parts(name, content):
            rows = {key: local(tensor) for key, tensor in content.items() if is_sharded(tensor) or runtime.is_main}
            own[part_name(name, runtime.rank, runtime.shards)] = rows
        elif runtime.is_main:
            own[name] = content
    return own
