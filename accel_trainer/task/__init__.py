"""What a task gives the loop. A task knows nothing of devices, processes or checkpoints. Begin with training.py."""

from accel_trainer.task.data import Batch, BatchDataset, Dataset, Draw, Progress, Stream
from accel_trainer.task.optimizing import Optimizing, ParameterGroup
from accel_trainer.task.reporting import Exhibits, ExtraValidation, Highlights, Moment, Reporting
from accel_trainer.task.serving import Inspection, Serving
from accel_trainer.task.starting_pass import ExampleValues, StartingPass
from accel_trainer.task.storing import Storing
from accel_trainer.task.training import ConfigT, Evaluator, Loss, LossEvaluator, RunMode, change_mode

__all__ = [
    "Batch",
    "BatchDataset",
    "ConfigT",
    "Dataset",
    "Draw",
    "Evaluator",
    "ExampleValues",
    "Exhibits",
    "ExtraValidation",
    "Highlights",
    "Inspection",
    "Loss",
    "LossEvaluator",
    "Moment",
    "ParameterGroup",
    "Progress",
    "RunMode",
    "StartingPass",
    "Stream",
    "Task",
    "change_mode",
]


class Task(Optimizing[ConfigT], Storing[ConfigT], Reporting[ConfigT], Serving[ConfigT]):
    """Subclasses write `build_model`, `dataset` and `loss`, and leave slow work out of the constructor.

    Every other method has a default. docs/architecture.md gives the order in which they are called.
    """
