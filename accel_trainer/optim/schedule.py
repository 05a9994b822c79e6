"""The learning rate as a function of the update. There is no state to save, or to step too often."""

import math

from accel_trainer.config.schema import ScheduleConfig
from accel_trainer.updates import Plan


class Schedule:
    def __init__(self, config: ScheduleConfig, plan: Plan) -> None:
        self.config = config
        self.total = plan.total_steps
        self.warmup = plan.updates(config.warmup)
        # hold-decay is WSD: warm-up, stable, decay.
        held = self.total - plan.updates(config.decay) if config.name == "hold-decay" else 0
        self.decay_from = max(self.warmup, held)
        self.milestones = [plan.updates(milestone) for milestone in config.milestones]

    def __call__(self, step: int) -> float:
        """The share of the peak learning rate for the update that follows `step` others. It is never zero."""
        name = self.config.name
        floor = self.config.floor
        if step < self.warmup:
            return (step + 1) / self.warmup
        if name == "multistep":
            passed = [milestone for milestone in self.milestones if milestone <= step]
            return max(floor, self.config.gamma ** len(passed))
        if name == "constant" or step < self.decay_from:
            return 1.0
        done = (step - self.decay_from) / max(1, self.total - self.decay_from)
        remaining = (1 + math.cos(math.pi * done)) / 2 if name == "cosine" else 1 - done
        return floor + (1 - floor) * remaining
