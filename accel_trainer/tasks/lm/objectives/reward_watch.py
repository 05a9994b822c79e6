"""Showing what GRPO is learning: groups of samples, and warnings when it can learn nothing or has gone wrong."""

import json
import logging
import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from accel_trainer import Progress, UsageError, printable, read_json
from accel_trainer.tasks.lm.data.prompt_rows import PromptRow
from accel_trainer.tasks.lm.objectives.rewards import Judged, Rewards, Values
from accel_trainer.tasks.lm.objectives.rollouts import Group

log = logging.getLogger(__name__)

FIRST_SAMPLES_FILE = "first_samples.json"
FIRST_UPDATE = Progress(step=0, epoch=0, total_steps=1)
CHARACTERS_SHOWN = 200
MOST_GROUPS_KEPT = 16
GROUPS_WATCHED = 32
NEARLY_ALL = 0.9
ROUNDING = 0.02


def described(judged: Sequence[Judged]) -> str:
    """Each prompt, and under it each distinct reply with its reward, the best first."""
    return "\n\n".join(map(_described, judged))


def _described(judged: Judged) -> str:
    row = judged.group.row
    prompt = row.prompt if isinstance(row.prompt, str) else row.prompt[-1]["content"]
    lines: Counter[str] = Counter()
    for reply in sorted(range(len(judged.rewards)), key=lambda reply: -(judged.rewards[reply] or 0.0)):
        parts = ", ".join(f"{name} {_figure(values[reply])}" for name, values in judged.by_function.items())
        of_each = f" ({parts})" if len(judged.by_function) > 1 else ""
        lines[f"{_figure(judged.rewards[reply]):>7}{of_each}  {_shortened(judged.group.texts[reply])}"] += 1
    shown = [line if count == 1 else f"{line}  x{count}" for line, count in lines.items()]
    return printable("\n".join([f"Prompt: {_shortened(prompt)}", *shown]))


def _figure(value: float | None) -> str:
    return "none" if value is None else f"{value:.3g}"


def _shortened(text: str) -> str:
    half = CHARACTERS_SHOWN // 2
    return repr(text if len(text) <= CHARACTERS_SHOWN else f"{text[:half]} [...] {text[-half:]}")


class FirstSamples:
    """A few groups from before training, which are stored with the weights.

    The report shows them. And on a resume they are judged again, which tells whether a reward is still the same.
    """

    def __init__(self, rewards: Rewards, stored: Path | None) -> None:
        """`stored` is a folder of this very run's."""
        self.rewards = rewards
        has_some = stored is not None and (stored / FIRST_SAMPLES_FILE).exists()
        content = read_json(stored / FIRST_SAMPLES_FILE) if stored is not None and has_some else {}
        self.groups = [Group(**group | {"row": PromptRow(**group["row"])}) for group in content.get("groups", ())]
        #: Each function's values for each group, or None for one that did not give the same twice.
        self._values: dict[str, list[Values] | None] = content.get("values", {})
        self._versions: dict[str, int] = content.get("versions", {})
        self.text: str = content.get("text", "")

    def keep(self, groups: list[Group]) -> None:
        self.groups = groups
        self.text = self.text or described(self.rewards.judge(groups, FIRST_UPDATE))
        self._values = self._repeatable_values()

    def add_telling(self, judged: Sequence[Judged]) -> None:
        """A reward that is seldom earned gives all first samples the same, so a group with spread is added."""
        for name, values in self._values.items():
            says_nothing = values is not None and len({value for own in values for value in own}) == 1
            telling = [each.group for each in judged if len(set(each.by_function[name])) > 1]
            if says_nothing and telling and len(self.groups) < MOST_GROUPS_KEPT:
                self.keep([*self.groups, telling[0]])
                return

    def versions(self) -> dict[str, int]:
        """A number for each function, which rises whenever it is found to judge the first samples otherwise."""
        try:
            now = self._repeatable_values()
            known = [(name, values, self._values.get(name)) for name, values in now.items()]
            changed = [name for name, values, before in known if values and before and not _agree(values, before)]
        except UsageError as error:
            log.warning("The rewards now fail on this run's first samples. %s", error)
            changed = list(self.rewards.weights)
        for name in changed:
            self._versions[name] = self._versions.get(name, 1) + 1
        if changed or self._values.keys() != self.rewards.weights.keys():  # If the run goes on, it draws new ones.
            self.groups, self._values = [], {}
        return {name: self._versions.get(name, 1) for name in self.rewards.weights}

    def _repeatable_values(self) -> dict[str, list[Values] | None]:
        rounds = [self.rewards.judge(self.groups, FIRST_UPDATE) for _ in range(2)]
        found: dict[str, list[Values] | None] = {}
        for name in self.rewards.weights:
            first, second = ([judged.by_function[name] for judged in own] for own in rounds)
            found[name] = first if _agree(first, second) else None
        return found

    def files(self) -> dict[str, bytes]:
        content: dict[str, Any] = {"groups": list(map(asdict, self.groups)), "text": self.text}
        content |= {"values": self._values, "versions": self._versions}
        return {FIRST_SAMPLES_FILE: json.dumps(content).encode()}


def _agree(first: list[Values], second: list[Values]) -> bool:
    """A reward model rounds otherwise on another machine."""
    pairs = [pair for groups in zip(first, second, strict=True) for pair in zip(*groups, strict=True)]
    return all(
        a == b or (a is not None and b is not None and math.isclose(a, b, rel_tol=ROUNDING, abs_tol=ROUNDING**2))
        for a, b in pairs
    )


class RewardWarnings:
    """Looks at this process's latest groups, and gives each warning once."""

    def __init__(self) -> None:
        self._latest: deque[Judged] = deque(maxlen=GROUPS_WATCHED)
        self._has_seen_spread = False
        self._given: set[str] = set()

    def see(self, judged: Sequence[Judged]) -> None:
        self._latest.extend(judged)
        self._has_seen_spread |= any(each.has_spread for each in judged)
        if len(self._latest) == GROUPS_WATCHED:
            self.warn()

    def warn(self) -> None:
        if not self._latest:
            return
        groups = [judged.group for judged in self._latest]
        texts = Counter(text.strip() for group in groups for text in group.texts)
        ((commonest, count),) = texts.most_common(1)
        has_other_prompts = len({tuple(group.row.tokens) for group in groups}) > 1

        if count >= NEARLY_ALL * texts.total() and has_other_prompts:
            self._once(
                "collapse",
                f"The replies have collapsed: nearly all of the latest are {_shortened(commonest)}, whatever the "
                "prompt. Look for a reward that this earns, such as one for brevity, or lower --optim.lr.",
            )
        if not any(judged.has_spread for judged in self._latest):
            self._warn_of_no_spread()
        if sum(group.cut_off for group in groups) >= NEARLY_ALL * texts.total():
            self._once("cut", "Nearly all replies are cut off at --rollout.max-tokens, and are judged as they stand.")

    def _warn_of_no_spread(self) -> None:
        if self._has_seen_spread:
            message = f"The rewards no longer vary within any of {len(self._latest)} groups, so nothing more is learnt."
        else:
            message = (
                f"The rewards never vary: in each of {len(self._latest)} groups all replies got the same, so nothing "
                "is learnt. `accel-trainer inspect` shows some. Use easier prompts, or a reward with partial credit."
            )
        self._once("spread", message)

    def _once(self, kind: str, message: str) -> None:
        if kind not in self._given:
            self._given.add(kind)
            log.warning("%s", printable(message))
