"""The language-modelling task, which wires together the data, a tokenizer, a model's adapter and an objective."""

import logging
import os
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from accel_trainer import (
    Dataset,
    Evaluator,
    Exhibits,
    ExtraValidation,
    Highlights,
    Inspection,
    Loss,
    Moment,
    ParameterGroup,
    Progress,
    Split,
    StartingPass,
    Task,
    UsageError,
    read_json,
)
from accel_trainer.common.stored_models import ready_to_use
from accel_trainer.tasks.lm.config import LanguageModelConfig, ModelKind
from accel_trainer.tasks.lm.data.datasets import ByCorpus, ByCorpusEvaluator, Examples, Mixture
from accel_trainer.tasks.lm.data.packing import TextBatch
from accel_trainer.tasks.lm.data.prompt_format import FORMAT_FILE
from accel_trainer.tasks.lm.data.splits import Splits
from accel_trainer.tasks.lm.data.stream import TextStream
from accel_trainer.tasks.lm.inputs import Inputs
from accel_trainer.tasks.lm.migrate import drop_packing_state
from accel_trainer.tasks.lm.models.adapter import ModelAdapter
from accel_trainer.tasks.lm.models.decoder_adapter import DecoderAdapter
from accel_trainer.tasks.lm.models.own_model import OwnModelAdapter
from accel_trainer.tasks.lm.models.pretrained.adapter import TransformersAdapter
from accel_trainer.tasks.lm.objectives.distill import DistillObjective
from accel_trainer.tasks.lm.objectives.dpo import DpoObjective, check_settings
from accel_trainer.tasks.lm.objectives.frozen_models import starting_model
from accel_trainer.tasks.lm.objectives.grpo import GrpoObjective
from accel_trainer.tasks.lm.objectives.next_token import NextTokenObjective
from accel_trainer.tasks.lm.objectives.objective import Objective
from accel_trainer.tasks.lm.objectives.reference import Reference
from accel_trainer.tasks.lm.objectives.rollouts import Rollouts
from accel_trainer.tasks.lm.scoring.exact_match import PROMPTS_PER_BATCH, ExactMatch
from accel_trainer.tasks.lm.scoring.multiple_choice import choice_validation
from accel_trainer.tasks.lm.serving.export.arguments import HELP as EXPORT_HELP
from accel_trainer.tasks.lm.serving.generate import PromptFile
from accel_trainer.tasks.lm.serving.predict import answer, print_continuation
from accel_trainer.tasks.lm.serving.prompts import Prompter, Sampler
from accel_trainer.tasks.lm.tokenizers.tokenizer import VOCABULARY_FILE, Tokenizer

log = logging.getLogger(__name__)

EXAMPLE_FILE = "example_with_trained_spans.txt"
#: On a CPU, oneDNN and torch each keep a kernel for 1,024 shapes of product. Nearly every batch of rows has new shapes,
#: and their kernels would come to pin a gigabyte of the heap. Both read their variable when they are first used.
KERNEL_CACHE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
KERNELS_CACHED = 64
ADAPTERS: dict[ModelKind, type[ModelAdapter]] = {
    "decoder": DecoderAdapter,
    "transformers": TransformersAdapter,
    "own": OwnModelAdapter,
}


