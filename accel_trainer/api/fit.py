"""Training a model that you already have, in one call."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate

from accel_trainer.api.call_digest import call_digest
from accel_trainer.api.fingerprint import fingerprint
from accel_trainer.api.given_data import GivenSplit
from accel_trainer.api.keywords import refuse_foreign_keywords
from accel_trainer.api.model_call import ModelCall
from accel_trainer.api.model_task import ModelTask, OwnOptimizer, OwnSchedule, Parts
from accel_trainer.api.user_metrics import check_metrics
from accel_trainer.checkpoint.storage.run_folder import RunFolder
from accel_trainer.checkpoint.train_state import copy_weights, sharded_rows
from accel_trainer.checkpoint.weights import StoredWeights
from accel_trainer.config.naming import run_path
from accel_trainer.config.schema import Config
from accel_trainer.config.validation import updated
from accel_trainer.io.files import replace_file
from accel_trainer.io.splits import Split
from accel_trainer.io.statuses import CONCLUDED
from accel_trainer.loop.trainer import train
from accel_trainer.reporting.console import start_logging
from accel_trainer.runtime import launcher
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.task import Batch, Dataset, Loss

log = logging.getLogger(__name__)

CALL_FILE = ".call"  # In a folder that version 0.1 named: the digest of the call that has taken it over.


def fit(
    model: nn.Module,
    train_data: Dataset,
    val_data: Dataset | None = None,
    test_data: Dataset | None = None,
    *,
    loss: Callable[[Any, Any], Tensor | Loss] | None = None,
    optimizer: OwnOptimizer | None = None,
    schedule: OwnSchedule | Mapping[str, Any] | None = None,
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
        refuse_foreign_keywords(settings)
    metrics = settings.pop("metrics") if callable(settings.get("metrics")) else None
    if metrics is not None:
        check_metrics(metrics, settings.get("eval"))
    on_evaluation = settings.pop("on_evaluation", None)
    if isinstance(schedule, Mapping):
        settings["schedule"] = schedule
        schedule = None
    config = _settings(config, settings, train_data)

    given: dict[Split, Any] = {"train": train_data, "val": val_data, "test": test_data}
    usual_collate = collate or (train_data.collate_fn if isinstance(train_data, DataLoader) else default_collate)
    data = {
        split: GivenSplit.of(split, each, collate, usual_collate).for_model(split, model)
        for split, each in given.items()
        if each is not None
    }
    parts = Parts(model, ModelCall(model, loss, count), data, optimizer, schedule, metrics, on_evaluation)
    folder = str(
        run_path(ModelTask.name, config) if config.out else _default_folder(config, parts, given, usual_collate)
    )

    task = ModelTask(replace(config, out=folder), parts)
    with _restoring_forward(model), task.changes_to_the_model:
        summary = train(task)
        # If the run had finished earlier, the trainer has left best/ alone, since its reader sets a damaged one aside.
        if not task.model_was_called:
            copy_weights(model, StoredWeights.open(folder).in_pieces(sharded_rows(model)))
    return summary | {"folder": folder}


def _settings(config: Config | None, settings: dict[str, Any], train_data: Any) -> Config:
    of_the_loader = {}
    if config is None and isinstance(train_data, DataLoader) and train_data.batch_size:
        of_the_loader = {"batch_size": train_data.batch_size, "workers": train_data.num_workers}
    config = updated(config or Config(), of_the_loader | settings, "fit")
    if isinstance(train_data, DataLoader) and train_data.batch_size not in (None, config.batch_size):
        log.warning("The batch size is %d, and not the loader's %d.", config.batch_size, train_data.batch_size)
    return config


def _default_folder(config: Config, parts: Parts, given: Mapping[Split, Any], collate: object) -> Path:
    """Named after all that the call was given, so that no other call takes its result."""
    functions = [parts.call.loss, parts.call.count, parts.optimizer, parts.schedule, collate]
    datasets = {split: data.dataset if isinstance(data, DataLoader) else data for split, data in given.items()}
    sampled = fingerprint(parts.model, functions, datasets)  # It reads some examples, which may come from files.
    older_folder = run_path(f"{ModelTask.name}-{sampled}", config)
    # Several processes may each have drawn their own weights and data, and would draw others on a resume.
    is_alone = launcher.world_size() == 1

    def choose() -> Path:
        digest = call_digest([parts.model, given, functions, parts.metrics, parts.on_evaluation], is_alone)
        if _takes_over(older_folder, digest):
            return older_folder
        folder = older_folder.with_name(f"{older_folder.name}-{digest}")
        similar = sorted(older_folder.parent.glob(f"{older_folder.name}*"))
        if similar and not folder.exists():
            log.warning(
                "%s holds the run of a like call, but a value that this one refers to may differ, so a new run "
                "begins. To go on with that one, give it as `out`.",
                similar[0],
            )
        if not is_alone and folder.exists():
            log.warning("%s is taken for this call's run, without comparing tensors. Give `out` to be sure.", folder)
        return folder

    return choose() if is_alone else Runtime(config).on_main(choose)


def _takes_over(folder: Path, digest: str) -> bool:
    """Version 0.1 named a folder after less. A stopped run of its goes to the first call that matches that."""
    if (folder / CALL_FILE).exists():
        return (folder / CALL_FILE).read_text() == digest
    run = RunFolder(folder)
    if not run.steps() or run.summary().get("status") in CONCLUDED:
        return False
    replace_file(folder / CALL_FILE, digest.encode())
    return True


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
