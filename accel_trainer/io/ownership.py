"""Telling our own files from other people's, which are never written over."""

from collections.abc import Callable, Collection
from pathlib import Path

from accel_trainer.errors import UsageError
from accel_trainer.io.files import OWN_NAMES_FILE, own_names, read_json, replace_file
from accel_trainer.io.text import reading

#: What every run may write or replace in its folder.
WRITTEN = (
    *("checkpoints", "best", "best_test", "last", "damaged"),
    *("config.json", "metrics.jsonl", "summary.json", "train.log", "report.html", "loss.png", "profile.json"),
)
#: It only adds to these folders, and takes a STOP file as meant for it.
SHARED = ("wandb", "tensorboard", "STOP")
SAMPLED_BYTES = 2**24


def refuse_overwriting(path: Path, flag: str, is_ours: Callable[[bytes], bool]) -> None:
    """Refuse, unless `path` is free or `is_ours` knows its start as an earlier result. `flag` chooses another place."""
    if not _has_content(path):
        return
    if path.is_file():
        with reading(path), path.open("rb") as file:
            if is_ours(file.read(SAMPLED_BYTES)):
                return
    raise UsageError(f"{path} exists, and is not an earlier result of this command. Remove it, or give another {flag}.")


def is_a_run(folder: Path) -> bool:
    """However damaged. Another program's config.json or checkpoints/ does not make it one."""
    if (folder / OWN_NAMES_FILE).exists() or _has_key(folder / "config.json", "resolved"):
        return True
    manifests = [*folder.glob("checkpoints/step-*/manifest.json"), *folder.glob("[bl]*st/manifest.json")]
    return any(_has_key(manifest, "format_version") for manifest in manifests)


def refuse_others_files(folder: Path, outputs: Collection[str]) -> None:
    """Refuse others' files before a run begins in `folder`. `outputs` are the names that its task writes there."""
    if is_a_run(folder):
        return
    if in_the_way := [name for name in (*WRITTEN, *outputs) if _has_content(folder / name)]:
        raise UsageError(
            f"{folder} is not a run's folder, and a run would write over its {', '.join(in_the_way)}. "
            "Choose another --out."
        )


def take_names(folder: Path, outputs: Collection[str]) -> None:
    """Take the run's names as a run begins. If the folder holds anything else, list what is the run's."""
    names = [*WRITTEN, *SHARED, *outputs]
    has_others = any(not entry.name.startswith(".") and entry.name not in names for entry in folder.iterdir())
    if has_others and not is_a_run(folder):
        _write_names(folder, names)


def claim(folder: Path, file: str) -> bool:
    """Whether the run may write `file`, a path within `folder`. If so, it is the run's from now on."""
    names = own_names(folder)
    name = Path(file).parts[0]
    if names is None or name in names:
        return True
    if _has_content(folder / name):
        return False
    _write_names(folder, [*names, name])
    return True


def _write_names(folder: Path, names: list[str]) -> None:
    replace_file(folder / OWN_NAMES_FILE, "".join(f"{name}\n" for name in names).encode())


def _has_key(path: Path, key: str) -> bool:
    try:
        return path.is_file() and key in read_json(path)
    except UsageError:
        return False


def _has_content(path: Path) -> bool:
    """Whether anything is there, not counting a checkpoint that a kill left half written."""
    if path.is_dir():
        return any(not entry.name.startswith(".step-") for entry in path.iterdir())
    return path.is_symlink() or (path.exists() and path.stat().st_size > 0)
