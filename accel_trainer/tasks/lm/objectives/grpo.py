"""Group relative policy optimisation (Shao et al., 2024), with the mean over all tokens of DAPO (Yu et al., 2025).

advantage = (a reply's reward - its group's mean) / the group's standard deviation
ratio = p(token) / the p with which it was sampled
loss = the mean, over all tokens of all replies, of ratio * (beta * KL - advantage)
KL = exp(d) - d - 1, with d = log p_reference(token) - log p(token)

Replies are trained on once, by the weights that wrote them. So the ratio is 1, and only its gradient matters; there is
nothing to clip, and the loss stays near 0 however well the run goes.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from accel_trainer import Evaluator, Exhibits, Inspection, Loss, Progress, Split, UsageError
from accel_trainer.hf.lora import without_adapters
from accel_trainer.tasks.lm.config import GRPO_LR_SCALE
from accel_trainer.tasks.lm.data.prompt_rows import PromptBatch
from accel_trainer.tasks.lm.models.fused_head.loss import ScoredHead
from accel_trainer.tasks.lm.models.pretrained.adapter import TransformersAdapter
from accel_trainer.tasks.lm.objectives.frozen_models import Frozen
from accel_trainer.tasks.lm.objectives.objective import Objective, OpenModel, without_noise
from accel_trainer.tasks.lm.objectives.reward_watch import FIRST_UPDATE, FirstSamples, RewardWarnings, described
from accel_trainer.tasks.lm.objectives.rewards import Judged, Rewards, Values
from accel_trainer.tasks.lm.objectives.rollouts import (
    Group,
    RolloutBatch,
    Rollouts,
    TrainedGroup,
    metrics_of,
    on_device_of,
    ratio,
    split_like,
    summed_by_name,
    sums_of,
)

log = logging.getLogger(__name__)

GROUPS_SHOWN = 3


class GrpoObjective(Objective[RolloutBatch]):
    unit_label = "sampled tokens"
    lr_scale = GRPO_LR_SCALE
    harmless_loss = 10.0  # Advantages are in standard deviations, so only a KL term that has blown up is more.
    progress_metrics = ("reward", "length")

    def __init__(self, rollouts: Rollouts, starting_model: Callable[[], Frozen]) -> None:
        self.rollouts = rollouts
        self.config = rollouts.config
        self.adapter = rollouts.inputs.adapter
        self.mode = rollouts.inputs.mode
        if not self.config.reward:
            stored = " A stored run's own are called only with --trust-code." if not self.mode.is_a_new_run else ""
            raise UsageError(f"--objective grpo needs --reward FILE.py:NAME, or --reward exact_match.{stored}")
        self.rewards = Rewards(self.config)
        self._starting_model = starting_model
        self._first_samples = FirstSamples(self.rewards, self.mode.stored if self.mode.resuming else None)
        self._watch = RewardWarnings()

    def prepare_to_train(self, model: nn.Module) -> None:
        without_noise(model, self.adapter, "GRPO")

    # An update

    def make_batches(self, model: nn.Module, drawn: list[Any], progress: Progress) -> list[RolloutBatch]:
        samples = self.config.rollout.samples
        if self.mode.machine.is_planned:
            self.rollouts.rehearse_sampling(self.config.batch_size, samples)
            batches = drawn
        else:
            by_batch = self.rollouts.sample_together(model, drawn, samples)
            judged = self.rewards.judge([group for groups in by_batch for group in groups], progress)
            self._watch.see(judged)
            self._first_samples.add_telling(judged)
            batches = [self.batch_of(own) for own in split_like(judged, by_batch)]
        return [self.with_reference(model, batch) for batch in batches] if self.config.grpo.beta else batches

    def batch_of(self, judged: list[Judged]) -> RolloutBatch:
        """A group whose rewards are all alike has no gradient but the KL term's. Its tokens count all the same."""
        kept = [each for each in judged if each.has_spread or self.config.grpo.beta]
        return self.rollouts.batch([TrainedGroup.of(each.group, each.advantages()) for each in kept], _sums_of(judged))

    def loss(self, model: nn.Module, batch: RolloutBatch) -> Loss:
        log_probs = self.adapter.scores(model, batch, self._log_probs)
        ratios = (log_probs - log_probs.detach()).exp()
        total = -(ratios * batch["advantages"][batch["owners"]]).sum()
        parts: dict[str, Any] = dict(batch["sums"])
        if "reference" in batch:
            difference = batch["reference"] - log_probs
            kl = (ratios * (difference.exp() - difference - 1) * batch["counts"][batch["owners"]]).sum()
            total = total + self.config.grpo.beta * kl
            parts["kl"] = kl.detach()
        return Loss(total, batch["sums"]["tokens"], parts)

    def _log_probs(self, head: ScoredHead) -> Tensor:
        """The targets' log-probabilities under the very distribution that they were sampled from."""
        sampled = head.limited_to(self.rollouts.inputs.tokenizer.size)
        return sampled.at_temperature(self.config.rollout.temperature).log_probs()

    # The KL term

    @cached_property
    def _reference(self) -> Frozen | None:
        """None if there is no KL term, or the model without its adapters is the reference."""
        is_at_hand = isinstance(self.adapter, TransformersAdapter) and self.adapter.is_the_start_without_adapters
        return self._starting_model() if self.config.grpo.beta and self.mode.training and not is_at_hand else None

    def frozen_models(self) -> Sequence[nn.Module]:
        return [] if self._reference is None else [self._reference.model]

    def with_reference(self, model: nn.Module, batch: RolloutBatch) -> RolloutBatch:
        batch = on_device_of(model, batch)
        if self._reference is None:
            with without_adapters(model):
                batch["reference"] = self.adapter.scores(model, batch, self._log_probs)
        else:
            batch["reference"] = self._reference.adapter.scores(self._reference.model, batch, self._log_probs)
        return batch

    # Metrics

    def training_metrics(self, means: dict[str, float]) -> dict[str, float]:
        means = defaultdict(float, means)  # If all updates since the last row were skipped, there is only a loss.
        return {**self.metrics(means), **{name: means[name] for name in ("kl", "loss") if name in means}}

    def metrics(self, sums: dict[str, float]) -> dict[str, float]:
        """`sums` are those of `_sums_of`, or any multiple of them."""
        names = ["reward", *(f"reward_{name}" for name in self.rewards.weights)]
        rewards = {name: ratio(sums[name], sums[f"{name}/count"]) for name in names}
        return {**rewards, "no_spread": ratio(sums["no_spread"], sums["groups"]), **metrics_of(sums)}

    def evaluator(self, split: Split) -> Evaluator:
        return GrpoEvaluator(self)

    # What is stored and shown

    def identity(self) -> dict[str, Any]:
        terms = [f"{Path(term.place).name}:{term.name}={term.weight:g}" for term in self.config.reward_terms]
        versions = self._first_samples.versions()
        identity = {
            "reward": " ".join(sorted(terms)),
            "rollout": asdict(self.config.rollout),
            "score": {"pattern": self.config.score.pattern},
            **{f"what the reward {name} gives for the same replies": f"version {n}" for name, n in versions.items()},
        }
        return identity if self._reference is None else identity | {"reference weights": self._reference.digest}

    def assets(self) -> dict[str, bytes]:
        return self._first_samples.files()

    def first_exhibits(self, model: nn.Module) -> Exhibits:
        if not self._first_samples.groups:
            self._first_samples.keep(self._groups_to_show(model, GROUPS_SHOWN))
        return {"samples_before_training.txt": self._first_samples.text}

    def conclude(self, model: nn.Module) -> dict[str, Any]:
        self._watch.warn()
        best = described(self.rewards.judge(self._groups_to_show(model, GROUPS_SHOWN), FIRST_UPDATE))
        log.info("Samples from the best weights:\n%s\n", best)
        return {"samples_before_training": self._first_samples.text, "best_samples": best}

    def inspection(self, of_the_data: Inspection, examples: int, open_model: OpenModel) -> Inspection:
        with open_model() as model:
            judged = self.rewards.judge(self._groups_to_show(model, examples), FIRST_UPDATE)
        self._watch.see(judged)
        self._watch.warn()
        facts = [
            {
                "prompt": each.group.row.prompt,
                "replies": each.group.texts,
                "rewards": each.rewards,
                "by_function": each.by_function,
            }
            for each in judged
        ]
        sections = {**of_the_data.sections, "Samples, with their rewards": described(judged)}
        return Inspection(sections, {**of_the_data.facts, "samples": facts})

    def _groups_to_show(self, model: nn.Module, count: int) -> list[Group]:
        return self.rollouts.sample(model, self.rollouts.first_rows(count), self.config.rollout.samples)


