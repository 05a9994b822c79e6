"""A small model that behaves as a large one does, for the probes."""

import copy
from typing import Any

from torch import nn

from accel_trainer import blocks_of

VOCABULARY = 256
MLP_WIDTH = 64
MLP_SETTINGS = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size", "ffn_dim", "n_inner")
TOKEN_SETTINGS = ("pad_token_id", "bos_token_id", "eos_token_id")


def miniature_config(model: Any) -> Any:
    """With the first layers, up to one of each kind. Attention keeps its sizes, which depend on each other."""
    config = copy.deepcopy(model.config)
    text = config.get_text_config()
    layers = text.num_hidden_layers
    kept = _layers_with_each_kind(model, text)
    for name, value in list(vars(text).items()):
        if isinstance(value, list) and len(value) == layers:
            setattr(text, name, value[:kept])
        elif name in MLP_SETTINGS and isinstance(value, int):
            setattr(text, name, min(value, MLP_WIDTH))
        elif name in TOKEN_SETTINGS and value is not None:
            setattr(text, name, 0)
    text.num_hidden_layers = kept
    text.vocab_size = min(text.vocab_size, VOCABULARY)
    return config


def _layers_with_each_kind(model: Any, text_config: Any) -> int:
    layers = text_config.num_hidden_layers
    blocks = list(blocks_of(model.get_decoder()))
    if len(blocks) != layers:
        return layers
    layer_types = getattr(text_config, "layer_types", None) or [None] * layers
    kinds = [(layer_type, _classes_in(block)) for layer_type, block in zip(layer_types, blocks, strict=True)]
    return 1 + max(kinds.index(kind) for kind in kinds)


def _classes_in(block: nn.Module) -> frozenset[type]:
    return frozenset(type(module) for module in block.modules())
