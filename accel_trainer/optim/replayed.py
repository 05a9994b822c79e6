"""A torch scheduler as a function of the update, so that it has no state to save."""

import copy
import warnings

from torch.optim.lr_scheduler import LRScheduler


class ReplayedScheduler:
    """The scheduler is stepped up to each update, from its start if need be."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self._scheduler = scheduler
        self._groups = scheduler.optimizer.param_groups
        self._initial_state = copy.deepcopy(scheduler.state_dict())
        self._initial_rates = [group["lr"] for group in self._groups]
        self._step = 0
        self._rates = self._initial_rates

    def __call__(self, step: int) -> float:
        """Each group may follow its own curve, so this sets their peaks, and the share of the peak is always 1."""
        if step < self._step:
            self._scheduler.load_state_dict(copy.deepcopy(self._initial_state))
            self._step = 0
            self._rates = self._initial_rates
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
