"""LoRA through peft, with a few tokens' rows, and a state dict that holds only what trains."""

import importlib.util
import logging
import math
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer import UsageError, from_transformers, hide_frozen_weights, require_extra
from accel_trainer.hf.lora import add_updates_in_place
from accel_trainer.tasks.lm.config import DecoderConfig
from accel_trainer.tasks.lm.models.pretrained.frozen import held_like

log = logging.getLogger(__name__)


TOKEN_ROWS_MODULE = "token_rows"
ADAPTER = "default"  # peft's name for a model's only adapter.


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
    """Trains a few tokens' rows of a frozen embedding and head, by adding `RowChanges` to `model`.

    An `embedding` or `head` that trains in full needs none. Tied ones share them.
    """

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
            model.add_module(TOKEN_ROWS_MODULE, nn.ModuleDict(self._by_name))

    def extend_stored_weights(self, weights: dict[str, Tensor], stored_tokens: list[int]) -> None:
        """An earlier stage learnt `stored_tokens`, which are among ours. The others begin unchanged."""
        for name, changes in self._by_name.items():
            key = f"{TOKEN_ROWS_MODULE}.{name}.weight"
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
            delattr(self._model, TOKEN_ROWS_MODULE)


class LinearHead(NamedTuple):
    """An output layer as one matrix product, which is what the fused loss takes."""

    input: Tensor  # (batch, time, width)
    weight: Tensor  # (vocabulary, width)
    bias: Tensor | None


