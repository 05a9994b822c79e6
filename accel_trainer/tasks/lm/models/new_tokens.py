"""Rows for the tokens that a transformers model was not trained with, and finding those that it never learnt."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from accel_trainer import computed
from accel_trainer.tasks.lm.models.causality import fixed_randomness

# Of a row's distance from zero or from another row, as a share of the usual length of a row. In SmolLM2-135M the
# unused markers are within 0.03 of each other, and ordinary tokens over 0.3 apart.
UNTRAINED_DISTANCE = 0.05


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
    """Those whose row is nearly zero, or nearly another token's. While it is frozen, they cannot be told apart."""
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
