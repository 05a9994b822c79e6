"""`accel-trainer inspect RECIPE FLAGS`: what a run would read, without training or a run folder."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from accel_trainer.checkpoint.weights import StoredWeights
from accel_trainer.errors import UsageError
from accel_trainer.io.display import Piece, bracketed
from accel_trainer.io.files import finite, replace_file, user_path
from accel_trainer.io.ownership import refuse_overwriting
from accel_trainer.io.text import printable
from accel_trainer.reporting.console import start_logging
from accel_trainer.runtime.seeding import derive_seed, seed_globals
from accel_trainer.task import Inspection, Task, change_mode

MARKED_STYLE = "black on green"


def inspect_task(
    task: Task[Any], weights: StoredWeights | None, examples: int, as_json: bool, folder: Path | None
) -> None:
    """What the task logs while it reads comes first, as it would in a run. `weights` are of a run to read it as."""
    start_logging(is_main=True)
    if weights is not None:
        change_mode(task, resuming=True)
        task.load_assets(weights.folder, training=True)
    elif task.config.init_from:
        task.load_assets(StoredWeights.open(task.config.init_from).folder, training=True)
    seed_globals(derive_seed(task.config.seed, "data"))
    inspection = task.inspect_data(examples)
    if folder is not None:
        _write_pictures(inspection, user_path(folder))
    if as_json:
        print(json.dumps(finite(inspection.facts)))
        return
    for title, content in inspection.sections.items():
        print()
        _show([Piece(f"{title}:", marked=False)])
        _show([Piece(content, marked=False)] if isinstance(content, str) else content)
    if inspection.pictures and folder is None:
        print(f"\nWith --to DIR, this also writes {', '.join(inspection.pictures)}.")


def _write_pictures(inspection: Inspection, folder: Path) -> None:
    if not inspection.pictures:
        raise UsageError("--to is for pictures, and this task's inspection has none.")
    for name, draw in inspection.pictures.items():
        refuse_overwriting(folder / name, "--to", lambda start: False)
        replace_file(folder / name, draw())
        print(printable(f"Wrote {folder / name}."))


def _show(pieces: Sequence[Piece]) -> None:
    console = Console(highlight=False, soft_wrap=True)
    if console.is_terminal and console.color_system and not console.no_color:
        parts = [(printable(piece.text), MARKED_STYLE if piece.marked else "") for piece in pieces]
        console.print(Text.assemble(*parts))
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print(printable(bracketed(pieces)).encode(encoding, "backslashreplace").decode(encoding))
