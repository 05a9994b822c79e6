"""What a task gives the loop. A task knows nothing of devices, processes or checkpoints."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import default_collate

from accel_trainer.config.schema import FROM_SCRATCH_LR, Config
from accel_trainer.counters import Sums
from accel_trainer.errors import UsageError
from accel_trainer.io.marked import Piece
from accel_trainer.io.splits import SPLITS, Split
from accel_trainer.io.tables import text_table
from accel_trainer.machine import Machine

Moment = Literal["start", "evaluation", "end"]
Batch = Any
#: Files for the run folder, by their path in it. A PNG also goes to W&B and the report; so does a str, which is logged.
#: data_report.txt goes to the report even as bytes, which keeps it off the screen.
Exhibits = Mapping[str, bytes | str]
ConfigT = TypeVar("ConfigT", bound=Config)

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_THINNEST_HIDDEN_MATRIX = 8


@dataclass
class Loss:
    """A sum, and what it is a sum over: tokens, readings, matched boxes. The count may be zero.

    `parts` are further sums over the same count, logged beside the loss. Every batch must give the same names.
    """

    total: Tensor
    count: Tensor | float
    parts: Mapping[str, Tensor] = field(default_factory=dict)
    flops: float = 0.0  # Of the forward and backward pass, if the share of the hardware's peak is to be logged.


@dataclass(frozen=True)
class Progress:
    """How far the run has come."""

    step: int  # Updates taken before this one.
    epoch: int  # Whole passes over the data before this update.
    total_steps: int


@dataclass(frozen=True)
class Draw:
    """The examples of one micro-batch. Random augmentation must depend on `seeds` alone, one for each example."""

    indices: NDArray[np.int64]
    epochs: NDArray[np.int64]
    seeds: NDArray[np.uint64]
    progress: Progress
    #: In training, each example's place in the run's endless order, for a data set that orders its examples itself.
    positions: NDArray[np.int64] | None = None


class Dataset(Protocol):
    """A BatchDataset, or anything with a length and `__getitem__(index)`, which may use the global generators."""

    def __len__(self) -> int: ...


class BatchDataset(ABC):
    """A data set that fetches a whole micro-batch at once, which is much faster for data held in arrays."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, draw: Draw) -> Batch:
        """The examples at `draw.indices`, as `Task.loss` takes them."""


class Stream(BatchDataset):
    """Examples without end, and so without epochs. A draw's indices are positions, which never go down.

    The stream orders its examples itself, and the task keeps its cursor in `state_dict`.
    """

    ENDLESS = 2**62
    #: Whether it may be asked for an earlier position after all. A resume can then check that it is the same data.
    can_rewind: ClassVar[bool] = False

    def __len__(self) -> int:
        return self.ENDLESS


@dataclass
class ParameterGroup:
    """Parameters that the optimizer treats alike."""

    parameters: list[nn.Parameter]
    decay: bool = True
    hidden: bool = False  # Matrices between hidden layers: those that Muon takes.
    lr_scale: float = 1.0


@dataclass(frozen=True)
class RunMode:
    """What a task is being used for. It is settled before any data set or model is asked for."""

    training: bool = True  # False under evaluate, predict and export.
    stored: Path | None = None  # The folder with the weights and assets that it starts from, if any.
    other_data: str | None = None  # All that is at this path is scored, in place of the run's own splits.
    resuming: bool = False  # Whether `stored` is a checkpoint of this very run, and not an earlier stage's weights.
    machine: Machine = field(default_factory=Machine)
    #: The `val/` metrics of the weights in use, once they are chosen: for the test split, and for a stored run.
    validation: Mapping[str, float] = field(default_factory=dict)

    @property
    def is_a_new_run(self) -> bool:
        """Whether training begins here, from scratch or as a new stage."""
        return self.training and not self.resuming


@dataclass(frozen=True)
class Highlights:
    """What the report shows of `conclude`'s result, and under which headings."""

    baselines: Mapping[Split, str] = field(default_factory=dict)  # Each split's key, to {baseline: {metric: value}}.
    texts: Mapping[str, str] = field(default_factory=dict)  # The title of the text under each key.
    breakdown: str = "part"  # What ends the names of metrics like `ap/cat`, for the heading "Results by class".


