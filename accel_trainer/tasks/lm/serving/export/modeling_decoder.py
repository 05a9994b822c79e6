"""The built-in decoder as a transformers model. An export holds this file, after the source of `Decoder` itself."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from accel_trainer.tasks.lm.models.decoder import Decoder


class AccelDecoderConfig(PreTrainedConfig):
    model_type = "accel_decoder"

    def __init__(
        self,
        sizes: dict[str, Any] | None = None,
        vocab_size: int = 256,
        max_position_embeddings: int = 64,
        **options: Any,
    ) -> None:
        self.sizes = sizes or {}
        self.vocab_size = vocab_size
        self.max_position_embeddings = max_position_embeddings
        super().__init__(**options)


class AccelDecoderForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    config_class = AccelDecoderConfig
    base_model_prefix = "decoder"

    def __init__(self, config: AccelDecoderConfig) -> None:
        super().__init__(config)
        sizes: Any = SimpleNamespace(**config.sizes)
        self.decoder = Decoder(sizes, config.vocab_size, config.max_position_embeddings)
        # They are stored with the weights, since transformers leaves empty any buffer that it does not load.
        for name, table in list(self.decoder.named_buffers(recurse=False)):
            self.decoder.register_buffer(name, table, persistent=True)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """The decoder has done that."""

    def get_input_embeddings(self) -> nn.Module:
        return self.decoder.embedding

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **unused: Any,
    ) -> CausalLMOutput:
        """All are (batch, time). Padding may be on either side. `labels` is a copy of the input, with -100 for none."""
        if input_ids.shape[1] > self.config.max_position_embeddings:
            raise ValueError(f"This model takes up to {self.config.max_position_embeddings} tokens.")
        position_ids = None
        if attention_mask is not None:  # A token looks back as far as its position, and so not into the padding.
            position_ids = (attention_mask.cumsum(1) - 1).clamp(min=0)
        logits = self.decoder(input_ids, position_ids=position_ids)["logits"]
        loss: Any = None
        if labels is not None:
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        return CausalLMOutput(loss=loss, logits=logits)

    def prepare_inputs_for_generation(  # type: ignore[override]
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **unused: Any
    ) -> dict[str, Any]:
        """There is no cache: each step reads the latest tokens again, as many as the model takes."""
        if attention_mask is None:
            attention_mask = torch.ones_like(input_ids)
        context = self.config.max_position_embeddings
        return {"input_ids": input_ids[:, -context:], "attention_mask": attention_mask[:, -context:]}

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False
