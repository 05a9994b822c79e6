"""The part of a task that shows how a run is going."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from torch import nn

from accel_trainer.io.splits import Split
from accel_trainer.task.data import Dataset, Progress
from accel_trainer.task.training import ConfigT, Evaluator, Training

Moment = Literal["start", "evaluation", "end"]
#: Files for the run folder, by their path in it. A PNG also goes to W&B and the report; so does a str, which is logged.
#: data_report.txt goes to the report even as bytes, which keeps it off the screen.
Exhibits = Mapping[str, bytes | str]


@dataclass(frozen=True)
class Highlights:
    """What the report shows of `conclude`'s result, and under which headings."""

    baselines: Mapping[Split, str] = field(default_factory=dict)  # Each split's key, to {baseline: {metric: value}}.
    texts: Mapping[str, str] = field(default_factory=dict)  # The title of the text under each key.
    breakdown: str = "part"  # What ends the names of metrics like `ap/cat`, for the heading "Results by class".


@dataclass(frozen=True)
class ExtraValidation:
    """Further examples that are scored at each validation, such as a benchmark's. Their metrics join `val/`."""

    dataset: Dataset
    evaluator: Callable[[], Evaluator]  # Makes a new one.
    #: Default: that of the validation split. With a fixed one, batches are the same on any number of processes.
    batch_size: int | None = None


class Reporting(Training[ConfigT]):
    """What is called to log, to validate further, and to describe the result."""

    #: What Loss.count counts, such as "tokens", if its total and rate are worth reporting.
    unit: str | None = None
    #: The same on the screen, where one word would mislead: "trained tokens".
    unit_label: str | None = None
    #: The training metrics on the progress line.
    progress_metrics: tuple[str, ...] = ("loss",)
    highlights: ClassVar[Highlights | None] = None
    #: The files and folders that `conclude` writes. A new run refuses a folder in which they are someone else's.
    written_names: ClassVar[tuple[str, ...]] = ()

    def training_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """What to log, given the mean loss and parts over some updates. The place to take a root or a ratio."""
        return means

    def extra_validation(self) -> Sequence[ExtraValidation]:
        """What is scored beside the validation split, or in its place if there is none."""
        return ()

    def ends_run_early(self, progress: Progress, metrics: dict[str, float]) -> bool:
        """Whether the run should end here, as early stopped. On process 0."""
        return False

    def exhibits(self, model: nn.Module, moment: Moment) -> Exhibits:
        """Pictures and samples: before the first update, after each validation, and after `conclude`. On process 0."""
        return {}

    def conclude(self, model: nn.Module, metrics: dict[str, float], folder: Path | None) -> dict[str, Any]:
        """Called on process 0 with the best weights and their metrics. The result joins summary.json.

        `folder` is the run folder, or None if nothing may be written. A sentence under "verdict" ends the log.
        """
        return {}
