"""Saving under FSDP: each process writes its own rows of a checkpoint, and process 0 also all the rest."""

import secrets
from pathlib import Path

from accel_trainer.checkpoint.storage.folder import Files, write_folder, write_part
from accel_trainer.checkpoint.storage.shards import Handover, Tensors, part_name
from accel_trainer.checkpoint.storage.writer import BackgroundWriter, Snapshot
from accel_trainer.runtime.dtensor import gathered, is_sharded, local
from accel_trainer.runtime.runtime import Runtime


def gather_on_main(weights: Tensors, runtime: Runtime) -> Snapshot:
    """best/ and last/ hold unsharded weights, so that they load anywhere. One tensor is on the device at a time."""
    snapshot = Snapshot()
    for name, shard in weights.items():
        tensor = gathered(shard)
        if runtime.is_main:
            snapshot[name] = tensor.to("cpu", copy=True).contiguous()
    return snapshot


def write_in_parts(folders: dict[Path, Files], checkpoint: Path, writer: BackgroundWriter, runtime: Runtime) -> None:
    """Begin writing this process's share of `folders`, among which `checkpoint` may be."""
    token = runtime.on_main(lambda: secrets.token_hex(4))
    meeting_place = checkpoint.with_name(f".{checkpoint.name}.parts-{token}")
    handover = Handover(meeting_place, runtime.world_size, abandoned=writer.closed)

    own_folders = dict(folders) if runtime.is_main else {}
    if checkpoint in folders:
        own_folders[checkpoint] = _own_files(folders[checkpoint], runtime)

    def write(folder: Path, files: Files) -> None:
        if not runtime.is_main:
            write_part(handover, runtime.rank, files)
        elif folder == checkpoint:
            write_folder(folder, files, handover)
        else:
            write_folder(folder, files)

    writer.write(own_folders, write)


def _own_files(files: Files, runtime: Runtime) -> Files:
    own: dict[str, Tensors | bytes] = {}
    for name, content in files.items():
        if isinstance(content, dict) and name != "extras.safetensors":
            rows = {key: local(tensor) for key, tensor in content.items() if is_sharded(tensor) or runtime.is_main}
            own[part_name(name, runtime.rank, runtime.world_size)] = rows
        elif runtime.is_main:
            own[name] = content
    return own