class LanguageModelTask(Task[LanguageModelConfig]):
    name = "lm"
    weight_decay = 0.06
    scores_other_data = True
    digests_its_data = True
    highlights = Highlights(
        texts={
            "mix": "The corpora, at the best weights",
            "sample": "Sample from the best weights",
            "samples_before_training": "Samples before training, with their rewards",
            "best_samples": "Samples from the best weights, with their rewards",
            "wrong_answers": "Wrong answers of the best weights",
        },
        breakdown="corpus",
    )
    written_names = ("predictions",)

    _latest_sample = ""

    # The parts, each made when it is first needed

    @cached_property
    def inputs(self) -> Inputs:
        adapter = partial(ADAPTERS[self.config.model.kind], self.config, self.run_mode.stored)
        return Inputs(self.config, self.run_mode, adapter)

    @cached_property
    def objective(self) -> Objective[Any]:
        if self.run_mode.training:
            check_settings(self.config, uses_dpo=self.inputs.data_kind == "preferences")
        if self.config.objective == "grpo":
            return GrpoObjective(self._rollouts, partial(starting_model, self))
        if self.config.objective == "distill":
            return DistillObjective(self._rollouts)
        if any(dataset.in_pairs for dataset in self._splits.in_order.values()):
            return DpoObjective(self.adapter, Reference(self.adapter, self._splits, self.run_mode, self.load_weights))
        return NextTokenObjective(self.adapter, self.tokenizer)

    @cached_property
    def starting_pass(self) -> StartingPass | None:  # type: ignore[override]
        return self.objective.starting_pass

    @cached_property
    def unit(self) -> str:  # type: ignore[override]
        return self.objective.unit

    @cached_property
    def unit_label(self) -> str:  # type: ignore[override]
        return self.objective.unit_label

    @cached_property
    def progress_metrics(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.objective.progress_metrics

    @cached_property
    def harmless_loss(self) -> float:  # type: ignore[override]
        return self.objective.harmless_loss

    @cached_property
    def makes_batches(self) -> bool:
        return self._has_prompts("train") or type(self).make_batches is not LanguageModelTask.make_batches

    def _has_prompts(self, split: Split) -> bool:
        return split in self._splits.in_order and self._splits.in_order[split].has_prompts

    @cached_property
    def _rollouts(self) -> Rollouts:
        return Rollouts(self.inputs, self.prompter)

    @property
    def adapter(self) -> ModelAdapter:
        return self.inputs.adapter

    @property
    def tokenizer(self) -> Tokenizer:
        return self.inputs.tokenizer

    @property
    def _splits(self) -> Splits:
        return self.inputs.splits

    @property
    def _stream(self) -> TextStream | None:
        train = self.dataset("train")
        return train if isinstance(train, TextStream) else None

    @property
    def _mixture(self) -> Mixture | None:
        train = self.dataset("train")
        return train if isinstance(train, Mixture) else None

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.adapter, self.tokenizer, self.inputs.form)

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self.config.sample, self.config.seed, self.prompter, self._splits.val_examples)

    @cached_property
    def _exact_match(self) -> ExactMatch:
        return ExactMatch(self.config.score, self.prompter, self._splits.val_examples)

    # What every task has

    def build_model(self) -> nn.Module:
        if self.inputs.data_kind != "text":  # Windows of running text all have one shape.
            for variable in KERNEL_CACHE_VARIABLES:
                os.environ.setdefault(variable, str(KERNELS_CACHED))
        model = self.adapter.build()
        if self.run_mode.training:
            self.objective.prepare_to_train(model)
        return model

    def dataset(self, split: Split) -> Dataset | None:
        return self._splits.datasets.get(split)

    def loss(self, model: nn.Module, batch: TextBatch, progress: Progress) -> Loss:
        return self.objective.loss(model, batch)

    # Batches and metrics

    def make_batches(self, model: nn.Module, drawn: list[Any], progress: Progress) -> list[Any]:
        return self.objective.make_batches(model, drawn, progress) if self._has_prompts("train") else drawn

    def frozen_models(self) -> Sequence[nn.Module]:
        return self.objective.frozen_models()

    def training_metrics(self, means: dict[str, float]) -> dict[str, float]:
        return self.objective.training_metrics(means)

    def evaluator(self, split: Split, progress: Progress) -> Evaluator:
        dataset = self.dataset(split)
        if not isinstance(dataset, ByCorpus):
            return self.objective.evaluator(split)
        passes = {}
        if self._mixture is not None and split == "val":
            passes = self._mixture.passes(progress.step * self.config.batch_size)
        return ByCorpusEvaluator(partial(self.objective.evaluator, split), dataset.corpora.names, passes)

    def extra_validation(self) -> list[ExtraValidation]:
        score = self.config.score
        extras = []
        if score.choices is not None:
            metric = self.config.deciding_metric
            if self.run_mode.training and self.dataset("val") is None and not metric.startswith("choice_"):
                raise UsageError(f"There is no validation data to give a {metric}. Add --eval.metric choice_accuracy.")
            extras.append(choice_validation(score.choices, self.adapter, self.tokenizer))
        if score.answers:
            extras.append(self._exact_match.validation())
        return extras

    def eval_batch_size(self, micro_batch_size: int) -> int:
        return PROMPTS_PER_BATCH if self.config.objective == "grpo" else 2 * micro_batch_size

    # Speed and memory

    def compiles_by_block(self) -> bool:
        return self.adapter.compiles_by_block()

    def largest_batch(self, split: Split, size: int) -> TextBatch | None:
        dataset = self.dataset(split)
        if self._has_prompts(split):
            return self._rollouts.largest_batch(split, size)
        return dataset.largest_batch(size) if isinstance(dataset, Examples) else None

    # Optimisation

    def default_lr(self) -> float:
        return self.objective.lr_scale * self.adapter.default_lr()

    def parameter_groups(self, model: nn.Module) -> list[ParameterGroup]:
        return self.adapter.parameter_groups(model, super().parameter_groups(model))

    # Saving and resuming

    def identity(self) -> dict[str, Any]:
        data = {**self._splits.digests, "context": self.inputs.context, "tokenizer": self.config.data.tokenizer}
        data["split_by"] = self.config.data.split_by
        return {
            "data": data,
            "model": asdict(self.config.model) | self.adapter.settled_flags(),
            **self.objective.identity(),
        }

    def state_dict(self) -> dict[str, Any]:
        return {} if self._stream is None else self._stream.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._stream is not None:
            self._stream.load_state_dict(state)

    def assets(self) -> dict[str, bytes]:
        of_the_data = {FORMAT_FILE: self.inputs.stored_format().as_json(), **self.inputs.records}
        return {**self.tokenizer.files(), **self.adapter.assets(), **self.objective.assets(), **of_the_data}

    def load_assets(self, folder: Path, training: bool) -> None:
        """Refuses at once a tokenizer or a model that the stored weights were not trained with."""
        super().load_assets(folder, training)
        before = read_json(folder / "config.json")

        tokenizer_before = before["data"]["tokenizer"]
        tokenizer_now = self.config.data.tokenizer
        if tokenizer_now not in ("auto", tokenizer_before, read_json(folder / VOCABULARY_FILE).get("kind")):
            raise UsageError(f"{folder} was trained with --data.tokenizer {tokenizer_before}, not {tokenizer_now}.")
        name_before = before["model"]["name"]
        name_now = self.config.model.name
        if training and name_now != name_before and not ADAPTERS[self.config.model.kind].may_be_renamed:
            raise UsageError(f"{folder} was trained with --model.name {name_before}, not {name_now}.")

    def load_weights(self, model: nn.Module, weights: dict[str, Tensor]) -> None:
        """Tokens that the earlier stage did not have get fresh rows."""
        drop_packing_state(weights)
        earlier = self.inputs.earlier_tokenizer
        if earlier is not None:
            self.adapter.extend_weights(model, weights, earlier.size)
        super().load_weights(model, weights)

    # Showing results

    def exhibits(self, model: nn.Module, moment: Moment) -> Exhibits:
        if moment == "start":
            self._sampler.prompts()  # So that one which cannot be used is refused now.
            return {**self._data_exhibits(), **self.objective.first_exhibits(model)}
        if moment != "evaluation":
            return {}
        self._latest_sample = self._sampler.sample(model)
        return {"sample.txt": self._latest_sample} if self._latest_sample else {}

    def _data_exhibits(self) -> Exhibits:
        description = self.inputs.description
        exhibits: dict[str, bytes | str] = {}
        if example := description.first_example():
            exhibits[EXAMPLE_FILE] = example
        exhibits["data_report.txt"] = description.report().encode(errors="replace")
        return exhibits

    def conclude(self, model: nn.Module, metrics: dict[str, float], folder: Path | None) -> dict[str, Any]:
        if self._stream is not None:
            for note in self._stream.encoder.notes.lines():
                log.warning("Of what this start read: %s.", note)
        results = self.objective.conclude(model)
        if self._mixture is not None:
            results["mix"] = self._mixture.table(metrics)
            log.info("The corpora, at the best weights:\n%s\n", results["mix"])
        if self.config.score.answers:
            results["wrong_answers"] = self._exact_match.keep_evidence(model, folder)
        if sample := self._sampler.sample(model):
            results["sample"] = sample
        if sample and sample != self._latest_sample:
            log.info("Sample from the best weights:\n%s\n", sample)
        return results

    def inspect_data(self, examples: int) -> Inspection:
        self.dataset("train")  # Which logs the sizes, and what is left out.
        inspection = self.inputs.description.inspection(examples)
        if not examples or not self._has_prompts("train"):
            return inspection
        return self.objective.inspection(inspection, examples, partial(ready_to_use, self))

    # Commands on a stored run

    def infer(self, model: nn.Module, input: Any, **options: Any) -> str | list[str]:
        """`input` is a text or messages, or a list of those. The options are the fields of `Sampling`."""
        return answer(model, self.prompter, input, options)

    def predict(self, model: nn.Module, argv: list[str]) -> None:
        print_continuation(model, self.prompter, argv)

    def generation(self, path: str, argv: list[str]) -> PromptFile:
        return PromptFile(self.prompter, path, argv)

    def export(self, model: nn.Module, folder: Path, argv: list[str]) -> None:
        self.adapter.export(model, folder, argv)

    def export_help(self) -> str:
        return EXPORT_HELP
