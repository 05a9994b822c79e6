"""The part of a task that the commands other than training call."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from accel_trainer.errors import UsageError
from accel_trainer.io.display import Piece, text_table
from accel_trainer.io.splits import SPLITS
from accel_trainer.task.data import Stream
from accel_trainer.task.training import ConfigT, Training


@dataclass(frozen=True)
class Inspection:
    """What `accel-trainer inspect` shows."""

    sections: Mapping[str, str | Sequence[Piece]]  # By title. Marked pieces are shown in colour.
    facts: Mapping[str, Any]  # JSON values, which --json prints in their place.
    pictures: Mapping[str, Callable[[], bytes]] = field(default_factory=dict)  # By file name, drawn only for --to.


class Generation(ABC):
    """A file of rows that `accel-trainer generate` answers. The core shares them out, and writes the result."""

    settings: dict[str, Any]  # All that the answers depend on besides the weights and the rows, by flag.
    rows_at_a_time: int  # For each process.

    @abstractmethod
    def rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each row from the first on, after where it stands."""

    @abstractmethod
    def as_written(self, where: str, row: dict[str, Any]) -> dict[str, Any]:
        """The row's own fields, as the output has them."""

    @abstractmethod
    def prepare(self, number: int, where: str, row: dict[str, Any]) -> Any:
        """What `generate` needs of a row. A bad one is refused here."""

    @abstractmethod
    def generate(self, model: nn.Module, prepared: list[Any]) -> list[list[Any]]:
        """A list of answers for each row."""


class Serving(Training[ConfigT]):
    """What `inspect`, `evaluate`, `predict`, `generate` and `export` call."""

    #: Whether `dataset` heeds `run_mode.other_data`.
    scores_other_data: ClassVar[bool] = False

    def inspect_data(self, examples: int) -> Inspection:
        """`accel-trainer inspect`: what was read, and the first `examples` as the model would get them."""
        datasets = {split: self.dataset(split) for split in SPLITS}
        sizes: dict[str, int | None] = {
            split: None if isinstance(dataset, Stream) else len(dataset)
            for split, dataset in datasets.items()
            if dataset is not None
        }
        rows = [(split, "a stream" if size is None else f"{size:,}") for split, size in sizes.items()]
        return Inspection({"Data": text_table(["split", "examples"], rows)}, {"sizes": sizes})

    def score_on(self, path: str) -> None:
        """Make all the data at `path` the only split to score, for `accel-trainer evaluate RUN --data.path`."""
        if not self.scores_other_data:
            raise UsageError(
                f"The {self.name} task cannot be scored on other data. For that, its class must set "
                "`scores_other_data = True`, and its `dataset` must read `self.run_mode.other_data`."
            )
        self.run_mode = replace(self.run_mode, other_data=path)

    def show_scores(self, model: nn.Module, metrics: dict[str, float]) -> None:
        """`accel-trainer evaluate` has found these: log any tables of the task's own. On process 0."""

    def infer(self, model: nn.Module, input: Any, **options: Any) -> Any:
        """`load(RUN).predict(input)`. This one calls the model, or gives words to the task's own `predict`."""
        words = [input] if isinstance(input, str) else input
        are_words = isinstance(words, list) and all(isinstance(word, str) for word in words)
        if are_words and type(self).predict is not Serving.predict:
            return self.predict(model, words)
        device = next(model.parameters()).device

        def placed(value: Any) -> Any:
            return value.to(device) if isinstance(value, Tensor) else value

        if isinstance(input, Mapping):
            return model(**{name: placed(value) for name, value in input.items()}, **options)
        return model(placed(input), **options)

    def predict(self, model: nn.Module, argv: list[str]) -> Any:
        """`accel-trainer predict RUN ...`: parse `argv`, and print or write predictions. A result is printed too."""
        raise UsageError(f"The {self.name} task has no predict command.")

    def generation(self, path: str, argv: list[str]) -> Generation:
        """`accel-trainer generate RUN --data.path PATH ...`, which only the language model has."""
        raise UsageError(f"`generate` is for language models. For the {self.name} task, use `predict`.")

    def export(self, model: nn.Module, folder: Path, argv: list[str]) -> None:
        """`accel-trainer export RUN --to DIR ...`: write the model in `folder` for use without this package."""
        raise UsageError(f"The {self.name} task has no export command. Its weights are in best/model.safetensors.")

    def export_help(self) -> str:
        """The text for `accel-trainer export RUN --help`."""
        return inspect.getdoc(self.export) or ""
