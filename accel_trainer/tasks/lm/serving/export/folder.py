"""Putting an export into its folder: only when it is complete, and never over files that are not an export's."""

import contextlib
import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from accel_trainer import UsageError, read_json

CARD = "README.md"
LISTING = "export.json"
ASIDE_PREFIX = ".accel-trainer-partial-"
#: Beside any of these, transformers might load another model than the one that is written.
MODEL_FILES = ("config.json", "adapter_config.json", "*.safetensors", "pytorch_model*.bin", CARD)


class ExportFolder:
    """LISTING names the files of an export, so that a later one may take their place, and no others'."""

    def __init__(self, path: Path, form: str, base_name: str | None) -> None:
        """Refuses at once a folder that cannot be used. `base_name` is the run's pretrained model, if any."""
        self.path = path
        self._form = form
        if base_name is not None and path.resolve() == Path(base_name).resolve():
            raise UsageError(f"--to {path} is the folder of the run's base model. Name another folder.")
        self._earlier_files = self._earlier_export()
        self._refuse_others([file.name for pattern in MODEL_FILES for file in sorted(path.glob(pattern))])

    @contextlib.contextmanager
    def written_aside(self) -> Iterator[Path]:
        """Gives an empty folder. What it holds at the end is moved into place, unless there was an error."""
        self.path.mkdir(parents=True, exist_ok=True)
        for folder in self.path.glob(f"{ASIDE_PREFIX}*/"):  # What a killed export left.
            shutil.rmtree(folder, ignore_errors=True)
        # Within the folder, which may be a file system of its own.
        with tempfile.TemporaryDirectory(prefix=ASIDE_PREFIX, dir=self.path) as temporary:
            aside = Path(temporary, "export")
            aside.mkdir()
            yield aside
            self._move_in(aside)

    def _earlier_export(self) -> set[str]:
        if not (self.path / LISTING).is_file():
            return set()
        match read_json(self.path / LISTING):
            case {"form": str(form), "files": list(files), "card": str(card_digest)}:
                pass
            case _:
                return set()
        if form != self._form:
            raise UsageError(f"--to {self.path} already holds an export of another form ({form}). Name another folder.")
        card = self.path / CARD
        if card.is_file() and _digest(card) != card_digest:
            raise UsageError(f"{card} has been edited, and would be lost. Move it away, or name another folder.")
        present = {entry.name for entry in self.path.iterdir()}
        return present & {*map(str, files), LISTING}

    def _refuse_others(self, names: list[str]) -> None:
        for name in names:
            if name not in self._earlier_files and (self.path / name).exists():
                raise UsageError(
                    f"--to {self.path} already holds {name}, which is not known as an export's. "
                    "Name another folder, or remove this one."
                )

    def _move_in(self, aside: Path) -> None:
        names = sorted(entry.name for entry in aside.iterdir())
        self._refuse_others([*names, LISTING])
        listing = aside / LISTING
        listing.write_text(json.dumps({"form": self._form, "files": names, "card": _digest(aside / CARD)}, indent=2))
        for weights in aside.glob("*.safetensors"):  # safetensors ignores the umask, which the listing has followed.
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                shutil.copymode(listing, weights)

        # The earlier export's files go into the temporary folder, and are removed with it.
        replaced = aside.with_name("replaced")
        replaced.mkdir()
        for name in self._earlier_files:
            (self.path / name).rename(replaced / name)
        # Without its config a folder does not load, so an interrupted move never leaves a model that seems whole.
        for name in sorted([LISTING, *names], key=lambda name: name in ("config.json", "adapter_config.json")):
            (aside / name).rename(self.path / name)


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
