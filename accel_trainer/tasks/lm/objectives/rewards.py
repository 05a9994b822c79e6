"""--reward: calling functions as TRL does, checking what they return, and turning it into advantages."""

import copy
import functools
import inspect
import logging
import math
import statistics
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from accel_trainer import Progress, TransientError, UsageError, read_error
from accel_trainer.common.user_functions import Caller, Overdue, function_named
from accel_trainer.tasks.lm.config import LanguageModelConfig, RewardTerm
from accel_trainer.tasks.lm.objectives.rollouts import Group
from accel_trainer.tasks.lm.scoring.exact_match import matches

log = logging.getLogger(__name__)

TIMEOUT_FLAG = "--grpo.reward-timeout"
LEAST_SPREAD = 1e-4  # Added to a group's standard deviation.
CHARACTERS_QUOTED = 200

#: One function's reward for each reply of a group. None means that it does not apply.
Values = list[float | None]


@dataclass
class Judged:
    group: Group
    by_function: dict[str, Values]
    rewards: Values  # The weighted sums. None where no function applies.

    @property
    def has_spread(self) -> bool:
        return len({reward for reward in self.rewards if reward is not None}) > 1

    def advantages(self) -> list[float]:
        """How many standard deviations each reply is above the others. One without a reward is left out of both."""
        if not self.has_spread:
            return [0.0] * len(self.rewards)
        known = [reward for reward in self.rewards if reward is not None]
        mean, deviation = statistics.fmean(known), statistics.stdev(known)
        return [0.0 if reward is None else (reward - mean) / (deviation + LEAST_SPREAD) for reward in self.rewards]


class _Function(NamedTuple):
    term: RewardTerm
    call: Callable[[Group, Progress], Any]


class Rewards:
    def __init__(self, config: LanguageModelConfig) -> None:
        self.time_limit = config.grpo.reward_timeout
        self.weights = {term.name: term.weight for term in config.reward_terms}
        self._caller = Caller(self.time_limit, TIMEOUT_FLAG)
        self._functions = [_Function(term, _call_of(term, config.score.pattern)) for term in config.reward_terms]

    def judge(self, groups: Sequence[Group], progress: Progress) -> list[Judged]:
        """Each function is called once for each group, so that nothing depends on what else is in the batch."""
        begun = []
        for group in groups:
            for term, call in self._functions:
                with self._blamed_on(term, group):
                    begun.append(
                        self._caller.begin(functools.partial(call, group, progress), (group.row.seed, term.name))
                    )

        futures = iter(begun)
        judged = []
        for group in groups:
            by_function = {}
            for term, _ in self._functions:
                with self._blamed_on(term, group):
                    returned = self._caller.result_of(next(futures))
                by_function[term.name] = _checked(returned, term, group)
            judged.append(self.weighed(group, by_function))
        return judged

    def weighed(self, group: Group, by_function: dict[str, Values]) -> Judged:
        rewards: Values = []
        for reply in range(len(group.replies)):
            applying = {name: value for name, values in by_function.items() if (value := values[reply]) is not None}
            rewards.append(sum(self.weights[name] * value for name, value in applying.items()) if applying else None)
        return Judged(group, by_function, rewards)

    @contextmanager
    def _blamed_on(self, term: RewardTerm, group: Group) -> Iterator[None]:
        try:
            yield
        except Overdue:
            raise TransientError(
                f"The reward {term.name} gave no answer in {self.time_limit} for {group.row.where}. "
                f"Mend it or give a longer {TIMEOUT_FLAG}, and the same command goes on."
            ) from None
        except (Exception, SystemExit) as error:  # The user's code may raise anything.
            own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == term.place]
            place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
            raised = f"{type(error).__name__}: {str(error)[:CHARACTERS_QUOTED]}"
            message = f"The reward {term.name} failed for {group.row.where}, with {raised}{place}."
            if isinstance(group.row.prompt, str) and "string indices" in raised:
                message += " It seems to expect messages, which it gets only if the row's prompt is messages."
            raise read_error(error, f"{message} Mend it, and the same command goes on.") from None


def _call_of(term: RewardTerm, pattern: str | None) -> Callable[[Group, Progress], Any]:
    if not term.place:
        return lambda group, progress: [matches(text, str(group.row.reference), pattern) for text in group.texts]
    function = function_named(term.place, term.name, "--reward")
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def call(group: Group, progress: Progress) -> Any:
        arguments = _arguments(group, progress)
        return function(**{name: value for name, value in arguments.items() if takes_all or name in parameters})

    return call


def _arguments(group: Group, progress: Progress) -> dict[str, Any]:
    """What TRL gives a reward function. They are copies, which it may change."""
    row = group.row
    is_a_chat = not isinstance(row.prompt, str)
    of_the_row = {**row.columns, "prompts": row.prompt}
    return {
        **{name: [copy.deepcopy(value) for _ in group.replies] for name, value in of_the_row.items()},
        "completions": [[{"role": "assistant", "content": text}] if is_a_chat else text for text in group.texts],
        "completion_ids": list(map(list, group.replies)),
        "trainer_state": SimpleNamespace(
            global_step=progress.step, max_steps=progress.total_steps, epoch=progress.epoch
        ),
        "log_metric": lambda *values, **named: _say_it_is_not_logged(),
        "log_extra": lambda *values, **named: _say_it_is_not_logged(),
    }


@functools.cache
def _say_it_is_not_logged() -> None:
    log.warning("What a reward gives to log_metric or log_extra is not kept. To log it, make it a reward of weight 0.")


def _checked(returned: Any, term: RewardTerm, group: Group) -> Values:
    def refusal(what: str) -> UsageError:
        return UsageError(
            f"The reward {term.name} returned {what} for {group.row.where}. It must give a finite number or None for "
            "each completion. Mend it, and the same command goes on."
        )

    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(values, Sequence) or isinstance(values, str | bytes | Mapping):
        raise refusal(f"{repr(values)[:CHARACTERS_QUOTED]}, and not a list,")
    if len(values) != len(group.replies):
        raise refusal(f"{len(values)} value(s) to {len(group.replies)} completion(s)")
    checked: Values = []
    for value, text in zip(values, group.texts, strict=True):
        if value is not None and not _is_a_finite_number(value):
            raise refusal(f"{repr(value)[:CHARACTERS_QUOTED]} to the completion {text[:CHARACTERS_QUOTED]!r}")
        checked.append(None if value is None else float(value))
    return checked


def _is_a_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False