class Evaluator(ABC):
    """Scores one split. Every process updates its own on a part of the examples; process 0 merges them."""

    @abstractmethod
    def update(self, model: nn.Module, batch: Batch) -> None:
        """Add a batch to the sums. The model is in evaluation mode, and the batch on its device."""

    @abstractmethod
    def state(self) -> Any:
        """This process's sums, on the CPU. There may have been no update."""

    @abstractmethod
    def compute(self, states: Sequence[Any]) -> dict[str, float]:
        """The metrics, from the states of all processes. Names with a slash, like `mae/3`, stay off the screen."""


@dataclass(frozen=True)
class ExtraValidation:
    """Further examples that are scored at each validation, such as a benchmark's. Their metrics join `val/`."""

    dataset: Dataset
    evaluator: Callable[[], Evaluator]  # Makes a new one.
    #: Default: that of the validation split. With a fixed one, batches are the same on any number of processes.
    batch_size: int | None = None


class ExampleValues(NamedTuple):
    indices: Tensor  # (examples,): their places in the data set that `StartingPass.missing` gave.
    values: Tensor  # (examples, columns)


class StartingPass(ABC):
    """Values that the loss needs for each example, from the weights that the run began with: DPO's reference, say.

    The core computes them before the first checkpoint and validation, and keeps them in the data cache. The task
    stores them among its `assets`, because a resumed run no longer has those weights.
    """

    title: str  # What they are, for the log.
    columns: int  # How many each example has.

    @abstractmethod
    def missing(self) -> Mapping[Split, Dataset]:
        """The examples of each split whose values the task does not have."""

    @abstractmethod
    def cache_key(self, split: Split) -> object:
        """Its repr holds all that the values depend on, besides the weights and the precision."""

    @abstractmethod
    def compute(self, model: nn.Module, batch: Batch) -> ExampleValues:
        """Under --debug it is given the run's own training batches, and examples that go unused get NaN."""

    @abstractmethod
    def keep(self, split: Split, values: Tensor) -> None:
        """Take the split's values, (examples, columns), in fp32 on the CPU. Every process is given them all."""

    @abstractmethod
    def note_weights(self, digest: str) -> None:
        """Told before any `compute`. Under `evaluate`, refuse weights that are not the ones the run began with."""

    # For `evaluate` on data that the run has no values for

    @abstractmethod
    def earlier_stage(self) -> str | Path | None:
        """The stored run whose weights this one began with, if any."""

    @abstractmethod
    def restore_weights(self, model: nn.Module, of_earlier_stage: dict[str, Tensor] | None) -> None:
        """Make a newly built model the one that the run began as."""


@dataclass(frozen=True)
class Inspection:
    """What `accel-trainer inspect` shows."""

    sections: Mapping[str, str | Sequence[Piece]]  # By title. Marked pieces are shown in colour.
    facts: Mapping[str, Any]  # JSON values, which --json prints in their place.
    pictures: Mapping[str, Callable[[], bytes]] = field(default_factory=dict)  # By file name, drawn only for --to.


