"""Distillation: at each target, the student learns the teacher's whole distribution of the next token.

On given text that is the forward KL (Hinton et al., 2015). On prompts the student writes the replies, and it is the
reverse KL (Agarwal et al., 2024). fused_head/divergence.py has the maths.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn

from accel_trainer import Evaluator, Loss, Progress, Split, UsageError
from accel_trainer.tasks.lm.config import RolloutConfig
from accel_trainer.tasks.lm.data.packing import IGNORED, TextBatch
from accel_trainer.tasks.lm.data.prompt_rows import PromptBatch
from accel_trainer.tasks.lm.models.fused_head.divergence import divergences
from accel_trainer.tasks.lm.models.fused_head.loss import ScoredHead
from accel_trainer.tasks.lm.objectives.frozen_models import Frozen, open_teacher
from accel_trainer.tasks.lm.objectives.objective import Objective, without_noise
from accel_trainer.tasks.lm.objectives.rollouts import (
    RolloutBatch,
    Rollouts,
    TrainedGroup,
    metrics_of,
    on_device_of,
    ratio,
    summed_by_name,
    sums_of,
)

FORWARD_KL = 0.0  # As --distill.beta.
REVERSE_KL = 1.0


class DistillObjective(Objective[TextBatch]):
    harmless_loss = 0.1  # A student may begin as a copy of its teacher.

    def __init__(self, rollouts: Rollouts) -> None:
        self.rollouts = rollouts
        self.inputs = rollouts.inputs
        self.config = rollouts.config

    @cached_property
    def teacher(self) -> Frozen:
        return open_teacher(self.inputs)

    def frozen_models(self) -> Sequence[nn.Module]:
        """The loop asks for these before any batch is made, and so all batches suit the teacher too."""
        self.inputs.adapters = [self.inputs.adapter, self.teacher.adapter]
        return [self.teacher.model]

    def identity(self) -> dict[str, Any]:
        config = self.config
        return {
            "teacher weights": self.teacher.digest,
            "distill": asdict(config.distill),
            "rollout": asdict(config.rollout),
        }

    def prepare_to_train(self, model: nn.Module) -> None:
        has_prompts = any(dataset.has_prompts for dataset in self.inputs.splits.in_order.values())
        if not has_prompts and self.config.rollout not in (RolloutConfig(), RolloutConfig(samples=1, val_samples=1)):
            raise UsageError(
                "The rows have replies, so nothing is sampled. Leave out the --rollout flags or, to have the student "
                "write its own replies, give rows with prompts alone."
            )
        without_noise(model, self.inputs.adapter, "Distillation")

    def make_batches(self, model: nn.Module, drawn: list[Any], progress: Progress) -> list[TextBatch]:
        return self.answered(model, drawn, self.config.rollout.samples)

    def answered(self, model: nn.Module, drawn: list[Any], samples: int) -> list[TextBatch]:
        if self.inputs.mode.machine.is_planned:
            self.rollouts.rehearse_sampling(self.config.batch_size, samples)
            return drawn
        by_batch = self.rollouts.sample_together(model, drawn, samples)
        return [
            self.rollouts.batch([TrainedGroup.of(group) for group in groups], sums_of(groups)) for groups in by_batch
        ]

    def loss(self, model: nn.Module, batch: TextBatch) -> Loss:
        if "sums" in batch:
            return self._on_own_replies(model, cast(RolloutBatch, batch))
        divergence, cross_entropy = self._scores(model, batch, FORWARD_KL)
        count = (batch["targets"] != IGNORED).sum()
        return Loss(divergence.sum(), count, {"cross_entropy": cross_entropy.detach().sum()})

    def _on_own_replies(self, model: nn.Module, batch: RolloutBatch) -> Loss:
        divergence, _ = self._scores(model, batch, REVERSE_KL)
        return Loss((divergence * batch["counts"][batch["owners"]]).sum(), batch["sums"]["tokens"], batch["sums"])

    def _scores(self, model: nn.Module, batch: TextBatch, usual_beta: float) -> tuple[Tensor, ...]:
        """The divergence at each target, and the student's cross-entropy there."""
        settings = self.config.distill
        beta = usual_beta if settings.beta is None else settings.beta
        teacher = self._teachers_head(batch)

        def score(student: ScoredHead) -> Tensor:
            size = min(student.vocabulary, teacher.vocabulary)
            if student.vocabulary != teacher.vocabulary:  # They pad one tokenizer's to different sizes.
                size = min(size, self.inputs.tokenizer.size)
            return divergences(student.limited_to(size), teacher.limited_to(size), beta, settings.temperature)

        return self.inputs.adapter.scores(model, batch, score).unbind()

    @torch.no_grad()
    def _teachers_head(self, batch: TextBatch) -> ScoredHead:
        """The teacher's output layer and its input. Under FSDP that layer stays gathered after the call."""
        heads = []  # As the model's output, autocast would copy the layer's weight into fp32.

        def keep(head: ScoredHead) -> Tensor:
            heads.append(head)
            return head.targets

        self.teacher.adapter.scores(self.teacher.model, batch, keep)
        return heads[0]

    def training_metrics(self, means: dict[str, float]) -> dict[str, float]:
        return {"loss": means["loss"], **metrics_of(means)} if "replies" in means else means

    def evaluator(self, split: Split) -> Evaluator:
        return DistillEvaluator(self)


class DistillEvaluator(Evaluator):
    def __init__(self, objective: DistillObjective) -> None:
        self.objective = objective
        self.sums: dict[str, Any] = defaultdict(float)

    def update(self, model: nn.Module, batch: Any) -> None:
        objective = self.objective
        if isinstance(batch, PromptBatch):
            (answered,) = objective.answered(model, [batch], objective.config.rollout.val_samples)
            batch = on_device_of(model, answered)
        loss = objective.loss(model, batch)
        for name, value in {"loss": loss.total, "count": loss.count, **loss.parts}.items():
            self.sums[name] += value.double() if isinstance(value, Tensor) else value

    def state(self) -> dict[str, float]:
        return {name: float(value) for name, value in self.sums.items()}

    def compute(self, states: Sequence[dict[str, float]]) -> dict[str, float]:
        sums = summed_by_name(states)
        count = sums.pop("count")
        return self.objective.training_metrics({name: ratio(value, count) for name, value in sums.items()})