class Lora:
    """Puts adapters into `model`, which stays the module that is trained.

    Whole modules and tokens' rows train in the model's own tensors, and not in peft's copies of them. That keeps tied
    weights tied, and holds nothing twice.
    """

    def __init__(
        self, model: Any, config: DecoderConfig, learnt_tokens: Sequence[int], stores_base: bool = False
    ) -> None:
        """With `stores_base` the frozen weights stay in the state dict."""
        require_extra("--model.lora-rank", "lm", "peft")
        self._model = model
        self.config = config
        self._embedding = model.get_input_embeddings()
        self._head = model.get_output_embeddings()
        self._layer_names = _layer_names(model)
        self._trained_modules = _trained_modules(model, config.trained_modules)

        self._peft_model = self._add_adapters(whole_modules=self._trained_modules)
        add_updates_in_place(model, ADAPTER)
        for name in self._trained_modules:
            model.get_submodule(name).requires_grad_(True)
        self.token_rows = TokenRows(model, self._embedding, self._head, learnt_tokens)
        self._hooks = [] if stores_base else hide_frozen_weights(model)
        if config.dora and self._adapts_a_table:
            raise UsageError("--model.dora cannot adapt the embedding or the head. Use --model.trained-modules for it.")

    def unmatched_targets_message(self) -> str | None:
        """A message naming the targets that match no layer, if any. peft is content if any one target matches."""
        # It has taken out of these the targets that it found under another name, as it does with stacked experts.
        remaining = self._peft_model.peft_config[ADAPTER].target_modules
        adapted = self._peft_model.base_model.targeted_module_names
        targets = [target for target in self.config.lora_targets if target in remaining]
        unmatched = [target for target in targets if not any(is_named(name, [target]) for name in adapted)]
        if not unmatched:
            return None
        return (
            f"--model.lora-targets {' '.join(unmatched)}: no such layer is there to adapt, outside any that is "
            f"trained in full. Choose from {self._layer_names}."
        )

    def begin_as(self, earlier: dict[str, Tensor], earlier_scale: float) -> dict[str, Tensor]:
        """All that trains, such that it computes what adapters of no higher a rank and of that scale did."""
        weights = dict(self._model.state_dict())
        for name, value in earlier.items():
            own = weights.get(name)
            if own is not None and re.search(r"\.lora_(embedding_)?A\.", name):
                weights[name] = torch.cat([value, own[len(value) :]])
            elif own is not None and re.search(r"\.lora_(embedding_)?B\.", name):
                further = torch.zeros(len(value), own.shape[1] - value.shape[1])
                weights[name] = torch.cat([value * (earlier_scale / lora_scale(self.config)), further], 1)
            else:
                weights[name] = value
        return weights

    def take_over(self, name: str, earlier: dict[str, Tensor], earlier_scale: float) -> None:
        """Go on from the weights of the adapter with that name."""
        try:
            self._model.load_state_dict(self.begin_as(earlier, earlier_scale))
        except RuntimeError as error:
            reason = " ".join(str(error).split())[:200]
            raise UsageError(f"{name} does not fit its base. Check --model.base. {reason}") from None

    def linear_head(self, hidden: Tensor) -> LinearHead:
        """The head with all that trains in it. An adapter on it becomes further columns: W x + B a = [W B] [x a]."""
        weight = self._head.weight
        if self._head in self.token_rows.changes:
            weight = self.token_rows.changes[self._head].added_to(weight)
        adapted = self._model.get_output_embeddings()
        if adapted is not self._head and not adapted.disable_adapters:
            low_rank = adapted.lora_A[ADAPTER](adapted.lora_dropout[ADAPTER](hidden))
            hidden = torch.cat([hidden, adapted.scaling[ADAPTER] * low_rank], -1)
            weight = torch.cat([weight, adapted.lora_B[ADAPTER].weight], 1)
        return LinearHead(hidden, weight, self._head.bias)

    def merged(self) -> Any:
        """The plain model, with all that was learnt added into its weights. It cannot be undone."""
        self._merge_token_rows()
        if self._adapts_a_table and self._head.weight is self._embedding.weight:
            log.info("The embedding and the head were tied, and LoRA has made them differ, so both are written.")
            self._head.weight = nn.Parameter(self._head.weight.detach().clone())
            self._model.config.tie_word_embeddings = False
            self._model.config.get_text_config().tie_word_embeddings = False
        return self._peft_model.merge_and_unload()

    def as_peft_adapter(self) -> Any:
        """A model whose `save_pretrained` writes all that was learnt in peft's own terms. It cannot be undone."""
        trains_a_table = any(layer.weight.requires_grad for layer in (self._embedding, self._head))
        is_tied = self._head.weight is self._embedding.weight
        if self._adapts_a_table and (self.token_rows.changes or (trains_a_table and is_tied)):
            raise UsageError(
                "--adapter: peft cannot store an embedding or head that has an adapter and also trained rows. "
                "Leave --adapter out, to write the merged model."
            )
        self._merge_token_rows()
        if not self.token_rows.changes and not self._trained_modules:
            return self._peft_model

        adapters = {name: value for name, value in self._model.state_dict().items() if ".lora_" in name}
        self._peft_model.unload()
        names = {module: name for name, module in self._model.named_modules()}
        # A tied head trained with its embedding, or the other way round, and peft must be told of both.
        tables = [names[layer] for layer in (self._embedding, self._head) if layer.weight.requires_grad]
        whole = _outermost([*self._trained_modules, *tables])
        rows = {names[layer]: self.token_rows.tokens for layer in self.token_rows.changes}
        # peft starts its copies of these from the model's present values, which are the trained ones.
        peft_model = self._add_adapters(whole, modules_to_save=whole or None, trainable_token_indices=rows or None)
        self._model.load_state_dict(adapters, strict=False)
        return peft_model

    @property
    def _adapts_a_table(self) -> bool:
        model = self._model
        return model.get_input_embeddings() is not self._embedding or model.get_output_embeddings() is not self._head

    def _merge_token_rows(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.token_rows.merge()

    def _add_adapters(self, whole_modules: list[str], **options: Any) -> Any:
        """The layers in `whole_modules`, which train in full, get none."""
        config = self.config
        with from_transformers("--model.lora-rank", config.lora_rank):  # Which keeps these from fetching a kernel.
            import peft

            if importlib.util.find_spec("bitsandbytes"):  # peft would import it later.
                importlib.import_module("bitsandbytes")

        alpha: Any = _alpha_of(config)  # peft declares an int, and takes any number.
        excluded = [name for name, _ in self._model.named_modules() if _is_within(name, whole_modules)]
        settings = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=config.lora_rank,
            lora_alpha=alpha,
            lora_dropout=config.lora_dropout,
            use_rslora=config.rslora,
            use_dora=config.dora,
            target_modules=list(config.lora_targets) or "all-linear",
            exclude_modules=excluded or None,
            **options,
        )
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fan_in_fan_out")  # It sets that itself.
                warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # Ties are seen to in here.
                warnings.filterwarnings("ignore", "You have passed exclude_modules")  # It is no fault if none is hit.
                return peft.get_peft_model(self._model, settings)
        except ValueError as error:
            raise UsageError(
                f"LoRA cannot be added: {str(error)[:200]} Choose --model.lora-targets from {self._layer_names}."
            ) from None


