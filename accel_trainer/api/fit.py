"""Training a model that you already have, in one call."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate

from accel_trainer.api.fingerprint import fingerprint
from accel_trainer.api.model_call import ModelCall
from accel_trainer.api.model_task import ModelTask, OwnOptimizer, OwnSchedule, Parts
from accel_trainer.checkpoint.weights import StoredWeights
from accel_trainer.config.naming import run_path
from accel_trainer.config.schema import Config
from accel_trainer.config.validation import updated
from accel_trainer.io.splits import Split
from accel_trainer.loop.trainer import train
from accel_trainer.runtime.dtensor import is_sharded
from accel_trainer.task import Batch, Dataset, Loss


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

    `settings` are the flags, such as duration="3ep" or optim={"lr": 0.01}. docs/own-task.md describes the rest.
    """
    if isinstance(schedule, Mapping):
        settings["schedule"] = schedule
        schedule = None
    if isinstance(train_data, DataLoader):
        collate = collate or train_data.collate_fn
        if config is None and train_data.batch_size:
            settings.setdefault("batch_size", train_data.batch_size)
    data: dict[Split, Any] = {"train": _dataset(train_data), "val": _dataset(val_data), "test": _dataset(test_data)}
    parts = Parts(model, ModelCall(model, loss, count), data, optimizer, schedule, collate or default_collate)

    config = updated(config or Config(), settings, "fit")
    folder = config.out or str(run_path(f"{ModelTask.name}-{fingerprint(ModelTask(config, parts))}", config))
    task = ModelTask(replace(config, out=folder), parts)
    with _restoring_forward(model):
        summary = train(task)

    # If the run had finished earlier, the trainer has left best/ alone, since its reader sets a damaged one aside.
    if not task.model_was_called and not any(is_sharded(parameter) for parameter in model.parameters()):
        model.load_state_dict(StoredWeights.open(folder).tensors())
    return summary | {"folder": folder}


def _dataset(data: Any) -> Any:
    return data.dataset if isinstance(data, DataLoader) else data


@contextmanager
def _restoring_forward(model: nn.Module) -> Iterator[None]:
    """Accelerate gives the instance a `forward` that autocasts."""
    own = vars(model).get("forward")
    try:
        yield
    finally:
        vars(model).pop("forward", None)
        if own is not None:
            vars(model)["forward"] = own