class GrpoEvaluator(Evaluator):
    """The rewards of sampled replies, and of the likeliest one, which may fall while they rise."""

    def __init__(self, objective: GrpoObjective) -> None:
        self.objective = objective
        self.sums: list[dict[str, float]] = []

    def update(self, model: nn.Module, batch: PromptBatch) -> None:
        rollouts = self.objective.rollouts
        samples = self.objective.config.rollout.val_samples
        if self.objective.mode.machine.is_planned:
            rollouts.rehearse_sampling(len(batch["lengths"]) // samples, samples)  # type: ignore[index]
            return
        # A reward that changes as the run goes on is asked as at its start, so that all scores compare.
        sampled = self.objective.rewards.judge(rollouts.sample(model, batch.rows, samples), FIRST_UPDATE)
        greedy = self.objective.rewards.judge(rollouts.sample(model, batch.rows, 1, greedy=True), FIRST_UPDATE)
        self.sums.append(_sums_of(sampled) | {f"greedy_{name}": value for name, value in _sums_of(greedy).items()})

    def state(self) -> dict[str, float]:
        return summed_by_name(self.sums)

    def compute(self, states: Sequence[dict[str, float]]) -> dict[str, float]:
        sums = summed_by_name(states)
        metrics = self.objective.metrics(sums)
        names = [f"greedy_{name}" for name in metrics if name.startswith("reward")]
        greedy = {name: ratio(sums[name], sums[f"{name}/count"]) for name in names}
        return {"reward": metrics["reward"], "greedy_reward": greedy["greedy_reward"]} | metrics | greedy


def _sums_of(judged: Sequence[Judged]) -> dict[str, float]:
    sums = sums_of([each.group for each in judged])
    sums |= {"groups": len(judged), "no_spread": sum(not each.has_spread for each in judged)}
    sums |= _sum_and_count("reward", [each.rewards for each in judged])
    for name in judged[0].by_function:
        sums |= _sum_and_count(f"reward_{name}", [each.by_function[name] for each in judged])
    return sums


def _sum_and_count(name: str, by_group: list[Values]) -> dict[str, float]:
    known = [value for values in by_group for value in values if value is not None]
    return {name: sum(known), f"{name}/count": len(known)}
