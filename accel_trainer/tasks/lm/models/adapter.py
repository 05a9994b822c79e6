"""All that the task and its objectives need of a model, whichever kind it is."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from accel_trainer import ParameterGroup, RunMode, UsageError
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.data.packing import SequenceBatch, TextBatch
from accel_trainer.tasks.lm.generation.decoding import Decoding
from accel_trainer.tasks.lm.models.fused_head.loss import Score, ScoredHead
from accel_trainer.tasks.lm.readers.fields import Kind
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer

T = TypeVar("T")

SHORT_CONTEXT = 64
LONG_CONTEXT = 512


class ModelInputs(Protocol):
    """What the model is to read. It is worked out when first asked for, from the data and the adapter's own limits."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def context(self) -> int: ...

    @property
    def data_kind(self) -> Kind: ...

    @property
    def mode(self) -> RunMode: ...

    @property
    def trained_markers(self) -> Collection[int]:
        """The special and added tokens that the training data has as targets. Ask only in training."""

    def exported_tokenizer(self) -> Any:
        """transformers' tokenizer, with a chat template that writes prompts as they were in training."""


class ModelLosses(NamedTuple):
    cross_entropy: Tensor  # The mean over the batch's targets.
    router: Tensor | None = None  # A mixture of experts' balancing loss, in training.


class ModelAdapter(ABC):
    """One kind of model. A subclass writes `build`, `losses` and `decoding`, and keeps slow work out of __init__."""

    #: The default context on running text and documents.
    text_context: ClassVar[int] = SHORT_CONTEXT
    #: Whether training may go on from stored weights under another --model.name.
    may_be_renamed: ClassVar[bool] = False

    def __init__(self, config: LanguageModelConfig, stored: Path | None, inputs: ModelInputs) -> None:
        """`stored` is the folder with the weights and assets that the run starts from, if any."""
        self.config = config
        self.stored = stored
        self.inputs = inputs

    # What the tokenizer and the context follow from. These may not ask for `inputs`.

    def tokenizer_name(self) -> str | None:
        """The hub name or folder of the tokenizer that comes with the model, if one does."""
        return None

    def max_positions(self) -> int | None:
        return None

    def token_limit(self) -> int | None:
        """How many of the tokenizer's own tokens the model has, if it may lack some. Data that uses more is refused."""
        return None

    @property
    def first_adapter(self) -> str | None:
        """If --model.name is a peft adapter, a digest of its weights when the run began."""
        return None

    # Before the model is built

    def row_length(self) -> int:
        """The most inputs in a row of a batch."""
        return self.inputs.context

    def default_lr(self) -> float:
        return self.config.usual_lr

    @abstractmethod
    def build(self) -> nn.Module:
        """The model. What the adapter learns from it and keeps, it reads back through `once_built`."""

    # After the model is built

    @abstractmethod
    def losses(self, model: nn.Module, batch: TextBatch) -> ModelLosses:
        """Call `model` once. It may be wrapped for DDP, or compiled."""

    @abstractmethod
    def decoding(self, model: nn.Module, context: int, length: int) -> Decoding:
        """What feeds the model texts that grow to `length`, of which it may see the last `context` tokens."""

    def scores(self, model: nn.Module, batch: TextBatch, score: Score) -> Tensor:
        """What `score` makes of the output layer at the targets that count, within one call of `model`."""
        raise UsageError(
            f"--model.name {self.config.model.name} gives only a mean loss, so answers cannot be compared."
        )

    def target_log_probs(self, model: nn.Module, batch: TextBatch) -> Tensor:
        """The log-probability of each target that counts, (targets,), from one call of `model`."""
        return self.scores(model, batch, ScoredHead.log_probs)

    def sequence_log_probs(self, model: nn.Module, batch: SequenceBatch) -> Tensor:
        """The sum of the targets' log-probabilities in each example, (examples,)."""
        log_probs = self.target_log_probs(model, batch)
        return log_probs.new_zeros(len(batch["lengths"])).index_add(0, batch["owners"], log_probs)

    def extend_weights(self, model: nn.Module, weights: dict[str, Tensor], earlier_size: int) -> None:
        """Make stored `weights`, whose tokenizer had `earlier_size` tokens, fit the tokens that this stage adds.

        Each weight with a row for every token is lengthened with the last rows of the model's own.
        """
        size = self.inputs.tokenizer.size
        if size <= earlier_size:
            return
        for name, fresh in model.state_dict().items():
            row_shape = fresh.shape[1:]
            if name in weights and weights[name].shape == (earlier_size, *row_shape) and len(fresh) == size:
                weights[name] = torch.cat([weights[name], fresh[earlier_size:]])

    def may_pack(self) -> bool:
        """Whether a row may hold several examples. The model must then keep them apart, by `position_ids`."""
        return False

    def may_share_prompts(self, length: int) -> bool:
        """Whether `scores` takes a batch with `shared_prompts`, in which a prompt and a reply have that many tokens."""
        return False

    def cache_bytes_per_token(self) -> int:
        """About how much generating keeps for each token; 0 if that is not known."""
        return 0

    def compiles_by_block(self) -> bool:
        return False

    def settled_flags(self) -> dict[str, Any]:
        """What those --model flags came to that were left to the adapter."""
        return {}

    def router_weight(self) -> float:
        """How much `ModelLosses.router` counts in what is trained on."""
        return 0.0

    def flops(self, batch: TextBatch) -> float:
        """The FLOPs of the forward and backward pass; 0 if they are not known."""
        return 0.0

    def parameter_groups(self, model: nn.Module, usual: list[ParameterGroup]) -> list[ParameterGroup]:
        """The `usual` groups are Task's. Stacked experts are not one matrix, so Muon must not take them."""
        hidden, other, vectors = usual
        matrices = [parameter for parameter in hidden.parameters if parameter.ndim == 2]
        stacks = [parameter for parameter in hidden.parameters if parameter.ndim > 2]
        return [replace(hidden, parameters=matrices), replace(other, parameters=other.parameters + stacks), vectors]

    def end_tokens(self) -> Collection[int]:
        """The tokens that end a response, besides the tokenizer's."""
        return ()

    def assets(self) -> dict[str, bytes]:
        """Files to store beside the weights, by name."""
        return {}

    def export(self, model: nn.Module, folder: Path, argv: list[str]) -> None:
        """`model` may be of no use afterwards."""
        raise UsageError(
            "Only transformers models and the built-in decoder are exported. "
            "This one's weights are in best/model.safetensors."
        )


def once_built(finding: T | None) -> T:
    """Something that an adapter's `build` finds out, and that is None until then."""
    if finding is None:
        raise RuntimeError("This is known only once the model has been built. Call build_model first.")
    return finding


def packing_arguments(batch: TextBatch) -> dict[str, Tensor]:
    """The optional parts of a batch, as keyword arguments for a model that takes them."""
    arguments = {}
    if "position_ids" in batch:
        arguments["position_ids"] = batch["position_ids"]
    if "scored" in batch:
        arguments["scored"] = batch["scored"]
    return arguments
