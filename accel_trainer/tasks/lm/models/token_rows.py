"""Training a few tokens' rows of a frozen embedding and head."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MODULE_NAME = "token_rows"


class RowChanges(nn.Embedding):
    """What is added to the rows of `tokens` in a frozen `table`. As an embedding, it is left alone by Muon."""

    tokens: Tensor  # (learnt tokens,)
    places: Tensor  # (vocabulary,): each token's row in here, or one past the last.

    def __init__(self, tokens: Sequence[int], table: Tensor) -> None:
        vocabulary, width = table.shape
        super().__init__(len(tokens), width, _weight=torch.full((len(tokens), width), 0.0))
        places = torch.full((vocabulary,), len(tokens))
        places[list(tokens)] = torch.arange(len(tokens))
        self.register_buffer("tokens", torch.tensor(tokens), persistent=False)
        self.register_buffer("places", places, persistent=False)

    def added_to(self, table: Tensor) -> Tensor:
        return table.to(self.weight.dtype).index_add(0, self.tokens, self.weight)

    def after_embedding(self, embedding: nn.Module, inputs: tuple[Tensor, ...], vectors: Tensor) -> Tensor:
        with_a_zero_row = F.pad(self.weight, (0, 0, 0, 1))
        scale = getattr(embedding, "embed_scale", 1.0)  # Some embeddings, such as Gemma's, scale what they look up.
        return vectors + scale * F.embedding(self.places[inputs[0]], with_a_zero_row)

    def after_head(self, head: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
        return outputs.index_add(-1, self.tokens, F.linear(inputs[0], self.weight).to(outputs.dtype))


class TokenRows:
    """Adds the changes to `model`. An `embedding` or `head` that trains in full needs none. Tied ones share them."""

    def __init__(self, model: Any, embedding: Any, head: Any, tokens: Sequence[int]) -> None:
        self.tokens = list(tokens)
        self._model = model
        self.changes: dict[Any, RowChanges] = {}  # By the layer that they change.
        self._hooks = []
        self._by_name: dict[str, RowChanges] = {}
        if tokens and not embedding.weight.requires_grad:
            self._by_name["embedding"] = self.changes[embedding] = RowChanges(tokens, embedding.weight)
            self._hooks.append(embedding.register_forward_hook(self.changes[embedding].after_embedding))
        if tokens and not head.weight.requires_grad:
            if head.weight is embedding.weight:
                self.changes[head] = self.changes[embedding]
            else:
                self._by_name["head"] = self.changes[head] = RowChanges(tokens, head.weight)
            self._hooks.append(head.register_forward_hook(self.changes[head].after_head))
        if self._by_name:
            model.add_module(MODULE_NAME, nn.ModuleDict(self._by_name))

    def extend_stored_weights(self, weights: dict[str, Tensor], stored_tokens: list[int]) -> None:
        """An earlier stage learnt `stored_tokens`, which are among ours. The others begin unchanged."""
        for name, changes in self._by_name.items():
            key = f"{MODULE_NAME}.{name}.weight"
            extended = torch.zeros_like(changes.weight)
            if key in weights:
                extended[changes.places[stored_tokens]] = weights[key]
            weights[key] = extended

    @torch.no_grad()
    def merge(self) -> None:
        """Add the changes into the tables, and take them out of the model."""
        for hook in self._hooks:
            hook.remove()
        by_table = {layer.weight: changes for layer, changes in self.changes.items()}  # A tied one only once.
        for table, changes in by_table.items():
            table.index_add_(0, changes.tokens, changes.weight)
        if self._by_name:
            delattr(self._model, MODULE_NAME)
