"""Fitting a transformers model and a tokenizer to each other: which tokens are new, and which rows train."""

import logging
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from accel_trainer import RunMode, UsageError, computed
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.models.adapter import ModelInputs
from accel_trainer.tasks.lm.models.causality import fixed_randomness
from accel_trainer.tasks.lm.models.pretrained.lora import is_named
from accel_trainer.tasks.lm.models.pretrained.model_config import ModelRecord, TransformersConfig
from accel_trainer.tasks.lm.tokenizers.subwords import (
    SubwordTokenizer,
    has_only_markers,
    load_tokenizer,
    pretrained_tokenizer,
)

log = logging.getLogger(__name__)


# Of a row's distance from zero or from another row, as a share of the usual length of a row. In SmolLM2-135M the
# unused markers are within 0.03 of each other, and ordinary tokens over 0.3 apart.
UNTRAINED_DISTANCE = 0.05

FEW_TOKENS = 16  # So many ordinary tokens of its own tokenizer may lie past a model's rows.
TOKENS_SHOWN = 8


# A model's rows


def token_count(model: Any) -> int:
    return len(model.get_input_embeddings().weight)


def add_rows(model: Any, new_tokens: range) -> None:
    """Spare rows are used first, and the model grows only if there are too few."""
    if new_tokens.stop > token_count(model):
        with fixed_randomness():  # Under LoRA the rows are made again at each start, and must be the same.
            model.resize_token_embeddings(new_tokens.stop, mean_resizing=False)
    for table in _tables(model):
        _start_at_the_mean(table.detach(), new_tokens)


def extend_stored_weights(weights: dict[str, Tensor], model: Any, stored_count: int, new_tokens: range) -> None:
    """Give the `weights` of an earlier stage, which had `stored_count` rows, the rows of this stage's new tokens."""
    tables = set(_tables(model))
    growth = (stored_count, token_count(model))
    for name, own in model.state_dict(keep_vars=True).items():
        stored = weights.get(name)
        if stored is None or stored.ndim != own.ndim:
            continue
        changed_sizes = {(was, now) for was, now in zip(stored.shape, own.shape, strict=True) if was != now}
        if changed_sizes == {growth}:
            weights[name] = own.detach().clone()
            weights[name][tuple(slice(size) for size in stored.shape)] = stored
        if own in tables and weights[name].shape == own.shape:
            _start_at_the_mean(weights[name], new_tokens)


@torch.no_grad()
def untrained_among(model: Any, tokens: Collection[int]) -> list[int]:
    """The tokens whose row is nearly zero, or nearly another token's. While it is frozen, they cannot be told apart."""
    asked = torch.tensor(sorted(token for token in tokens if token < token_count(model)), dtype=torch.long)
    untrained: set[int] = set()
    for weight in _tables(model):
        if weight.ndim == 2 and len(asked):
            table = computed(weight)
            lengths = torch.linalg.vector_norm(table, dim=1)
            # The nearest row is the token's own.
            to_another = torch.cdist(table[asked], table).topk(2, largest=False).values[:, 1]
            is_untrained = torch.minimum(lengths[asked], to_another) < UNTRAINED_DISTANCE * lengths.median()
            untrained.update(asked[is_untrained].tolist())
    return sorted(untrained)


def _tables(model: Any) -> list[nn.Parameter]:
    """What has a row for each token: the embedding, the head unless it is tied, and any bias of the head."""
    head = model.get_output_embeddings()
    tables = [model.get_input_embeddings().weight, getattr(head, "weight", None), getattr(head, "bias", None)]
    return list(dict.fromkeys(table for table in tables if table is not None))


def _start_at_the_mean(table: Tensor, new_tokens: range) -> None:
    """A new token's logit is then the mean of the old ones, so it takes almost no probability from them."""
    table[new_tokens.start : new_tokens.stop] = table[: new_tokens.start].mean(0)


# Fitting the model and the tokenizer


def lacks_a_tokenizer(config: LanguageModelConfig, mode: RunMode) -> bool:
    """Whether this is a plan from a folder without one. A BPE of the data then stands in for it."""
    folder = Path(config.model.name)
    has_one = not folder.exists() or any(folder.glob("tokenizer*")) or any(folder.glob("vocab*"))
    return mode.machine.is_planned and config.data.tokenizer == "auto" and not has_one


