"""The adapter of the built-in decoder."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from accel_trainer import ParameterGroup, deferred_weights
from accel_trainer.tasks.lm.config import DecoderConfig
from accel_trainer.tasks.lm.data.packing import TextBatch
from accel_trainer.tasks.lm.generation.decoding import DecoderDecoding, Decoding
from accel_trainer.tasks.lm.models.adapter import ModelAdapter, ModelLosses, once_built, packing_arguments
from accel_trainer.tasks.lm.models.attention import quickest_attention
from accel_trainer.tasks.lm.models.decoder import Attention, Decoder, ShortConvolution
from accel_trainer.tasks.lm.models.fused_head.loss import Score
from accel_trainer.tasks.lm.models.size import Flops, require_room
from accel_trainer.tasks.lm.serving.export.arguments import parse_export_arguments
from accel_trainer.tasks.lm.serving.export.decoder_format import DecoderFormat
from accel_trainer.tasks.lm.serving.export.exporter import Exporter

CONVOLUTION_LR_SCALE = 3.0


class DecoderAdapter(ModelAdapter):
    _flops: Flops | None = None

    def build(self) -> nn.Module:
        vocab_size = self.inputs.tokenizer.size
        sizes = self.config.model
        mode = self.inputs.mode
        parameters = _about_how_many_parameters(sizes, vocab_size)
        require_room(self.config, mode, parameters)
        is_drawn = not mode.resuming and not mode.machine.is_planned
        with deferred_weights(is_drawn) if mode.machine.defers(parameters) else nullcontext():
            model = Decoder(sizes, vocab_size, self.inputs.context)
        model.packed_attention = partial(quickest_attention, head_width=sizes.width // sizes.heads)
        attention_width = sum(module.out.in_features for module in model.modules() if isinstance(module, Attention))
        self._flops = Flops.of(model, model.head, attention_width)
        return model

    def losses(self, model: nn.Module, batch: TextBatch) -> ModelLosses:
        output = model(batch["input_ids"], batch["targets"], **packing_arguments(batch))
        return ModelLosses(output["loss"])

    def scores(self, model: nn.Module, batch: TextBatch, score: Score) -> Tensor:
        return model(batch["input_ids"], batch["targets"], score=score, **packing_arguments(batch))["scores"]

    def decoding(self, model: nn.Module, context: int, length: int) -> Decoding:
        return DecoderDecoding(model, context)

    def may_pack(self) -> bool:
        return self.config.data.pack

    def flops(self, batch: TextBatch) -> float:
        return once_built(self._flops).for_batch(batch)

    def parameter_groups(self, model: nn.Module, usual: list[ParameterGroup]) -> list[ParameterGroup]:
        return with_taps_apart(model, super().parameter_groups(model, usual))

    def export(self, model: nn.Module, folder: Path, argv: list[str]) -> None:
        arguments = parse_export_arguments(argv, has_lora=False)
        assert self.stored is not None
        tokenizer = self.inputs.tokenizer
        form = DecoderFormat(self.config.model, tokenizer.size, self.inputs.context, tokenizer.stop)
        exporter = Exporter(form, arguments, None, self.inputs, self.stored, tokenizer.size, markers=tokenizer.stop)
        exporter.export(model, folder)


def _about_how_many_parameters(sizes: DecoderConfig, vocab_size: int) -> int:
    attending = sizes.layers - min(sizes.local_layers, sizes.layers - 1)
    square_matrices = 4 * attending + 3 * sizes.mlp_ratio * sizes.layers
    return round(square_matrices * sizes.width**2) + (2 * vocab_size + sizes.bigrams) * sizes.width


def with_taps_apart(model: nn.Module, groups: list[ParameterGroup]) -> list[ParameterGroup]:
    """The short convolutions' taps stand in for the norms' gains, so they get a group with no weight decay."""
    taps = {module.taps for module in model.modules() if isinstance(module, ShortConvolution)}
    others = [
        replace(group, parameters=[parameter for parameter in group.parameters if parameter not in taps])
        for group in groups
    ]
    taps_in_order = [parameter for parameter in model.parameters() if parameter in taps]
    return [*others, ParameterGroup(taps_in_order, decay=False, lr_scale=CONVOLUTION_LR_SCALE)]