def in_the_form_of(model: Any, plain: Any) -> dict[str, Tensor]:
    """A state dict for `model`, with or without adapters, under which it computes what the `plain` model does."""
    is_tied, was_tied = (m.get_output_embeddings().weight is m.get_input_embeddings().weight for m in (model, plain))
    if is_tied and not was_tied:
        raise UsageError(
            "The earlier stage's adapters made the embedding and the head differ, which this model ties. Write that "
            "run with `accel-trainer export RUN --to DIR`, and give DIR as --model.name."
        )
    values = plain.state_dict()
    weights = dict(model.state_dict())
    for name, own in weights.items():
        if (plain_name := name.replace(".base_layer.", ".")) in values:
            weights[name] = held_like(values[plain_name], own)
    for name in weights:
        layer, is_a_magnitude, _ = name.partition(".lora_magnitude_vector.")
        if is_a_magnitude:  # DoRA's begin as the lengths of the frozen rows.
            inputs = 0 if model.get_submodule(layer).fan_in_fan_out else 1
            weights[name] = torch.linalg.vector_norm(weights[f"{layer}.base_layer.weight"].float(), dim=inputs)
    return weights


def scale_of(rank: int, alpha: float, rslora: bool) -> float:
    """What B A is multiplied by."""
    return alpha / (math.sqrt(rank) if rslora else rank)


def lora_scale(config: DecoderConfig) -> float:
    return scale_of(config.lora_rank, _alpha_of(config), config.rslora)


def _alpha_of(config: DecoderConfig) -> float:
    return config.lora_alpha or 2 * config.lora_rank


def is_named(module_name: str, names: Iterable[str]) -> bool:
    """Whether the dotted name ends with one of `names`, in whole parts."""
    return any(f".{module_name}".endswith(f".{name}") for name in names)


def _layer_names(model: nn.Module) -> str:
    names = {name.split(".")[-1] for name, layer in model.named_modules() if hasattr(layer, "weight")}
    return ", ".join(sorted(names))


def _trained_modules(model: nn.Module, asked: Sequence[str]) -> list[str]:
    """The dotted names of the modules that --model.trained-modules means."""
    with_weights = [name for name, module in model.named_modules() if name and list(module.parameters())]
    for wanted in asked:
        if not any(is_named(name, [wanted]) for name in with_weights):
            last_parts = {name.split(".")[-1] for name in with_weights}
            choices = ", ".join(sorted(part for part in last_parts if not part.isdigit()))
            raise UsageError(f"--model.trained-modules {wanted}: the model has no such module. Choose from {choices}.")
    return _outermost([name for name in with_weights if is_named(name, asked)])


def _is_within(name: str, modules: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def _outermost(modules: list[str]) -> list[str]:
    """The modules, each once, without those that lie in another."""
    return [name for name in dict.fromkeys(modules) if not _is_within(name, set(modules) - {name})]
