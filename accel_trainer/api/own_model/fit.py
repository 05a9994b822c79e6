"""Training a model that you already have, in one call."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader, default_collate

from accel_trainer.api.own_model.data import GivenSplit, Iterated
from accel_trainer.api.own_model.metrics import check_metrics
from accel_trainer.api.own_model.model_call import ModelCall
from accel_trainer.api.own_model.model_task import ModelTask, OwnOptimizer, OwnSchedule, Parts, rough_digest
from accel_trainer.api.own_model.repeated_calls import (
    AsGiven,
    Call,
    Left,
    Rates,
    earlier_runs,
    new_folder,
    remove_if_unused,
)
from accel_trainer.checkpoint.train_state import copy_weights, sharded_rows
from accel_trainer.checkpoint.weights import StoredWeights
from accel_trainer.config.naming import default_folder, run_path
from accel_trainer.config.other_names import refuse_other_keywords
from accel_trainer.config.schema import Config
from accel_trainer.config.validation import updated
from accel_trainer.errors import UsageError
from accel_trainer.io.splits import Split
from accel_trainer.io.statuses import CONCLUDED
from accel_trainer.loop.trainer import train, train_if_it_is_the_same_run
from accel_trainer.optim.optimizer import hand_back
from accel_trainer.reporting.console import start_logging
from accel_trainer.runtime.launch import launcher
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.task import Batch, Dataset, Loss

log = logging.getLogger(__name__)

_LEFT: WeakKeyDictionary[nn.Module, Left] = WeakKeyDictionary()


def fit(
    model: nn.Module,
    train_data: Dataset,
    val_data: Dataset | None = None,
    test_data: Dataset | None = None,
    *,
    loss: Callable[[Any, Any], Tensor | Loss] | None = None,
    optimizer: OwnOptimizer | None = None,
    schedule: OwnSchedule | Mapping[str, Any] | None = None,
    schedule_by: Literal["update", "epoch"] | None = None,
    collate: Callable[[list[Any]], Batch] | None = None,
    count: Callable[[Batch], Tensor | float] | None = None,
    config: Config | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train `model`, leave it with its best weights, and return the content of summary.json with its `folder`.

    `settings` are the flags, such as duration="3ep" or optim={"lr": 0.01}, and two functions:
    `metrics(predictions, targets)` gives further scores, and `on_evaluation(step, metrics)` may stop the run.
    docs/own-task.md describes the rest.
    """
    start_logging(is_main=launcher.rank() == 0)
    if config is None or type(config) is Config:  # A config of the user's may have settings of those names.
        refuse_other_keywords(settings)
    metrics = settings.pop("metrics") if callable(settings.get("metrics")) else None
    if metrics is not None:
        check_metrics(metrics, settings.get("eval"))
    on_evaluation = settings.pop("on_evaluation", None)
    if isinstance(schedule, Mapping):
        settings["schedule"] = schedule
        schedule = None
    if isinstance(schedule, ReduceLROnPlateau) and config is None:  # As a script steps it.
        settings["eval"] = {"every": settings.pop("eval.every", "1ep"), **settings.get("eval", {})}
    config = _settings(config, settings, train_data)

    given: dict[Split, Any] = {"train": train_data, "val": val_data, "test": test_data}
    usual_collate = collate or (train_data.collate_fn if isinstance(train_data, DataLoader) else default_collate)
    data = {
        split: GivenSplit.of(split, each, collate, usual_collate).for_model(split, model)
        for split, each in given.items()
        if each is not None
    }
    parts = Parts(model, ModelCall(model, loss, count), data, optimizer, schedule, metrics, on_evaluation, schedule_by)
    _check_schedule(parts, config)
    task = ModelTask(config, parts)
    _refuse_data_that_is_split_already(task)
    if config.out or config.debug:
        folder = run_path(task.name, config) if config.out else default_folder(task.name, config)
        return _train_in(folder, task, train)
    return _train_in_its_own_folder(task)


def _settings(config: Config | None, settings: dict[str, Any], train_data: Any) -> Config:
    of_the_loader = {}
    if config is None and isinstance(train_data, DataLoader) and train_data.batch_size:
        of_the_loader = {"batch_size": train_data.batch_size, "workers": train_data.num_workers}
    config = updated(config or Config(), of_the_loader | settings, "fit")
    if isinstance(train_data, DataLoader) and train_data.batch_size not in (None, config.batch_size):
        log.warning("The batch size is %d, and not the loader's %d.", config.batch_size, train_data.batch_size)
    return config


