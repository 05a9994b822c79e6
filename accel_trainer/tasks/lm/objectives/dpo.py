"""Direct preference optimisation (Rafailov et al., 2023), and its usual variants.

reward = beta * (log p(answer | prompt) - log p_reference(answer | prompt))
margin = the chosen answer's reward - the rejected answer's

sigmoid       -log sigmoid(margin)
sigmoid_norm  the same, with each reward divided by its answer's length
ipo           (that margin / beta - 1 / (2 beta))^2   (Azar et al., 2023)
sft           -log p(the chosen answer | prompt) / its length
"""

import logging
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer import Evaluator, Loss, Split, UsageError
from accel_trainer.tasks.lm.config import DPO_LR_SCALE, DpoConfig, LanguageModelConfig
from accel_trainer.tasks.lm.data.datasets import PairBatch
from accel_trainer.tasks.lm.models.adapter import ModelAdapter
from accel_trainer.tasks.lm.objectives.objective import Objective, without_noise
from accel_trainer.tasks.lm.objectives.reference import Reference, answer_log_probs

log = logging.getLogger(__name__)

VALIDATION_METRICS = ("loss", "reward_accuracy", "reward_margin", "longer_accuracy")


class DpoObjective(Objective[PairBatch]):
    unit = "pairs"
    unit_label = "pairs"
    lr_scale = DPO_LR_SCALE

    def __init__(self, adapter: ModelAdapter, reference: Reference) -> None:
        self.adapter = adapter
        self.reference = reference
        self.starting_pass = reference
        self.config = adapter.config

    def loss(self, model: nn.Module, batch: PairBatch, split: Split = "train") -> Loss:
        beta = self.config.dpo.beta
        weights = self.config.dpo.weights
        log_probs = answer_log_probs(self.adapter, model, batch)
        lengths = batch["lengths"].view(-1, 2)
        rewards = beta * (log_probs - self.reference.of(split, batch["pairs"]))
        margins = _chosen_less_rejected(rewards)
        margins_by_length = _chosen_less_rejected(rewards / lengths)
        losses = {
            "sigmoid": -F.logsigmoid(margins),
            "sigmoid_norm": -F.logsigmoid(margins_by_length),
            "ipo": ((margins_by_length - 0.5) / beta).square(),
            "sft": -log_probs[:, 0] / lengths[:, 0],
        }
        total = torch.stack([weight * losses[name].sum() for name, weight in weights.items()]).sum()
        trained = margins if "sigmoid" in weights else margins_by_length
        parts = {"reward_accuracy": (trained > 0).sum(), "reward_margin": trained.detach().sum()}
        return Loss(total, len(margins), parts, self.adapter.flops(batch))

    def evaluator(self, split: Split) -> Evaluator:
        return DpoEvaluator(self, split)

    def assets(self) -> dict[str, bytes]:
        return self.reference.files()

    def prepare_to_train(self, model: nn.Module) -> None:
        """The reference has no dropout, so any in training is noise in the rewards."""
        losses = " ".join(self.config.dpo.loss)
        log.info("The objective is DPO (%s). Before training all pairs tie, so reward_accuracy means nothing.", losses)
        without_noise(model, self.adapter, "DPO")


class DpoEvaluator(Evaluator):
    def __init__(self, objective: DpoObjective, split: Split) -> None:
        self.objective = objective
        self.split = split
        self.pairs = 0
        self.sums = torch.zeros(len(VALIDATION_METRICS), dtype=torch.float64)  # One tensor, to be fetched once.

    def update(self, model: nn.Module, batch: PairBatch) -> None:
        loss = self.objective.loss(model, batch, self.split)
        sums = {"loss": loss.total, **loss.parts, "longer_accuracy": _won_by_length(batch)}
        self.sums = self.sums.to(loss.total.device) + torch.stack([sums[name].double() for name in VALIDATION_METRICS])
        self.pairs += len(batch["pairs"])

    def state(self) -> list[float]:
        return [self.pairs, *self.sums.tolist()]

    def compute(self, states: Sequence[list[float]]) -> dict[str, float]:
        pairs, *sums = torch.tensor(states, dtype=torch.float64).sum(0)
        return {name: (total / pairs).item() for name, total in zip(VALIDATION_METRICS, sums, strict=True)}


def check_settings(config: LanguageModelConfig, uses_dpo: bool) -> None:
    """Refuse to train with settings that do not suit the objective, which the rows may have chosen."""
    metric = config.deciding_metric
    if not uses_dpo:
        if config.dpo.loss != DpoConfig().loss:
            raise UsageError("--dpo.loss is for DPO, which needs rows with chosen and rejected answers.")
        if metric.startswith("reward_") and config.objective != "grpo":
            raise UsageError(f"--eval.metric {metric} is DPO's, which needs rows with chosen and rejected answers.")
        return
    if metric in ("perplexity", "bits_per_byte"):
        raise UsageError(f"DPO gives no {metric}. Use --eval.metric loss, reward_accuracy or reward_margin.")
    if config.model.kind == "own":
        raise UsageError(
            f"--model.name {config.model.name} gives only a mean loss, and DPO needs each answer's log-probability. "
            "Use a transformers model or the built-in decoder, or train on the chosen answers with --objective sft."
        )
    if not config.model.has_weights and not config.init_from:
        raise UsageError(
            "DPO adjusts a model that is already trained, and this one would start from random weights. Name one with "
            "--model.name or --init-from, or train on the chosen answers with --objective sft."
        )


def _chosen_less_rejected(values: Tensor) -> Tensor:
    """(pairs, 2) to (pairs,)."""
    return values[:, 0] - values[:, 1]


def _won_by_length(batch: PairBatch) -> Tensor:
    """How many pairs picking the answer with more tokens gets right. A tie is half of one."""
    chosen, rejected = batch["lengths"].view(-1, 2).unbind(1)
    return (chosen > rejected).sum() + (chosen == rejected).sum() / 2