class Vocabulary:
    def __init__(
        self,
        config: LanguageModelConfig,
        inputs: ModelInputs,
        model_config: TransformersConfig,
        stored: ModelRecord,
    ) -> None:
        self._config = config
        self._inputs = inputs
        self._tokenizer = inputs.tokenizer
        self._model_config = model_config
        self._stored = stored
        self._revision = config.model.revision
        self._folder = inputs.mode.stored
        self._is_a_new_stage = self._folder is None or inputs.mode.is_a_new_run
        self._has_other_tokenizer = config.data.tokenizer not in ("auto", config.model.name)
        self._rows_before = stored.token_limit or model_config.vocab_size  # Before this command adds any.

    def match(self, pretrained: bool) -> None:
        """Fresh weights are made to suit the tokenizer. Pretrained ones need a tokenizer that suits them."""
        too_large = self._tokenizer.size > self._model_config.vocab_size
        if self._folder is not None:
            if too_large and self._tokenizer.kind != "subword":  # A new stage has added characters.
                self._model_config.adopt_vocabulary(self._tokenizer)
        elif lacks_a_tokenizer(self._config, self._inputs.mode):
            return
        elif pretrained:
            self._refuse_a_foreign_tokenizer()
        elif too_large or self._has_other_tokenizer:
            if self._tokenizer.size != self._model_config.vocab_size:
                log.warning(
                    f"{self._config.model.name} starts from scratch, so it is built for the tokenizer's "
                    f"{self._tokenizer.size:,} tokens, and not for the {self._model_config.vocab_size:,} of its config."
                )
            self._model_config.adopt_vocabulary(self._tokenizer)

    def add_new_tokens(self, model: Any) -> int | None:
        """Give the model the rows that this stage and earlier ones added, and return the first of them."""
        first = self._stored.first_new_token
        if first is None and self._added_now:
            first = self._added_now.start
        if first is not None:
            add_rows(model, range(first, self._tokenizer.size))
        return first

    def extend_weights(self, model: Any, weights: dict[str, Tensor]) -> None:
        if self._added_now:
            extend_stored_weights(weights, model, self._rows_before, self._added_now)

    def learnt_tokens(self, model: Any, first_new_token: int | None, has_values: bool) -> list[int]:
        """The tokens whose rows train under LoRA. They are decided when a stage begins, and then kept.

        `has_values` says that the model has its frozen weights already.
        """
        learnt = set(self._stored.learnt_tokens)
        if not self._is_a_new_stage:
            return sorted(learnt)
        learnt.update(self._tokenizer.new_ids)  # The tokenizer may have had some of them already.
        if first_new_token is not None:
            learnt.update(range(first_new_token, self._tokenizer.size))
        mode = self._inputs.mode
        if not mode.training or mode.machine.is_planned or self._head_learns(model):
            return sorted(learnt)
        if not has_values:  # Any of them may be untrained.
            learnt.update(self._inputs.trained_markers)
        else:
            untrained = untrained_among(model, set(self._inputs.trained_markers) - learnt)
            if untrained:
                log.info(
                    "%s never learnt %s, and LoRA cannot teach a token whose row is frozen. So such rows train too.",
                    self._config.model.name,
                    self._shown(untrained),
                )
            learnt.update(untrained)
        return sorted(learnt)

    @cached_property
    def _added_now(self) -> range:
        """The tokens that this command adds to trained weights, and any before them for which there was no row."""
        if not self._is_a_new_stage or not self._tokenizer.new_ids:
            return range(0)
        if self._folder is not None:
            known = load_tokenizer(self._folder, self._config.trust_code).size
        elif self._config.model.has_weights:
            known = max(self._own_vocabulary.values(), default=-1) + 1
        else:
            return range(0)  # All rows are fresh.
        unknown = [token for token in self._tokenizer.new_ids if token >= min(known, self._rows_before)]
        if not unknown:
            return range(0)
        return range(min(*unknown, self._rows_before), self._tokenizer.size)

    @cached_property
    def _own_vocabulary(self) -> dict[str, int]:
        """The vocabulary of the tokenizer which comes with the model. It is empty if none does."""
        try:
            own = pretrained_tokenizer(self._config.model.name, "--model.name", self._config.trust_code, self._revision)
        except UsageError:
            return {}
        return {} if has_only_markers(own) else own.get_vocab()

    def _refuse_a_foreign_tokenizer(self) -> None:
        """Ids past the model's rows are no proof of one: makers add markers, as for images, that the model lacks."""
        tokenizer = self._tokenizer
        name = self._config.model.name
        rows = self._model_config.vocab_size
        if isinstance(tokenizer, SubwordTokenizer):
            past_the_rows = set(range(rows, tokenizer.size)) - set(tokenizer.inner.get_added_vocab().values())
            allowed = 0 if self._has_other_tokenizer else FEW_TOKENS
            if len(past_the_rows) <= allowed:
                self._refuse_other_ids(tokenizer)
                return
        raise UsageError(
            f"{name} was trained with {rows:,} tokens, and this tokenizer has {tokenizer.size:,} {tokenizer.kind}s. "
            "Use the model's own, or add --model.no-pretrained."
        )

    def _refuse_other_ids(self, tokenizer: SubwordTokenizer) -> None:
        if not self._has_other_tokenizer:
            return
        vocabulary = tokenizer.inner.get_vocab()
        own = self._own_vocabulary
        moved = sum(vocabulary.get(token) != index for token, index in own.items())
        if moved > FEW_TOKENS:
            raise UsageError(
                f"--data.tokenizer {self._config.data.tokenizer} lacks {moved:,} of the {len(own):,} tokens that "
                f"{self._config.model.name} was trained with, or numbers them otherwise. "
                "Use the model's own, or add --model.no-pretrained."
            )

    def _head_learns(self, model: Any) -> bool:
        """Whether the head has an adapter or trains in full, either of which lets each token have its own logit."""
        head = model.get_output_embeddings()
        asked = self._config.model
        for name, module in model.named_modules():
            if module is head and is_named(name, asked.lora_targets):
                return True
            if is_named(name, asked.trained_modules) and any(weight is head.weight for weight in module.parameters()):
                return True
        return False

    def _shown(self, tokens: list[int]) -> str:
        shown = " ".join(self._tokenizer.decode([token]) for token in tokens[:TOKENS_SHOWN])
        return shown if len(tokens) <= TOKENS_SHOWN else f"{shown} and {len(tokens) - TOKENS_SHOWN} more"
