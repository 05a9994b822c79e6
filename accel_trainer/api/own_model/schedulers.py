"""torch's schedulers under `fit`: stepped by update, by epoch or by validation, and the same after a resume."""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from accel_trainer.config.schema import EvalConfig
from accel_trainer.errors import UsageError

LATEST_TRIED_UPDATE = 10_000
DEAD = 1e-4  # A rate below this share of the highest trains nothing.
SCHEDULED = ("lr", "momentum", "betas")  # What a scheduler may set in a group.
#: What a ReduceLROnPlateau has learnt. Its settings come from the call.
PLATEAU_STATE = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
PLATEAU_SETTINGS = ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "min_lrs")


class ReplayedScheduler:
    """A scheduler as a function of the update, so that it has no state to save: it is stepped from its start."""

    def __init__(self, scheduler: LRScheduler, steps_after: Callable[[int], int]) -> None:
        """`steps_after` gives how often it has been stepped after so many updates."""
        self._scheduler = scheduler
        self._steps_after = steps_after
        self._groups = scheduler.optimizer.param_groups
        self._initial_state = copy.deepcopy(scheduler.state_dict())
        self._initial_settings = [{key: group[key] for key in SCHEDULED if key in group} for group in self._groups]
        self._step = 0
        self._rates = [group["lr"] for group in self._groups]

    def __call__(self, update: int) -> float:
        """Each group may follow its own curve, so this sets their peaks, and the share of the peak is always 1."""
        step = self._steps_after(update)
        if step < self._step:
            self._scheduler.load_state_dict(copy.deepcopy(self._initial_state))
            self._step = 0
            for group, settings in zip(self._groups, self._initial_settings, strict=True):
                group.update(settings)
            self._rates = [group["lr"] for group in self._groups]
        for group, rate in zip(self._groups, self._rates, strict=True):
            group["lr"] = rate  # Many schedulers compute the next rate from this one.
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of steps without the optimizer's.
            for _ in range(step - self._step):
                self._scheduler.step()
        self._step = step
        self._rates = [group["lr"] for group in self._groups]
        for group in self._groups:
            group["peak_lr"] = group["lr"]
        return 1.0

    def refuse_if_meant_for_epochs(self, total_steps: int, epochs: int) -> None:
        """One that is stepped by update, and is dead by half time or has done all its falling in `epochs` steps."""
        remedy = 'If it counts epochs, add schedule_by="epoch". If you mean this, add schedule_by="update".'
        name = type(self._scheduler).__name__
        rates = []
        try:
            for update in range(min(total_steps, LATEST_TRIED_UPDATE)):
                self(update)
                rates.append(float(max(self._rates)))
        except ValueError:
            raise UsageError(
                f"The {name} ends after {len(rates)} steps, of the run's {total_steps}. {remedy}"
            ) from None
        finally:
            self(0)

        lowest_at = rates.index(min(rates))
        is_dead = max(rates[len(rates) // 2 :]) < DEAD * max(rates)
        fell_at_once = lowest_at <= epochs + 1 < len(rates) / 4 and rates[lowest_at] < max(rates[: lowest_at + 1]) / 2
        if is_dead or fell_at_once:
            raise UsageError(
                f"Stepped once an update, the {name} takes the learning rate from {max(rates):.3g} to "
                f"{rates[lowest_at]:.3g} by update {lowest_at} of {total_steps}. {remedy}"
            )


class Plateau:
    """A ReduceLROnPlateau, which is stepped after each validation. The optimizer keeps to the rates that it sets."""

    def __init__(self, scheduler: ReduceLROnPlateau, config: EvalConfig) -> None:
        if scheduler.mode == "max" and config.mode == "min":
            raise UsageError(
                'This ReduceLROnPlateau waits for a score to rise. Name it: eval={"metric": ..., "mode": "max"}.'
            )
        self._scheduler = scheduler
        self._metric = f"val/{config.metric.removeprefix('val/')}" if scheduler.mode == config.mode else "val/loss"

    def step(self, metrics: Mapping[str, float]) -> None:
        self._scheduler.step(metrics[self._metric])

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self._scheduler, name) for name in PLATEAU_SETTINGS}

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._scheduler, name) for name in PLATEAU_STATE}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self._scheduler).update(state)
