"""Distillation: at each target, the student learns the teacher's whole distribution of the next token.

On given text that is the forward KL (Hinton et al., 2015). On prompts the student writes the replies, and it is the
reverse KL (Agarwal et al., 2024). fused_head/divergence.py has the maths.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from accel_trainer import Evaluator, Loss, Progress, Split
from accel_trainer.tasks.lm.data.packing import IGNORED, TextBatch
from accel_trainer.tasks.lm.data.prompt_rows import PromptBatch
from accel_trainer.tasks.lm.models.fused_head.divergence import divergences
from accel_trainer.tasks.lm.models.fused_head.loss import ScoredHead
from accel_trainer.tasks.lm.objectives.frozen_models import Frozen, open_teacher
from accel_trainer.tasks.lm.objectives.objective import Objective, without_noise
from accel_trainer.tasks.lm.objectives.rollouts import (
    Lesson,
    RolloutBatch,
    Rollouts,
    added,
    metrics_of,
    on_device_of,
    share,
    sums_of,
)


class DistillObjective(Objective[TextBatch]):
    harmless_loss = 0.1  # A student may begin as a copy of its teacher.

    def __init__(self, rollouts: Rollouts) -> None:
        self.rollouts = rollouts
        self.inputs = rollouts.inputs
        self.config = rollouts.config

    @cached_property
    def teacher(self) -> Frozen:
        teacher = open_teacher(self.inputs)
        self.inputs.readers.append(teacher.adapter)
        return teacher

    def frozen_models(self) -> Sequence[nn.Module]:
        return [self.teacher.model]

    def identity(self) -> dict[str, Any]:
        return {
            "teacher": {
                "weights": self.teacher.digest,
                "beta": self.config.distill.beta,
                "temperature": self.config.distill.temperature,
            }
        }

    def prepare_to_train(self, model: nn.Module) -> None:
        without_noise(model, self.inputs.adapter, "Distillation")

    def make_batches(self, model: nn.Module, drawn: list[Any], progress: Progress) -> list[TextBatch]:
        return self.answered(model, drawn, self.config.rollout.samples)

    def answered(self, model: nn.Module, drawn: list[Any], samples: int) -> list[TextBatch]:
        if self.inputs.mode.machine.is_planned:
            self.rollouts.rehearse_sampling(self.config.batch_size, samples)
            return drawn
        by_batch = self.rollouts.sample_together(model, drawn, samples)
        return [self.rollouts.batch([Lesson.of(group) for group in groups], sums_of(groups)) for groups in by_batch]

    def loss(self, model: nn.Module, batch: TextBatch) -> Loss:
        is_its_own = "counts" in batch
        beta = float(is_its_own) if self.config.distill.beta is None else self.config.distill.beta
        score = partial(self._divergences, teacher=self._teachers_head(batch), beta=beta)
        by_target = self.inputs.adapter.scores(model, batch, score)
        if not is_its_own:
            total, cross_entropy = by_target.sum(1)
            return Loss(total, (batch["targets"] != IGNORED).sum(), {"cross_entropy": cross_entropy.detach()})
        own = cast(RolloutBatch, batch)
        return Loss((by_target[0] * own["counts"][own["owners"]]).sum(), own["sums"]["tokens"], own["sums"])

    @torch.no_grad()
    def _teachers_head(self, batch: TextBatch) -> ScoredHead:
        """It is used after the teacher's call. Under FSDP a model's own head stays gathered then."""
        heads = []

        def keep(head: ScoredHead) -> Tensor:
            heads.append(head)
            return head.targets

        self.teacher.adapter.scores(self.teacher.model, batch, keep)
        return heads[0]

    def _divergences(self, student: ScoredHead, teacher: ScoredHead, beta: float) -> Tensor:
        if student.vocabulary != teacher.vocabulary:  # They pad one tokenizer's to different sizes.
            size = min(student.vocabulary, teacher.vocabulary, self.inputs.tokenizer.size)
            student, teacher = student.limited_to(size), teacher.limited_to(size)
        return divergences(student, teacher, beta, self.config.distill.temperature)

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
        sums = added(states)
        count = sums.pop("count")
        return self.objective.training_metrics({name: share(value, count) for name, value in sums.items()})
