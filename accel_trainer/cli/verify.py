"""`accel-trainer verify RUN`."""

from pathlib import Path

from accel_trainer.checkpoint.storage.folder import current, damage_in
from accel_trainer.checkpoint.storage.run_folder import RunFolder
from accel_trainer.checkpoint.storage.shards import stored_as
from accel_trainer.errors import RunError, UsageError


def verify_run(run: Path) -> None:
    """Check every checkpoint, best/ and last/ against their checksums, changing nothing."""
    folders = _stored_folders(run)
    damaged = 0
    for folder in folders:
        damage = damage_in(folder)
        if damage is None:
            print(f"ok       {folder}")
        elif folder.exists():  # A live run may have just removed it.
            damaged += 1
            print(f"DAMAGED  {folder}: {damage}")
    missing = RunFolder(run).missing_result()
    if missing is not None:
        print(f"MISSING  {missing}: the run's result")
    if damaged:
        raise RunError(f"{damaged} of {len(folders)} folders are damaged.")
    if missing is not None:
        raise RunError(f"{missing} is missing.")


def _stored_folders(path: Path) -> list[Path]:
    """The folders of weights of a run, or `path` itself if it is one of them."""
    run = RunFolder(path)
    checkpoints = [run.checkpoint(step) for step in run.steps()]
    weights = [current(folder) for folder in (run.best, run.best_test, run.last)]
    folders = checkpoints + [folder for folder in weights if folder.exists()]
    if folders:
        return folders
    if stored_as(path / "model.safetensors"):
        return [path]
    raise UsageError(f"{path} holds no checkpoints or weights. Give a run folder.")
