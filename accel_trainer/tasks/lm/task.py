"""The language-modelling task."""

import argparse
import json
import logging
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from accel_trainer import (
    Dataset,
    Evaluator,
    Exhibits,
    Highlights,
    Loss,
    Moment,
    ParameterGroup,
    Progress,
    Split,
    Task,
    UsageError,
    build_user_model,
    printable,
    read_json,
)
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.data.corpus import Corpus
from accel_trainer.tasks.lm.data.packing import IGNORED, UNKNOWN, Packer, TextBatch
from accel_trainer.tasks.lm.data.stream import TextStream
from accel_trainer.tasks.lm.data.windows import Examples
from accel_trainer.tasks.lm.generate import Sampling, parse_request
from accel_trainer.tasks.lm.models import own_model
from accel_trainer.tasks.lm.models.decoder import Decoder, ShortConvolution
from accel_trainer.tasks.lm.models.flops import Flops
from accel_trainer.tasks.lm.models.pretrained import TransformersModel
from accel_trainer.tasks.lm.objectives.next_token import TextEvaluator
from accel_trainer.tasks.lm.prompts import Prompter
from accel_trainer.tasks.lm.tokenizers.subwords import load_tokenizer
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

FORMAT_FILE = "format.json"
CONVOLUTION_LR_SCALE = 3.0
SHORT_CONTEXT, LONG_CONTEXT = 64, 512