class Task(ABC, Generic[ConfigT]):
    """Subclasses write `build_model`, `dataset` and `loss`, and leave slow work out of the constructor.

    docs/architecture.md gives the order in which the methods are called.
    """

    name: ClassVar[str] = "task"
    #: What Loss.count counts, such as "tokens", if its total and rate are worth reporting.
    unit: str | None = None
    #: The same on the screen, where one word would mislead: "trained tokens".
    unit_label: str | None = None
    #: The default for optimizers that decouple it. As L2 the same number would be far too strong.
    weight_decay: ClassVar[float] = 0.01
    #: Whether `dataset` heeds `run_mode.other_data`.
    scores_other_data: ClassVar[bool] = False
    #: Whether `identity` has a digest of all the data. If not, a resume compares a sample of each split.
    digests_its_data: ClassVar[bool] = False
    highlights: ClassVar[Highlights | None] = None
    #: The files and folders that `conclude` writes. A new run refuses a folder in which they are someone else's.
    written_names: ClassVar[tuple[str, ...]] = ()
    #: Read in training and under `evaluate`, once `run_mode` is settled. It may be a cached property.
    starting_pass: StartingPass | None = None

    #: Set by `load_assets` and `score_on`, and before them by the core.
    run_mode: RunMode = RunMode()

    def __init__(self, config: ConfigT) -> None:
        self.config = config

    # What every task has

    @abstractmethod
    def build_model(self) -> nn.Module:
        """A new model. The loop has seeded the generators, and will move it to the device."""

    @abstractmethod
    def dataset(self, split: Split) -> Dataset | None:
        """The split's examples, or None if there is no such split."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch, progress: Progress) -> Loss:
        """Call `model` once, since it may be wrapped for DDP or compiled. The batch is on its device."""

    # Batches and metrics

    def collate(self, examples: list[Any]) -> Batch:
        """Make a batch of the examples of a plain data set."""
        return default_collate(examples)

    def training_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """What to log, given the mean loss and parts over some updates. The place to take a root or a ratio."""
        return means

    def evaluator(self, split: Split, progress: Progress) -> Evaluator:
        """A new one for each scoring of a split. This one gives the mean of the loss and of its parts."""
        return LossEvaluator(self, progress)

    def extra_validation(self) -> Sequence[ExtraValidation]:
        """What is scored beside the validation split, or in its place if there is none."""
        return ()

    def ends_run_early(self, progress: Progress, metrics: dict[str, float]) -> bool:
        """Whether the run should end here, as early stopped. On process 0."""
        return False

    def eval_batch_size(self, micro_batch_size: int) -> int:
        """The batch size for scoring, unless --eval.batch-size gives one."""
        return micro_batch_size

    # Speed and memory

    def compiles_by_block(self) -> bool:
        """Whether to compile each member of the model's outermost ModuleLists, and not the whole. FSDP always does."""
        return False

    def largest_batch(self, split: Split, size: int) -> Batch | None:
        """For `accel-trainer plan`: one of `size` examples that needs the most memory. None takes the first ones."""
        return None

    # Optimisation

    def default_lr(self) -> float:
        """The peak learning rate, unless --optim.lr gives one."""
        return FROM_SCRATCH_LR[self.config.optim.name]

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer | None:
        """Your own, in place of the one that the --optim flags describe. Clipping and the schedule still apply."""
        return None

    def build_schedule(self, total_steps: int) -> Callable[[int], float] | None:
        """Your own: the share of the peak learning rate, given how many updates have been taken."""
        return None

    def parameter_groups(self, model: nn.Module) -> list[ParameterGroup]:
        """Hidden matrices; other matrices (embeddings, the last layer, thin filters); and norms and biases."""
        modules = list(model.modules())
        layers = [module for module in modules if isinstance(module, (nn.Linear, *_CONVOLUTIONS))]
        embeddings = [module for module in modules if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
        norms = [module for module in modules if "Norm" in type(module).__name__]
        at_the_ends = {parameter for module in [*embeddings, *layers[-1:]] for parameter in module.parameters()}
        in_norms = {parameter for module in norms for parameter in module.parameters(recurse=False)}

        hidden = ParameterGroup([], hidden=True)
        other = ParameterGroup([])
        vectors = ParameterGroup([], decay=False)
        for name, parameter in model.named_parameters():
            if parameter.numel() == 1 or parameter.ndim < 2 or name.endswith("bias") or parameter in in_norms:
                vectors.parameters.append(parameter)
            elif parameter in at_the_ends or _is_thin(parameter):
                other.parameters.append(parameter)
            else:
                hidden.parameters.append(parameter)
        return [hidden, other, vectors]

    # Saving and resuming

    def identity(self) -> dict[str, Any]:
        """JSON values that must not change when a run resumes. Override it to put a digest of the data for its path."""
        settings = asdict(self.config)
        return {section: settings[section] for section in ("data", "model") if section in settings}

    def state_dict(self) -> dict[str, Any]:
        """Values to keep in checkpoints: tensors, arrays and plain data, nested at will. Process 0's are kept."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave, on a resume or a rollback."""

    def assets(self) -> dict[str, bytes]:
        """Files that prediction needs beside the weights, such as a tokenizer, by name."""
        return {}

    def load_assets(self, folder: Path, training: bool) -> None:
        """Read them back, before the model is built: to train on (a resume or a new stage), or to score and predict.

        This one notes both in `run_mode`, from which a task can read its files when it needs them. An override that
        wants `run_mode` calls it first.
        """
        change_mode(self, training=training, stored=folder)

    def load_weights(self, model: nn.Module, weights: dict[str, Tensor]) -> None:
        """Load the weights of another run. Override it to adapt them, say to a larger vocabulary."""
        own = {name: tuple(value.shape) for name, value in model.state_dict().items()}
        stored = {name: tuple(value.shape) for name, value in weights.items()}
        misfits = [
            f"  {name}: stored {stored.get(name, 'absent')}, model {own.get(name, 'absent')}"
            for name in own | stored
            if own.get(name) != stored.get(name)
        ]
        if misfits:
            listed = "\n".join(misfits[:8])
            raise UsageError(f"The stored weights do not fit this model; check the --model flags.\n{listed}")
        model.load_state_dict(weights)

    # Showing results

    def exhibits(self, model: nn.Module, moment: Moment) -> Exhibits:
        """Pictures and samples: before the first update, after each validation, and after `conclude`. On process 0."""
        return {}

    def conclude(self, model: nn.Module, metrics: dict[str, float], folder: Path | None) -> dict[str, Any]:
        """Called on process 0 with the best weights and their metrics. The result joins summary.json.

        `folder` is the run folder, or None if nothing may be written.
        """
        return {}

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

    # Commands on a stored run

    def score_on(self, path: str) -> None:
        """Make all the data at `path` the only split to score, for `accel-trainer evaluate RUN --data.path`."""
        if not self.scores_other_data:
            raise UsageError(
                f"The {self.name} task cannot be scored on other data. For that, its class must set "
                "`scores_other_data = True`, and its `dataset` must read `self.run_mode.other_data`."
            )
        self.run_mode = replace(self.run_mode, other_data=path)

    def infer(self, model: nn.Module, input: Any, **options: Any) -> Any:
        """`load(RUN).predict(input)`. This one calls the model, or gives words to the task's own `predict`."""
        words = [input] if isinstance(input, str) else input
        are_words = isinstance(words, list) and all(isinstance(word, str) for word in words)
        if are_words and type(self).predict is not Task.predict:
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

    def export(self, model: nn.Module, folder: Path, argv: list[str]) -> None:
        """`accel-trainer export RUN --to DIR ...`: write the model in `folder` for use without this package."""
        raise UsageError(f"The {self.name} task has no export command. Its weights are in best/model.safetensors.")

    def export_help(self) -> str:
        """For `accel-trainer export RUN --help`."""
        return inspect.getdoc(self.export) or ""


def change_mode(task: Task[Any], **changes: Any) -> None:
    task.run_mode = replace(task.run_mode, **changes)


def _is_thin(matrix: Tensor) -> bool:
    rows = len(matrix)
    return min(rows, matrix.numel() // max(1, rows)) < _THINNEST_HIDDEN_MATRIX


class LossEvaluator(Evaluator):
    """The mean of the task's loss, and of its parts, over the split."""

    def __init__(self, task: Task[Any], progress: Progress) -> None:
        self.task = task
        self.progress = progress
        self.sums: dict[str, Tensor] = {}
        self.count: Tensor | float = 0.0

    def update(self, model: nn.Module, batch: Batch) -> None:
        loss = self.task.loss(model, batch, self.progress)
        count = loss.count.double() if isinstance(loss.count, Tensor) else loss.count
        self.count = self.count + count
        for name, value in {"loss": loss.total, **loss.parts}.items():
            self.sums[name] = self.sums.get(name, 0.0) + torch.as_tensor(value).double()

    def state(self) -> Sums:
        sums = {name: value.item() for name, value in self.sums.items()}
        total = sums.pop("loss", 0.0)
        return Sums(total, float(self.count), parts=sums)

    def compute(self, states: Sequence[Sums]) -> dict[str, float]:
        merged = Sums()
        for state in states:
            merged.add(state)
        return merged.means()
