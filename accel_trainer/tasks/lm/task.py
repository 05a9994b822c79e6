"""The language-modelling task, which wires together the data, a tokenizer, a model's adapter and an objective."""

import json
import logging
from dataclasses import asdict, dataclass
from functools import cached_property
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
    read_json,
)
from accel_trainer.tasks.lm.config import LanguageModelConfig, ModelKind
from accel_trainer.tasks.lm.data.corpus import Corpus
from accel_trainer.tasks.lm.data.fields import Kind
from accel_trainer.tasks.lm.data.packing import Packer, TextBatch
from accel_trainer.tasks.lm.data.splits import Splits, make_splits
from accel_trainer.tasks.lm.data.stream import TextStream
from accel_trainer.tasks.lm.data.vocabulary import fitted_to, new_tokenizer
from accel_trainer.tasks.lm.models.adapter import LONG_CONTEXT, ModelAdapter
from accel_trainer.tasks.lm.models.builtin import DecoderAdapter
from accel_trainer.tasks.lm.models.own_model import OwnModelAdapter
from accel_trainer.tasks.lm.models.pretrained import TransformersAdapter
from accel_trainer.tasks.lm.objectives.next_token import NextTokenObjective
from accel_trainer.tasks.lm.objectives.objective import Objective
from accel_trainer.tasks.lm.predict import print_continuation
from accel_trainer.tasks.lm.prompts import Prompter
from accel_trainer.tasks.lm.samples import Sampler
from accel_trainer.tasks.lm.tokenizers.subwords import as_subwords, load_tokenizer
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

FORMAT_FILE = "format.json"
ADAPTERS: dict[ModelKind, type[ModelAdapter]] = {
    "decoder": DecoderAdapter,
    "transformers": TransformersAdapter,
    "own": OwnModelAdapter,
}


@dataclass(frozen=True)
class _Format:
    """What the model is trained on. It is stored as FORMAT_FILE, so that predicting needs no data."""

    kind: Kind
    context: int