class LanguageModelTask(Task[LanguageModelConfig]):
    name = "lm"
    unit = "tokens"
    weight_decay = 0.06
    highlights = Highlights(texts={"sample": "Sample from the best weights"})

    def __init__(self, config: LanguageModelConfig) -> None:
        super().__init__(config)
        self._training = True
        self._stored: Path | None = None
        self._stored_tokenizer: Tokenizer | None = None
        self._other_text: str | None = None

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus(self.config, self._training, self._other_text)

    @cached_property
    def transformers(self) -> TransformersModel | None:
        return TransformersModel(self.config, self._stored) if self.config.model.kind == "transformers" else None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self._stored_tokenizer is not None and not self._training:
            return self._stored_tokenizer
        return self.corpus.make_tokenizer(self._stored_tokenizer)

    @cached_property
    def _format(self) -> dict[str, Any]:
        """The `kind` of data that the model is trained on, and its `context`."""
        asked, limit = self.config.data.context, self.transformers and self.transformers.max_positions
        if asked and limit and asked > limit:
            raise UsageError(f"--data.context {asked} is more than the {limit} positions of {self.config.model.name}.")
        if self._stored is not None and not self._training:
            return read_json(self._stored / FORMAT_FILE) | ({"context": asked} if asked else {})
        long = self.transformers is not None or self.corpus.kind in ("pairs", "chats")
        usual = LONG_CONTEXT if long else SHORT_CONTEXT
        return {"kind": self.corpus.kind, "context": asked or min(usual, limit or usual)}

    @property
    def context(self) -> int:
        return self._format["context"]

    @cached_property
    def _packer(self) -> Packer:
        length = self.context - (not self._shifted_labels)
        return Packer(length, filler=int(self.tokenizer.encode(" ").max(initial=0)))

    @cached_property
    def _datasets(self) -> dict[Split, Any]:
        packer = self._packer  # First, so that a wrong model's name is not reported as a missing tokenizer.
        return self.corpus.datasets(self.tokenizer, packer)

    def dataset(self, split: Split) -> Dataset | None:
        return self._datasets.get(split)

    @cached_property
    def _shifted_labels(self) -> bool:
        model = self.config.model
        if model.kind != "own":
            return True
        shifted = model.labels == "shifted"
        if model.labels == "auto":
            shifted = own_model.expects_shifted_labels(self._own_model(), self.tokenizer.size, self.context)
            log.info(
                "The model is given %s as labels.", "the next tokens" if shifted else "its input, which it shifts,"
            )
        if not shifted and self.context < 2:
            raise UsageError("--data.context must be at least 2 for a model that shifts its labels.")
        return shifted

    def _own_model(self) -> nn.Module:
        return build_user_model(self.config.model.name, vocab_size=self.tokenizer.size, context=self.context)

    def build_model(self) -> nn.Module:
        config = self.config
        if config.model.kind == "own":
            self._call = own_model.caller(model := self._own_model())
            return model
        if self.transformers is None:
            model = Decoder(config.model, self.tokenizer.size, self.context, config.activation_checkpointing)
        else:
            model = self.transformers.build(self.tokenizer)
        self._flops = Flops.of(model, self.transformers and self.transformers.text)
        self._packer.packs = config.data.pack and (self.transformers is None or self.transformers.packs)
        if config.data.pack and not self._packer.packs and self._format["kind"] != "text":
            log.info("%s cannot keep the examples in a row apart, so they are padded.", config.model.name)
        return model

    def loss(self, model: nn.Module, batch: TextBatch, progress: Progress) -> Loss:
        count = (batch["targets"] != IGNORED).sum()
        if self.config.model.kind == "own":
            inputs = own_model.arguments(batch, self._shifted_labels, self._packer.filler)
            return Loss(own_model.mean_loss(self._call(model, *inputs)) * count, count)
        packing = {name: batch.get(name) for name in ("position_ids", "scored") if name in batch}
        if self.transformers is None:
            output = model(batch["input_ids"], batch["targets"], **packing)
        else:
            output = model(batch["input_ids"], targets=batch["targets"], **packing)
        loss = Loss(output["loss"] * count, count, flops=self._flops(batch))
        if self.transformers is not None and "router_loss" in output:
            loss.parts = {"cross_entropy": loss.total, "router_loss": output["router_loss"] * count}
            loss.total = loss.total + self.transformers.router_weight * loss.parts["router_loss"]
        return loss

    def training_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """`loss` is always the cross-entropy, as it is in validation: that part comes later, and takes its place."""
        return {name.replace("cross_entropy", "loss"): value for name, value in means.items()}

    def parameter_groups(self, model: nn.Module) -> list[ParameterGroup]:
        taps = {module.taps for module in model.modules() if isinstance(module, ShortConvolution)}
        groups = hidden, other, _ = super().parameter_groups(model)
        other.parameters += [p for p in hidden.parameters if p.ndim > 2]  # Stacked experts are not one matrix.
        hidden.parameters = [p for p in hidden.parameters if p.ndim == 2]
        for group in groups:
            group.parameters = [parameter for parameter in group.parameters if parameter not in taps]
        # The taps stand in for the norms' gains, so they get no weight decay.
        ordered = [parameter for parameter in model.parameters() if parameter in taps]
        return [*groups, ParameterGroup(ordered, decay=False, lr_scale=CONVOLUTION_LR_SCALE)]

    def default_lr(self) -> float:
        model, name = self.config.model, self.config.optim.name
        if model.has_weights:
            return {"muon": 2e-4, "sgd": 1e-3}.get(name, 5e-5) * (6 if model.lora_rank else 1)
        return 0.004 if name in ("adam", "adamw") and model.kind == "decoder" else super().default_lr()

    def evaluator(self, split: Split, progress: Progress) -> Evaluator:
        return TextEvaluator(partial(self.loss, progress=progress), self.tokenizer.byte_lengths)

    def eval_batch_size(self, micro_batch_size: int) -> int:
        return 2 * micro_batch_size

    def identity(self) -> dict[str, Any]:
        data = {**self.corpus.digests, "context": self.context, "tokenizer": self.config.data.tokenizer}
        return {"data": data, "model": asdict(self.config.model)}

    @property
    def _stream(self) -> TextStream | None:
        return data if isinstance(data := self.dataset("train"), TextStream) else None

    def state_dict(self) -> dict[str, Any]:
        return {} if self._stream is None else self._stream.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._stream is not None:
            self._stream.load_state_dict(state)

    def assets(self) -> dict[str, bytes]:
        model = self.transformers.files() if self.transformers else {}
        return {**self.tokenizer.files(), **model, FORMAT_FILE: json.dumps(self._format).encode()}

    def load_assets(self, folder: Path, training: bool) -> None:
        self._stored, self._training = folder, training
        before = read_json(folder / "config.json")
        self._stored_tokenizer = load_tokenizer(folder, self.config.trust_code)
        was, asked = before["data"]["tokenizer"], self.config.data.tokenizer
        if asked not in ("auto", was, self._stored_tokenizer.kind):
            raise UsageError(f"{folder} was trained with --data.tokenizer {was}, not {asked}.")
        if training and (was := before["model"]["name"]) != self.config.model.name and self.config.model.kind != "own":
            raise UsageError(f"{folder} was trained with --model.name {was}, not {self.config.model.name}.")

    def load_weights(self, model: nn.Module, weights: dict[str, Tensor]) -> None:
        """Characters that the earlier stage never saw get fresh rows."""
        old, new = (self._stored_tokenizer or self.tokenizer).size, self.tokenizer.size
        for name, fresh in model.state_dict().items():
            stored = weights.get(name)
            if old < new and stored is not None and stored.shape == (old, *fresh.shape[1:]) and len(fresh) == new:
                weights[name] = torch.cat([stored, fresh[old:]])
        super().load_weights(model, weights)

    def score_on(self, path: str) -> None:
        self._other_text = path

    def export(self, model: nn.Module, folder: Path, argv: list[str]) -> None:
        parser = argparse.ArgumentParser("accel-trainer export RUN --to DIR")
        parser.add_argument("--adapter", action="store_true", help="write LoRA as an adapter, and do not merge it")
        if self.transformers is None:
            raise UsageError("Only transformers models are exported. This one's weights are in best/model.safetensors.")
        self.transformers.export(model, self.tokenizer, folder, parser.parse_args(argv).adapter)

    def predict(self, model: nn.Module, argv: list[str]) -> None:
        prompt, sampling = parse_request(argv)
        print(printable(self._prompter.continued(model, self._prompter.encode(prompt), sampling)))

    def exhibits(self, model: nn.Module, moment: Moment) -> Exhibits:
        if moment == "start":
            self._prompts()  # So that one which cannot be used is refused now.
        return {"sample.txt": sample} if moment == "evaluation" and (sample := self._sample(model)) else {}

    def conclude(self, model: nn.Module, metrics: dict[str, float], folder: Path | None) -> dict[str, Any]:
        for note in self._stream.encoder.notes() if self._stream is not None else ():
            log.warning("Of what this start read: %s.", note)
        if sample := self._sample(model):
            log.info("Sample from the best weights:\n%s\n", sample)
        return {"sample": sample} if sample else {}

    @cached_property
    def _prompter(self) -> Prompter:
        ends = self.transformers.ends if self.transformers else ()
        return Prompter(self.tokenizer, self._format["kind"], self.config.data.separator, self.context, ends)

    def _prompts(self) -> list[list[int]]:
        if not self.config.sample.prompts and isinstance(val := self.dataset("val"), Examples):
            tokens, trained = val.example(0)
            return [[token for token in tokens[: trained.argmax()].tolist() if token != UNKNOWN]]
        return [self._prompter.encode(prompt) for prompt in self.config.sample.prompts or [""]]

    def _sample(self, model: nn.Module) -> str:
        config = self.config.sample
        tokens = config.tokens if config.tokens is not None else 48 if self.tokenizer.kind == "subword" else 300
        sampling = Sampling(tokens, config.temperature, seed=self.config.seed % 2**63)
        try:
            return "\n\n".join(
                self._prompter.continued(model, prompt, sampling) for prompt in self._prompts() if tokens
            )
        except Exception as error:  # A model that trains but cannot generate is no reason to lose the run.
            log.warning("No sample: %s", error)
            return ""
