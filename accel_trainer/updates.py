"""A run's arithmetic: how many updates it has, how each is split, and when things fall due."""

import logging
import math
from dataclasses import dataclass
from fractions import Fraction

from accel_trainer.config.durations import Span, is_time, parse_span
from accel_trainer.config.schema import Config
from accel_trainer.errors import UsageError
from accel_trainer.task import Progress, Stream

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Every:
    """Due once per `period` updates. The period is a fraction, so that epochs do not drift; zero is never due."""

    period: Fraction

    def due(self, step: int) -> bool:
        if self.period == 0 or step <= 0:
            return False
        return self.passed(step) > self.passed(step - 1)

    def passed(self, step: int) -> int:
        """How many whole periods there are in `step` updates."""
        return step * self.period.denominator // self.period.numerator


class Plan:
    def __init__(self, config: Config, examples: int, world_size: int, accumulation: int = 1) -> None:
        """`accumulation` is the launcher's wish, which counts when no micro-batch size is given."""
        self.examples = examples
        self.endless = examples == Stream.ENDLESS
        self.batch_size = config.batch_size
        self.share = config.batch_size // world_size  # Of each process, in each update.
        self.micro_batch_size = _micro_batch_size(config, world_size, accumulation)
        self.epoch = Every(Fraction(examples, config.batch_size))
        self.total_steps = self.updates(config.duration)
        self.log = Every(self._exact(config.log.every))
        self.evaluation = Every(self._exact(config.eval.every))
        by_the_clock = is_time(config.checkpoint.every)
        self.checkpoint = Every(self._exact(0 if by_the_clock else config.checkpoint.every))

    @property
    def accumulation(self) -> int:
        return self.share // self.micro_batch_size

    def updates(self, span: Span) -> int:
        return math.ceil(self._exact(span))

    def progress(self, step: int) -> Progress:
        return Progress(step, self.epoch.passed(step), self.total_steps)

    def _exact(self, span: Span) -> Fraction:
        amount, unit = parse_span(span)
        if unit == "%":
            return amount * self.total_steps / 100
        if unit == "ep":
            if self.endless:
                raise UsageError(f"A stream has no epochs, so {span} has no meaning. Give a number of updates.")
            return amount * self.epoch.period
        return amount


def _micro_batch_size(config: Config, world_size: int, accumulation: int) -> int:
    batch = config.batch_size
    asked = config.micro_batch_size
    if asked is None or asked == "auto":
        return _split_evenly(batch, world_size, accumulation)

    # The size is an upper bound, so that the same command also works on a process count that it does not divide.
    share = _split_evenly(batch, world_size, accumulation=1)
    fitting = next(size for size in range(min(asked, share), 0, -1) if share % size == 0)
    if asked < batch and batch % asked:
        raise UsageError(
            f"--batch-size {batch} cannot be split into micro-batches of {asked}. Use --micro-batch-size {fitting}."
        )
    if fitting != asked:
        log.info("Each process has %d examples an update, so micro-batches hold %d, not %d.", share, fitting, asked)
    return fitting


def _split_evenly(batch: int, world_size: int, accumulation: int) -> int:
    ways = world_size * accumulation
    if batch % ways == 0:
        return batch // ways
    among = "1 process" if world_size == 1 else f"{world_size} processes"
    if accumulation > 1:
        among += f" with --gradient_accumulation_steps {accumulation}"
    below = batch // ways * ways
    nearest = f"{below} or {below + ways}" if below else f"{ways}"
    raise UsageError(f"--batch-size {batch} cannot be split evenly over {among}. Use {nearest}.")
