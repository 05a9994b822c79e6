"""Before a run starts: bringing it back from its mirror, if that is further on than the run folder."""

import logging
import shutil
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import asdict, replace
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from accel_trainer.checkpoint.behaviour import Behaviour
from accel_trainer.checkpoint.mirror import MARKER, Mirror, describe, has_results
from accel_trainer.checkpoint.storage.folder import MANIFEST, damage_in, incoming, move_in
from accel_trainer.checkpoint.storage.run_folder import RunFolder
from accel_trainer.checkpoint.storage.store import Store, in_the_background, staged, steps_in
from accel_trainer.checkpoint.train_state import read_state
from accel_trainer.config.durations import parse_seconds
from accel_trainer.config.files import RECORDED
from accel_trainer.config.naming import agents_trial
from accel_trainer.config.schema import Config
from accel_trainer.config.tree import deciding_settings, differences, to_tree, without
from accel_trainer.errors import RunError, TransientError, UsageError
from accel_trainer.io import ownership
from accel_trainer.io.files import OWN_NAMES_FILE, finite, read_json
from accel_trainer.io.retry import retried

log = logging.getLogger(__name__)
T = TypeVar("T")

ANSWER_SECONDS = 30.0  # For a first listing of the store.
LEAST_PATIENCE_SECONDS = 5.0  # For any one call, however short --checkpoint.mirror-wait is.
WEIGHTS_FOLDERS = ("best", "best_test", "last")


def marker_of(config: Config, run_id: str, identity: dict[str, Any], behaviour: Behaviour) -> dict[str, Any]:
    """The content of mirror.json."""
    settings = deciding_settings(config)
    return {"run_id": run_id, "identity": identity, "settings": settings, "behaviour": finite(asdict(behaviour))}


