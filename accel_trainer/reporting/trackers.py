"""W&B and TensorBoard. They get a copy of every row, and no fault of theirs ends a run."""

import contextlib
import html
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accel_trainer.config.schema import Config, WandbConfig
from accel_trainer.config.tree import without
from accel_trainer.errors import require_extra
from accel_trainer.io.jsonl import Row, rows_backwards
from accel_trainer.io.statuses import CONCLUDED
from accel_trainer.reporting.privacy import public_settings, public_values
from accel_trainer.reporting.wandb_settings import setting, wandb_mode

log = logging.getLogger(__name__)

WANDB_TIMEOUT_SECONDS = 30.0
# A killed job loses only the end of its W&B file, so resuming late need not cost more than resuming early.
MAX_RESENT_ROWS = 1000
#: By itself W&B sends the command line with its secrets, the script's path, git's remote, and the installed packages.
NO_TRACES: dict[str, Any] = {
    "x_disable_meta": True,
    "disable_git": True,
    "disable_code": True,
    "x_save_requirements": False,
}


def require_libraries(config: Config) -> None:
    if config.log.tensorboard:
        require_extra("--log.tensorboard", "tensorboard", "tensorboard")


class Trackers:
    def __init__(
        self, config: Config, folder: Path, run_id: str, record: dict[str, Any], summary: dict[str, Any]
    ) -> None:
        """`summary` is as this start begins."""
        step = summary["step"]
        self._sends_examples = config.wandb.examples
        self._highlights = summary["highlights"]
        if not self._sends_examples:
            record = public_settings(record, config)
        self._wandb: Any = None
        self._board: Any = None
        self._step = step
        # W&B buffers its offline file and loses the buffer to SIGKILL. This holds the last step known to be safe.
        self._flushed = folder / "wandb" / "flushed-step"
        mode = wandb_mode(config.wandb)
        if mode == "online":
            with self._surviving_wandb("W&B (online)"):
                self._wandb = _start_wandb(config.wandb, "online", folder, run_id, record)
                log.info("W&B: %s", self._wandb.url)
                self._resend(folder / "metrics.jsonl")
        if mode != "disabled" and self._wandb is None:
            with self._surviving_wandb("W&B (offline)"):
                if mode == "online":
                    sys.modules["wandb"].teardown()  # The failed attempt still holds the run's id.
                self._wandb = _start_wandb(config.wandb, "offline", folder, run_id, record)
                log.info("W&B: offline, in %s", folder / "wandb")
                self._resend(folder / "metrics.jsonl")
        if config.log.tensorboard:
            with self._surviving_tensorboard():
                from torch.utils.tensorboard import SummaryWriter

                self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1 if step else None)

    def _resend(self, metrics: Path) -> None:
        text = self._flushed.read_text() if self._flushed.exists() else ""
        flushed_step = int(text) if text.isdigit() else 0
        rows: list[Row] = []
        for row, _ in rows_backwards(metrics):
            if row["step"] <= flushed_step or len(rows) == MAX_RESENT_ROWS:
                break
            rows.append(row)
        for row in reversed(rows):
            self._wandb.log(self._for_wandb(row))

    def _for_wandb(self, values: dict[str, Any]) -> dict[str, Any]:
        return values if self._sends_examples else public_values(values, self._highlights)

    def write(self, row: Row) -> None:
        self._step = row["step"]
        if self._wandb is not None:
            with self._surviving_wandb():
                # With `step=`, W&B would drop the rows that follow a resume or a rollback.
                self._wandb.log(self._for_wandb(row))
        if self._board is not None:
            with self._surviving_tensorboard():
                for name, value in row.items():
                    if "/" in name and isinstance(value, int | float):
                        self._board.add_scalar(name, value, row["step"])

    def show(self, step: int, path: Path, text: str | None) -> None:
        """Send the picture at `path`, or the text that it holds."""
        if self._wandb is not None and self._sends_examples:
            with self._surviving_wandb():
                wandb = sys.modules["wandb"]
                media = wandb.Image(str(path)) if text is None else wandb.Html(f"<pre>{html.escape(text)}</pre>")
                self._wandb.log({"step": step, f"media/{path.stem}": media})

    def close(self, summary: dict[str, Any]) -> None:
        if self._board is not None:
            with self._surviving_tensorboard():
                self._board.close()
        if self._wandb is not None:
            with self._surviving_wandb():
                self._wandb.summary.update(self._for_wandb(without(summary, ["metrics"]) | summary["metrics"]))
                if summary["status"] == "preempted":  # A sweep starts it again only if it also ends with an error.
                    self._wandb.mark_preempting()
                self._wandb.finish(exit_code=0 if summary["status"] in CONCLUDED else 1)
                self._flushed.write_text(str(self._step))

    @contextlib.contextmanager
    def _surviving_wandb(self, name: str = "W&B") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _warn_of_failure(name, error)
            if self._wandb is not None and isinstance(error, ConnectionError):
                _forget_wandbs_process()
            self._wandb = None

    @contextlib.contextmanager
    def _surviving_tensorboard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _warn_of_failure("TensorBoard", error)
            self._board = None


def _warn_of_failure(tracker: str, error: Exception) -> None:
    first_line = str(error).partition("\n")[0]
    log.warning("%s failed, which does not harm the run, and gets no more rows: %s", tracker, first_line[:200])


def _forget_wandbs_process() -> None:
    """It has ended, as when a whole job is signalled. W&B would call it at exit, and print a traceback."""
    with contextlib.suppress(Exception):
        sys.modules["wandb"].teardown()


def _start_wandb(config: WandbConfig, mode: str, folder: Path, run_id: str, record: dict[str, Any]) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    timeout = float(os.environ.get("WANDB_INIT_TIMEOUT", WANDB_TIMEOUT_SECONDS))
    settings = wandb.Settings(silent=True, console="off", init_timeout=timeout, finish_timeout=2 * timeout, **NO_TRACES)
    init: Any = wandb.init
    run = init(
        mode=mode,
        dir=folder,
        id=os.environ.get("WANDB_RUN_ID", run_id),
        resume="allow",
        reinit="create_new",
        project=config.project or setting("project") or "accel-trainer",
        entity=config.entity,
        name=config.name or os.environ.get("WANDB_NAME", folder.resolve().name),
        tags=config.tags or None,
        config=record,
        allow_val_change=True,
        settings=settings,
    )
    run.define_metric("*", step_metric="step")
    return run
