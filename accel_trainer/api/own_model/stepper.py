"""The update alone, for people who keep their own loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import recursively_apply, send_to_device
from torch import Tensor, nn

from accel_trainer.api.own_model.model_call import ModelCall
from accel_trainer.api.own_model.model_task import ModelTask, OwnOptimizer, Parts
from accel_trainer.checkpoint.storage.folder import current, damage_in, holds_other_files
from accel_trainer.checkpoint.storage.writer import BackgroundWriter
from accel_trainer.checkpoint.train_state import TrainState
from accel_trainer.config.schema import Config
from accel_trainer.config.validation import updated
from accel_trainer.data.loader import MicroBatch
from accel_trainer.data.order import example_seeds
from accel_trainer.errors import UsageError
from accel_trainer.hf.loading import without_hub_layers
from accel_trainer.io.files import user_path
from accel_trainer.loop.guard import Guard
from accel_trainer.loop.step import Step
from accel_trainer.optim.optimizer import Optimizer
from accel_trainer.runtime.modes import modes_of, put_back, training_mode
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.runtime.seeding import own_randomness
from accel_trainer.runtime.sharding.fsdp import inference
from accel_trainer.task import Batch, Draw, Loss, Progress


@dataclass
class StepResult:
    loss: float
    outputs: Any  # What the model returned, detached; a list of them for several micro-batches.
    loss_scale: float | None = None  # Under fp16.
    count: float = 0.0  # What the loss is the mean over.
    grad_norm: float | None = None
    skipped: str | None = None  # Why the update was not applied.


class _SteppedTask(ModelTask):
    def __init__(self, config: Config, parts: Parts) -> None:
        super().__init__(config, parts)
        self.outputs: list[Any] = []  # What the model has returned in this update.
        self.values: dict[str, Any] = {}  # The user's, for `save` and `load`.

    def loss(self, model: nn.Module, batch: Batch, progress: Progress) -> Loss:
        called = self.parts.call(model, batch)
        self.outputs.append(called.output)
        return called.loss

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
        trust_code: bool = False,
    ) -> None:
        settings = {"precision": precision, "device": device, "seed": seed, "optim.clip": clip}
        config = updated(Config(), settings, "Stepper")
        runtime = Runtime(config)
        runtime.launcher.log_unused()
        if runtime.sharded:
            raise UsageError("Stepper does not shard. Launch it without FSDP, or use `fit`.")
        task = _SteppedTask(config, Parts(model, ModelCall(model, loss, count), {}, optimizer))
        runtime.choose_training_precision(model)
        wrapped = runtime.prepare(without_hub_layers(model, trust_code))
        updater = Optimizer.for_task(task, model, runtime.has_fast_bf16, runtime.world_size)

        self.model = model
        self.optimizer = updater.parts[0]
        self.device = runtime.device
        self._modes = modes_of(model) if model.training else []  # In which it was last seen training.
        self._runtime = runtime
        self._task = task
        self._step = Step(task, model, wrapped, updater, runtime)
        self._state = TrainState(task, model, updater, runtime.scaler, identity={})
        self._guard = Guard(config.guard, self._state)

    @property
    def step(self) -> int:
        """Calls of `train_step` so far."""
        return self._state.counters.step

    def train_step(self, batch: Batch, *more: Batch) -> StepResult:
        """One update, with the gradient of all these micro-batches, and of the other processes', taken as one batch."""
        batches = [batch, *more]
        self._task.outputs = []
        if self.model.training:
            self._modes = modes_of(self.model)
        else:  # After the user's own model.eval().
            training_mode(self.model)
            put_back(self._modes)
        self.model.zero_grad()  # Another model's loss may have reached these weights, as a GAN's generator's does.
        with own_randomness(0, self.device):
            measurement = self._step.forward_backward(self._micro_batches(batches), len(batches))
        fault = self._guard.judge(measurement)
        if fault is None:
            self._step.apply(measurement, lr_factor=None)
        else:
            self._step.discard(measurement)
        self._state.counters.advance(len(batches) * self._runtime.world_size, measurement.sums)

        outputs = recursively_apply(Tensor.detach, self._task.outputs)
        return StepResult(
            loss=measurement.loss,
            outputs=outputs if more else outputs[0],
            loss_scale=measurement.loss_scale,
            count=measurement.sums.count,
            grad_norm=measurement.grad_norm,
            skipped=None if fault is None else fault.value,
        )

    def _micro_batches(self, batches: list[Batch]) -> Iterator[MicroBatch]:
        """Each takes one position in the order of examples, which decides its dropout."""
        first = self._state.counters.position + self._runtime.rank * len(batches)
        for position, batch in enumerate(send_to_device(batches, self.device), first):
            positions = np.array([position])
            seeds = example_seeds(self._runtime.config.seed, "train", positions)
            yield MicroBatch(Draw(positions, np.zeros_like(positions), seeds, Progress(self.step, 0, 0)), batch)

    def eval_step(self, batch: Batch) -> StepResult:
        """Score a batch in evaluation mode, without gradients, and in this process alone."""
        with inference(self.model):
            loss, outputs = self._task.parts.call(self.model, send_to_device(batch, self.device))
        count = float(loss.count)
        scaler = self._runtime.scaler
        loss_scale = scaler.get_scale() if scaler.is_enabled() else None
        return StepResult(float(loss.total) / (count or 1), outputs, loss_scale, count)

    def save(self, folder: str | Path, /, **values: Any) -> None:
        """Write the weights, optimizer, loss scaler and `values`, all or nothing. Every process must call this."""
        folder = user_path(folder).absolute()
        if folder.is_file() or holds_other_files(folder):
            raise UsageError(f"{folder} exists and is not a checkpoint, so it will not be replaced. Name a new folder.")
        self._task.values = values
        if self._runtime.is_main:
            writer = BackgroundWriter()
            writer.write({folder: self._state.files(self.model.state_dict())})
            writer.wait()
            writer.close()
        self._runtime.wait_for_all()

    def load(self, folder: str | Path) -> dict[str, Any]:
        """Take back what `save` wrote, and return its values."""
        folder = current(user_path(folder).absolute())
        if damage := damage_in(folder):
            raise UsageError(f"{folder} is not a whole checkpoint: {damage}.")
        self._state.load(folder)
        return self._task.values
