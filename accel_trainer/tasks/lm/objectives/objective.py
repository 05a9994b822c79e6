"""What the task needs of an objective."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Generic, TypeVar

from torch import nn

from accel_trainer import Evaluator, Exhibits, Inspection, Loss, Progress, Split, StartingPass
from accel_trainer.tasks.lm.data.packing import TextBatch
from accel_trainer.tasks.lm.models.adapter import ModelAdapter

BatchT = TypeVar("BatchT", bound=TextBatch)
OpenModel = Callable[[], AbstractContextManager[nn.Module]]

log = logging.getLogger(__name__)

#: How the names end under which transformers' modules keep a probability of dropping, or a noise level.
NOISE_ATTRIBUTES = ("dropout", "dropout_p", "dropout_prob", "dropout_rate", "pdrop", "layerdrop", "jitter_noise")


class Objective(ABC, Generic[BatchT]):
    """A loss with its metrics. It reads no data, and reaches the model through a ModelAdapter."""

    #: What the loss is a mean over, as in Task.
    unit: ClassVar[str] = "tokens"
    unit_label: ClassVar[str] = "trained tokens"
    #: Its default learning rate, as a share of the model's usual one.
    lr_scale: ClassVar[float] = 1.0
    #: These two are as in Task.
    harmless_loss: ClassVar[float] = -math.inf
    progress_metrics: ClassVar[tuple[str, ...]] = ("loss",)

    #: What it needs from the weights that the run begins with, if anything.
    starting_pass: StartingPass | None = None

    @abstractmethod
    def loss(self, model: nn.Module, batch: BatchT) -> Loss: ...

    @abstractmethod
    def evaluator(self, split: Split) -> Evaluator:
        """A new evaluator, for one split."""

    def training_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """What to log, given the means of the loss and its parts."""
        return means

    def prepare_to_train(self, model: nn.Module) -> None:
        """Change the newly built model, if the objective needs that."""

    def assets(self) -> dict[str, bytes]:
        """Files to store beside the weights, by name."""
        return {}

    def identity(self) -> dict[str, Any]:
        """JSON values that must not change when a run resumes."""
        return {}

    # For an objective with further models, or one that trains on the model's own replies

    def frozen_models(self) -> Sequence[nn.Module]:
        return ()

    def make_batches(self, model: nn.Module, drawn: list[Any], progress: Progress) -> list[BatchT]:
        """Called only if the data is prompts."""
        raise NotImplementedError

    def first_exhibits(self, model: nn.Module) -> Exhibits:
        """What is shown before training. On process 0."""
        return {}

    def inspection(self, of_the_data: Inspection, examples: int, open_model: OpenModel) -> Inspection:
        """What `inspect` shows."""
        return of_the_data

    def conclude(self, model: nn.Module) -> dict[str, Any]:
        """What joins the summary, given the best weights. On process 0."""
        return {}


def without_noise(model: nn.Module, adapter: ModelAdapter, objective: str) -> None:
    """For an `objective` that compares the model in training with one that had no dropout.

    It is turned off in the modules and not in the config, which an export keeps. What a flag asked for stays.
    """
    settings = adapter.config.model
    for name, module in model.named_modules() if settings.dropout is None else ():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        for attribute, value in list(vars(module).items()):
            if attribute.endswith(NOISE_ATTRIBUTES) and isinstance(value, float):
                setattr(module, attribute, 0.0)
    for flag, rate in (("--model.dropout", settings.dropout), ("--model.lora-dropout", settings.lora_dropout)):
        if rate:
            log.warning("%s %g adds noise to %s in training. Give %s 0 to have none.", flag, rate, objective, flag)
    if adapter.router_weight():
        log.warning("%s trains a mixture of experts without its router's balancing loss.", objective)
