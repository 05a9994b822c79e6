"""The update alone, for people who keep their own loop."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import recursively_apply, send_to_device
from torch import Tensor, nn

from accel_trainer.api.fit import ModelTask, OwnOptimizer, Parts
from accel_trainer.api.model_call import Calling
from accel_trainer.checkpoint.storage.folder import MANIFEST, DamagedError, current, verify
from accel_trainer.checkpoint.storage.writer import BackgroundWriter
from accel_trainer.checkpoint.train_state import TrainState
from accel_trainer.config.schema import Config
from accel_trainer.config.tree import updated
from accel_trainer.data.order import example_seeds, own_randomness
from accel_trainer.errors import UsageError
from accel_trainer.loop import guard
from accel_trainer.loop.evaluation import inference
from accel_trainer.loop.step import Step
from accel_trainer.optim.optimizer import Optimizer
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.task import Batch, Draw, Loss, Progress


@dataclass
class StepResult:
    loss: float
    outputs: Any  # What the model returned, detached; a list of them for several micro-batches.
    loss_scale: float | None = None  # Under fp16.
    count: float = 0.0  # What the loss is the mean over.
    grad_norm: float | None = None
    skipped: str | None = None  # Why the update was not applied.


class _ValuesTask(ModelTask):
    values: dict[str, Any]

    def state_dict(self) -> dict[str, Any]:
        return self.values

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.values = state


class Stepper:
    """Device, autocast, loss scaling, DDP and skipping of non-finite updates. Models and batches are as for `fit`."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: OwnOptimizer | None = None,
        *,
        loss: Callable[[Any, Any], Tensor | Loss] | None = None,
        count: Callable[[Batch], Tensor | float] | None = None,
        clip: float = 0.0,
        precision: str = "auto",
        device: str = "auto",
        seed: int = 0,
    ) -> None:
        settings = {"precision": precision, "device": device, "seed": seed, "optim.clip": clip}
        self._task = _ValuesTask(
            updated(Config(), settings, "Stepper"), Parts(model, {}, optimizer), Calling(model, loss, count)
        )
        self._runtime = runtime = Runtime(self._task.config)
        if runtime.sharded:
            raise UsageError("Stepper does not shard. Launch it without FSDP, or use `fit`.")
        wrapped = runtime.prepare(model)
        updater = Optimizer.for_task(self._task, model, runtime.has_fast_bf16, runtime.world_size)
        self._step = Step(self._task, model, wrapped, updater, runtime)
        self._state = TrainState(self._task, model, updater, runtime.scaler, {})
        self.model, self.optimizer, self.device = model, updater.parts[0], runtime.device

    @property
    def step(self) -> int:
        """Calls of `train_step` so far."""
        return self._state.counters.step

    def train_step(self, batch: Batch, *more: Batch) -> StepResult:
        """One update, with the gradient of all these micro-batches, and of the other processes', taken as one batch."""
        batches, counters, runtime = [batch, *more], self._state.counters, self._runtime
        places = counters.position + runtime.rank * len(batches) + np.arange(len(batches))[:, None]
        seeds, progress = example_seeds(runtime.config.seed, "train", places), Progress(self.step, 0, 0)
        draws = (Draw(place, place * 0, seed, progress) for place, seed in zip(places, seeds, strict=True))
        outputs: list[Any] = []
        self._task.outputs = outputs
        if not self.model.training:
            self.model.train()
        with own_randomness(0, self.device):
            update = self._step.measure(zip(draws, send_to_device(batches, self.device), strict=True), len(batches))
        if (fault := guard.judge(update, runtime.config.guard, counters.health)) is None:
            self._step.apply(update, None)
        else:
            self._step.discard(update)
        counters.advance(len(batches) * runtime.world_size, update.sums, applied=False)
        detached = recursively_apply(Tensor.detach, outputs if more else outputs[0])
        return StepResult(update.loss, detached, update.loss_scale, update.sums.count, update.grad_norm, fault)

    def eval_step(self, batch: Batch) -> StepResult:
        """In evaluation mode, without gradients, and in this process alone."""
        with inference(self.model):
            loss, outputs = self._task.calling(self.model, send_to_device(batch, self.device))
        scaler, count = self._runtime.scaler, float(loss.count)
        return StepResult(
            float(loss.total) / (count or 1), outputs, scaler.get_scale() if scaler.is_enabled() else None, count
        )

    def save(self, folder: str | Path, /, **values: Any) -> None:
        """Write the weights, optimizer, loss scaler and `values`, all or nothing. Every process must call this."""
        folder, self._task.values = Path(folder).expanduser().absolute(), values
        if folder.exists() and not (folder / MANIFEST).exists() and (folder.is_file() or any(folder.iterdir())):
            raise UsageError(f"{folder} exists and is not a checkpoint, so it will not be replaced. Name a new folder.")
        if self._runtime.is_main:
            writer = BackgroundWriter()
            writer.write({folder: self._state.files(self.model.state_dict())})
            writer.wait()
            writer.close()
        self._runtime.wait_for_all()

    def load(self, folder: str | Path) -> dict[str, Any]:
        """Take back what `save` wrote, and return its values."""
        folder = current(Path(folder).expanduser().absolute())
        try:
            verify(folder)
        except DamagedError as problem:
            raise UsageError(f"{folder} is not a whole checkpoint: {problem}.") from None
        self._state.restore(folder)
        return self._task.values