def _check_schedule(parts: Parts, config: Config) -> None:
    schedule = parts.schedule
    if parts.schedule_by not in (None, "update", "epoch"):
        raise UsageError(f'schedule_by is {parts.schedule_by!r}. Give "update" or "epoch".')
    if schedule is None:
        if parts.schedule_by is not None:
            raise UsageError("schedule_by is for a `schedule` of your own: a torch scheduler or a function.")
        return
    if config.schedule != type(config)().schedule:
        raise UsageError(
            "The schedule's settings would have no effect beside a `schedule` of your own. Give one of them."
        )
    if isinstance(schedule, LRScheduler) and parts.optimizer not in (None, schedule.optimizer):
        raise UsageError("`schedule` belongs to another optimizer than `optimizer`.")
    if isinstance(schedule, ReduceLROnPlateau) and ("val" not in parts.data or parts.schedule_by == "update"):
        raise UsageError("A ReduceLROnPlateau is stepped after each validation. Give `val_data`, and no schedule_by.")


def _refuse_data_that_is_split_already(task: ModelTask) -> None:
    """Each process takes its own share of an IterableDataset, and so would pass over most of one that was split."""
    iterated = [dataset for dataset in task.datasets.values() if isinstance(dataset, Iterated)]
    if not iterated or launcher.world_size() == 1:
        return
    runtime = Runtime(task.config)
    for dataset in iterated:
        first, *others = runtime.gather(dataset.first_examples())
        if not all(map(first.matches, others)):
            raise UsageError(
                f"The processes have different {dataset.split} data. Give each the whole IterableDataset, without "
                "splitting it by rank: `fit` does that."
            )


def _train_in_its_own_folder(task: ModelTask) -> dict[str, Any]:
    def on_main(function: Callable[[], Any]) -> Any:
        return function() if launcher.world_size() == 1 else Runtime(task.config).on_main(function)

    call = Call.of(task)
    model = task.parts.model
    if task.config.checkpoint.mirror and launcher.world_size() == 1:
        task.first_weights = rough_digest(weight for weight in model.parameters() if not nn.parameter.is_lazy(weight))
    left_in = _LEFT[model].folder if model in _LEFT else None
    for run in on_main(lambda: earlier_runs(task, call, left_in)):
        if result := _train_in(run, task, train_if_it_is_the_same_run):
            return result
        log.info("%s holds the run of a call that differs from this one.", run)
    folder = on_main(lambda: new_folder(task, call))
    try:
        return _train_in(folder, task, train)
    finally:
        if launcher.rank() == 0:
            remove_if_unused(folder)


def _train_in(folder: Path, unused: ModelTask, trainer: Callable[[ModelTask], dict[str, Any] | None]) -> dict[str, Any]:
    """The run's result, which is empty if `trainer` finds another run there."""
    task = copy.copy(unused)
    task.config = replace(task.config, out=str(folder))
    parts = task.parts
    may_load = any(folder.glob("checkpoints/step-*")) or bool(task.config.checkpoint.mirror)
    left = _LEFT.get(parts.model)
    if left is not None and left.folder == folder:
        task.first_weights = left.first_weights
        if left.rates_after.still_hold(parts):  # The run itself has moved them, and goes by those that it began with.
            left.rates_before.restore()
    with _restoring_forward(parts.model), task.changes_to_the_model:
        as_given = AsGiven(parts, with_weights=may_load)
        is_refused = False
        try:
            summary = trainer(task)
            if summary is None:
                is_refused = True
                return {}
            if task.replayed is not None:
                task.replayed(summary["step"])  # A later call goes on from here, as a script would.
        except UsageError:
            is_refused = True
            raise
        finally:
            if isinstance(parts.own_optimizer, torch.optim.Optimizer):
                hand_back(parts.own_optimizer)
            if is_refused:
                as_given.restore()
            else:
                _LEFT[parts.model] = Left(folder, task.first_weights, as_given.rates, Rates(parts))
        if summary["status"] in CONCLUDED and not task.config.debug:  # It may have finished in an earlier call.
            copy_weights(parts.model, StoredWeights.open(folder).in_pieces(sharded_rows(parts.model)))
    return summary | {"folder": str(folder)}


@contextmanager
def _restoring_forward(model: nn.Module) -> Iterator[None]:
    """For autocast, compiling and activation checkpointing, modules are given a `forward` of their own."""
    before = [(vars(module), vars(module).get("forward")) for module in model.modules()]
    try:
        yield
    finally:
        for attributes, own in before:
            attributes.pop("forward", None)
            if own is not None:
                attributes["forward"] = own