class Restorer:
    def __init__(self, config: Config, run_folder: RunFolder) -> None:
        self.config = config
        self.run_folder = run_folder
        self.url = str(config.checkpoint.mirror)
        if trial := agents_trial():  # They all have the same command.
            self.url = f"{self.url.rstrip('/')}/{trial}"
        self.store = Store(self.url, max(parse_seconds(config.checkpoint.mirror_wait), LEAST_PATIENCE_SECONDS))
        self.mirror = Mirror(replace(config.checkpoint, mirror=self.url), run_folder, self.store)
        self._brought: list[Path] = []  # What was fetched into a folder that held no run.
        self._names: set[str] | None = None  # The store's files at the start, if it answered.
        there = self.store.local_path
        here = run_folder.path.resolve()
        if there is not None and (there.resolve().is_relative_to(here) or here.is_relative_to(there.resolve())):
            raise UsageError(f"--checkpoint.mirror {self.url} and --out must not lie within one another.")

    def restore(self) -> None:
        names = self._names = self._first_listing()
        if names is None:
            return
        run_folder = self.run_folder
        ownership.refuse_others_files(run_folder.path, run_folder.task_names)
        if any(run_folder.steps()):
            run_folder.lock()
        local = self._newest_local_step()
        if local is not None:
            checkpoint = run_folder.checkpoint(local)
            state = read_state(checkpoint)
            marker = marker_of(self.config, state["run_id"], state["identity"], Behaviour.read(checkpoint))
            retried(lambda: self._explaining(self.mirror.check, names, marker))
        elif MARKER not in names:
            self.mirror.check(names, {})
        later = [step for step in steps_in(names) if local is None or step > local]
        if not later or not has_results(names):
            return

        if local is None:
            self._require_same_settings(retried(lambda: self._explaining(self.mirror.stored_marker, names))["settings"])
        if not ownership.is_a_run(run_folder.path):
            brought = {name.partition("/")[0] for name in names} | {*WEIGHTS_FOLDERS, ".lock", OWN_NAMES_FILE}
            self._brought = [path for name in brought if not (path := run_folder.path / name).exists()]
        run_folder.lock()
        ownership.take_names(run_folder.path, run_folder.task_names)
        retried(lambda: self._explaining(self._fetch, names, later, local is not None))

    def claim(self, marker: dict[str, Any]) -> None:
        """Once the run is known to be this command's."""
        first = self.run_folder.checkpoint(0)
        earlier_id = read_state(first)["run_id"] if first.exists() and damage_in(first) is None else None
        self.mirror.claim(marker, self._names, earlier_id)

    def undo(self) -> bool:
        """What was brought into a folder without a run has proved to be of no use. Returns whether any was."""
        for entry in self._brought:
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink(missing_ok=True)
        return bool(self._brought)

    def _require_same_settings(self, mirrored: dict[str, Any]) -> None:
        """With no checkpoint here, only the settings can tell the same command from another run's."""
        run = self.run_folder
        # The data and the model may lie elsewhere on this machine. They are compared when the run resumes.
        may_differ = (*self.config.operational, *self.config.paths, "duration", "data", "model")
        changed = differences(mirrored, without(to_tree(self.config), may_differ))
        if not changed and (run.best.exists() or run.last.exists()):  # They would be replaced.
            changed = differences(mirrored, without(read_json(run.path / "config.json"), RECORDED))
        if changed:
            lines = "".join(f"\n  {key}: {change}" for key, change in changed.items())
            raise UsageError(
                f"{self.url} holds another run, with other settings:{lines}\nName another place or, to go on with that "
                "run, fetch it first by its own command with --time-limit 1s."
            )

    def _first_listing(self) -> set[str] | None:
        """The store's files, or None if the store does not answer. Training does not wait for it."""
        listing = in_the_background(self.store.names)
        has_answered = wait([listing], ANSWER_SECONDS).done
        found = listing.exception() if has_answered else TimeoutError(f"no answer in {ANSWER_SECONDS:g} s")
        if found is None:
            return listing.result()
        if isinstance(found, PermissionError) or "Credentials" in type(found).__name__:
            raise UsageError(f"--checkpoint.mirror {self.url} refuses this job: {describe(found)}.")
        start = "from its own folder" if any(self.run_folder.steps()) else "from the beginning"
        log.warning(
            f"The mirror {self.url} cannot be reached ({describe(found)}). The run goes on {start}, "
            "and writes over nothing there that is further on."
        )
        return None

    def _newest_local_step(self) -> int | None:
        """The latest update of an intact checkpoint that has some training in it."""
        steps = filter(None, reversed(self.run_folder.steps()))
        return next((step for step in steps if damage_in(self.run_folder.checkpoint(step)) is None), None)

    def _explaining(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return function(*arguments)
        except RunError:
            raise
        except Exception as error:
            raise TransientError(f"The run cannot be fetched from {self.url}: {describe(error)}.") from error

    def _fetch(self, names: set[str], later: list[int], has_local: bool) -> None:
        """The checkpoint is put in its place last. Until then, a start after a kill begins this again."""
        damaged: dict[str, str] = {}
        for step in reversed(later):
            checkpoint = self.run_folder.checkpoint(step)
            if self._download(checkpoint, damaged):
                break
        else:
            if not has_local:
                lines = "".join(f"\n  {name}: {damage}" for name, damage in damaged.items())
                raise UsageError(f"No checkpoint in {self.url} is usable:{lines}\nName another place to begin again.")
            self._pass_over(damaged)
            return

        log.info("Fetched update %d from the mirror %s.", step, self.url)
        good_step = read_state(incoming(checkpoint))["counters"]["health"]["good_step"]
        others = [self.run_folder.path / name for name in WEIGHTS_FOLDERS]
        if good_step != step and good_step not in self.run_folder.steps():
            others.append(self.run_folder.checkpoint(good_step))
        self._fetch_files(names)
        for folder in others:
            is_there = {f"{each}/{MANIFEST}" for each in (self._name(folder), staged(self._name(folder)))} & names
            if is_there and self._download(folder, damaged):
                move_in(folder)
        move_in(checkpoint)
        self._pass_over(damaged)

    def _download(self, folder: Path, damaged: dict[str, str]) -> bool:
        shutil.rmtree(incoming(folder), ignore_errors=True)
        damage = self.store.download(self._name(folder), incoming(folder))
        if damage is not None:
            damaged[self._name(folder)] = damage
        return damage is None

    def _pass_over(self, damaged: dict[str, str]) -> None:
        for name, damage in damaged.items():
            log.warning("%s/%s is damaged (%s), and is passed over.", self.url.rstrip("/"), name, damage)
            self.store.mark_incomplete(staged(name))
            self.store.mark_incomplete(name)

    def _fetch_files(self, names: set[str]) -> None:
        """The logs, pictures and predictions. config.json goes first, since it makes the folder a run's."""
        folders = {"checkpoints", *WEIGHTS_FOLDERS, *map(staged, WEIGHTS_FOLDERS)}
        for name in sorted(names - {MARKER}, key=lambda name: name != "config.json"):
            parts = PurePosixPath(name).parts
            is_plain = not name.startswith(".") and not name.endswith(".partial")
            if is_plain and parts[0] not in folders and ownership.claim(self.run_folder.path, name):
                self.store.fetch(name, self.run_folder.path / name)

    def _name(self, folder: Path) -> str:
        return folder.relative_to(self.run_folder.path).as_posix()