class LanguageModelTask(Task[LanguageModelConfig]):
    name = "lm"
    unit = "tokens"
    weight_decay = 0.06
    scores_other_data = True
    highlights = Highlights(texts={"sample": "Sample from the best weights"})

    # The parts, each made when it is first needed

    @cached_property
    def adapter(self) -> ModelAdapter:
        return ADAPTERS[self.config.model.kind](self.config, self.run_mode.stored, inputs=self)

    @cached_property
    def objective(self) -> Objective:
        return NextTokenObjective(self.adapter, self.tokenizer)

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus(self.config.data, self.run_mode)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self._earlier_tokenizer
        if tokenizer is None:
            tokenizer = new_tokenizer(self.config, self.corpus, self.adapter.tokenizer_name())
        return fitted_to(self.corpus, tokenizer) if self.run_mode.training else tokenizer

    @property
    def context(self) -> int:
        return self._format.context

    @property
    def data_kind(self) -> Kind:
        return self._format.kind

    @property
    def resuming(self) -> bool:
        return self.run_mode.resuming

    @property
    def trained_markers(self) -> frozenset[int]:
        return self.tokenizer.stop

    def exported_tokenizer(self) -> Any:
        return as_subwords(self.tokenizer).inner

    @cached_property
    def _earlier_tokenizer(self) -> Tokenizer | None:
        """That of the weights that the task starts from."""
        folder = self.run_mode.stored
        return None if folder is None else load_tokenizer(folder, self.config.trust_code)

    @cached_property
    def _format(self) -> _Format:
        asked = self.config.data.context
        limit = self.adapter.max_positions()
        if asked is not None and limit is not None and asked > limit:
            raise UsageError(f"--data.context {asked} is more than the {limit} positions of {self.config.model.name}.")
        if self.run_mode.stored is not None and not self.run_mode.training:
            stored = read_json(self.run_mode.stored / FORMAT_FILE)
            return _Format(stored["kind"], asked or stored["context"])

        kind = self.corpus.kind
        usual = LONG_CONTEXT if kind in ("pairs", "chats") else self.adapter.text_context
        if limit is not None:
            usual = min(usual, limit)
        return _Format(kind, asked or usual)

    @cached_property
    def _splits(self) -> Splits:
        # First, so that a wrong model's name is not reported as a missing tokenizer.
        length = self.adapter.row_length()
        packer = Packer(length, self.adapter.may_pack, self.tokenizer.filler)
        return make_splits(self.corpus, self.tokenizer, packer, self.config.seed, self.config.batch_size)

    @property
    def _stream(self) -> TextStream | None:
        train = self.dataset("train")
        return train if isinstance(train, TextStream) else None

    @cached_property
    def _prompter(self) -> Prompter:
        return Prompter(self.adapter, self.tokenizer, self.data_kind, self.config.data.separator)

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self.config.sample, self.config.seed, self._prompter, self.dataset("val"))

    # What every task has

    def build_model(self) -> nn.Module:
        return self.adapter.build()

    def dataset(self, split: Split) -> Dataset | None:
        return self._splits.datasets.get(split)

    def loss(self, model: nn.Module, batch: TextBatch, progress: Progress) -> Loss:
        return self.objective.loss(model, batch)

    # Batches and metrics

    def training_metrics(self, means: dict[str, float]) -> dict[str, float]:
        return self.objective.training_metrics(means)

    def evaluator(self, split: Split, progress: Progress) -> Evaluator:
        return self.objective.evaluator()

    def eval_batch_size(self, micro_batch_size: int) -> int:
        return 2 * micro_batch_size

    # Optimisation

    def default_lr(self) -> float:
        lr = self.adapter.default_lr()
        return super().default_lr() if lr is None else lr

    def parameter_groups(self, model: nn.Module) -> list[ParameterGroup]:
        return self.adapter.parameter_groups(model, super().parameter_groups(model))

    # Saving and resuming

    def identity(self) -> dict[str, Any]:
        data = {**self._splits.digests, "context": self.context, "tokenizer": self.config.data.tokenizer}
        return {"data": data, "model": asdict(self.config.model)}

    def state_dict(self) -> dict[str, Any]:
        return {} if self._stream is None else self._stream.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._stream is not None:
            self._stream.load_state_dict(state)

    def assets(self) -> dict[str, bytes]:
        format_file = json.dumps(asdict(self._format)).encode()
        return {**self.tokenizer.files(), **self.adapter.assets(), FORMAT_FILE: format_file}

    def load_assets(self, folder: Path, training: bool) -> None:
        """Refuses at once a tokenizer or a model that the stored weights were not trained with."""
        super().load_assets(folder, training)
        before = read_json(folder / "config.json")
        earlier = self._earlier_tokenizer
        assert earlier is not None

        tokenizer_before = before["data"]["tokenizer"]
        tokenizer_now = self.config.data.tokenizer
        if tokenizer_now not in ("auto", tokenizer_before, earlier.kind):
            raise UsageError(f"{folder} was trained with --data.tokenizer {tokenizer_before}, not {tokenizer_now}.")
        name_before = before["model"]["name"]
        name_now = self.config.model.name
        if training and name_now != name_before and not self.adapter.may_be_renamed:
            raise UsageError(f"{folder} was trained with --model.name {name_before}, not {name_now}.")

    def load_weights(self, model: nn.Module, weights: dict[str, Tensor]) -> None:
        """Characters that the earlier stage never saw get fresh rows."""
        earlier = self._earlier_tokenizer
        if earlier is not None and earlier.size < self.tokenizer.size:
            _add_fresh_rows(weights, model, earlier.size, self.tokenizer.size)
        super().load_weights(model, weights)

    # Showing results

    def exhibits(self, model: nn.Module, moment: Moment) -> Exhibits:
        if moment == "start":
            self._sampler.prompts()  # So that one which cannot be used is refused now.
        if moment != "evaluation":
            return {}
        sample = self._sampler.sample(model)
        return {"sample.txt": sample} if sample else {}

    def conclude(self, model: nn.Module, metrics: dict[str, float], folder: Path | None) -> dict[str, Any]:
        if self._stream is not None:
            for note in self._stream.encoder.notes():
                log.warning("Of what this start read: %s.", note)
        sample = self._sampler.sample(model)
        if not sample:
            return {}
        log.info("Sample from the best weights:\n%s\n", sample)
        return {"sample": sample}

    # Commands on a stored run

    def predict(self, model: nn.Module, argv: list[str]) -> None:
        print_continuation(model, self._prompter, argv)

    def export(self, model: nn.Module, folder: Path, argv: list[str]) -> None:
        self.adapter.export(model, folder, argv)


def _add_fresh_rows(weights: dict[str, Tensor], model: nn.Module, old_size: int, new_size: int) -> None:
    """Lengthen each of `weights` that has a row for every token, with the last rows of the model's own."""
    for name, fresh in model.state_dict().items():
        row_shape = fresh.shape[1:]
        if name in weights and weights[name].shape == (old_size, *row_shape) and len(fresh) == new_size:
            weights[name] = torch.cat([weights[name], fresh[old_size:]])
