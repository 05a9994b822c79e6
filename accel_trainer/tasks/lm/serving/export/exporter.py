"""`accel-trainer export`: convert the model, write it aside, load it again, compare, and only then move it in."""

import gc
import importlib
import logging
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accel_trainer import RunError, UsageError, from_transformers, import_transformers, is_deferred, read_json
from accel_trainer.hf.deferred import reading_later
from accel_trainer.tasks.lm.models.adapter import ModelInputs
from accel_trainer.tasks.lm.models.pretrained.vocabulary import token_count
from accel_trainer.tasks.lm.serving.export import base_files, check
from accel_trainer.tasks.lm.serving.export.arguments import DTYPES, ExportArguments
from accel_trainer.tasks.lm.serving.export.card import model_card
from accel_trainer.tasks.lm.serving.export.check import TOLERANCES, Difference
from accel_trainer.tasks.lm.serving.export.folder import CARD, ExportFolder
from accel_trainer.tasks.lm.serving.export.formats import ExportFormat, WholeModel
from accel_trainer.tasks.lm.serving.export.gguf import MODELFILE, GgufFile, modelfile

log = logging.getLogger(__name__)

MUCH_LOST = 0.05  # Of what rounding changes in the logits, as a share of what training changed.
OTHER_FORM = "For a LoRA run, the other form may work: with --adapter, or without it."


class _Rounded(NamedTuple):
    dtype: str  # A key of DTYPES.
    logits: Tensor
    keeps_what_was_learnt: bool


@dataclass(frozen=True)
class Exporter:
    form: ExportFormat
    arguments: ExportArguments
    base_dtype: str | None  # As torch names it.
    inputs: ModelInputs
    stored: Path  # The folder of the weights.
    token_limit: int  # The model's rows.
    markers: Collection[int]  # Tokens to include in the comparison.

    def export(self, model: nn.Module, to: Path) -> None:
        """`model` is used up, so that only one copy of the weights is held at a time."""
        if to.suffix.lower() != ".gguf":
            if self.arguments.quantize:
                raise UsageError("--quantize is for a GGUF file. Give --to a name that ends in .gguf.")
            dtype = self._export_folder(model, to)
            trust = " with trust_remote_code=True" if self.form.trust_code else ""
            names_no_base = self.form.name == "adapter" and self.form.has_a_local_base
            loader = "peft.PeftModel" if names_no_base else self.form.loader
            log.info("Wrote %s in %s, for %s.from_pretrained%s.", to, dtype, loader, trust)
            return
        if not isinstance(self.form, WholeModel):
            raise UsageError("llama.cpp converts a whole transformers model: not an adapter, nor the built-in decoder.")
        file = GgufFile(to, self.arguments.quantize)
        with file.scratch_folder() as folder:
            file.convert(folder, self._export_folder(model, folder))
        if text := self._modelfile(f'"./{to.name}"', adds_start=bool(self.inputs.tokenizer.start)):
            file.write_modelfile(text)

    def _modelfile(self, source: str, adds_start: bool) -> str | None:
        tokenizer = self.inputs.exported_tokenizer()
        stops = tokenizer.convert_ids_to_tokens(sorted(self.inputs.tokenizer.stop))
        return modelfile(source, tokenizer, stops, adds_start)

    def _export_folder(self, model: nn.Module, folder: Path) -> str:
        """Write and check the export, and return the type of its weights."""
        form = self.form
        inputs = self.inputs
        destination = ExportFolder(folder, form.name, form.base_name)
        tokens = check.trial_tokens(inputs.tokenizer, self.markers, self.token_limit, inputs.context)
        if is_deferred(model):
            log.info("Exporting a weight at a time, and checking the result. On a CPU that takes minutes.")
        of_the_run = check.logits_of(model, tokens)
        in_pieces = reading_later if is_deferred(model) else nullcontext

        converted = form.convert(model)
        logits = check.logits_of(converted, tokens)
        Difference.between(logits, of_the_run).require_within(TOLERANCES["fp32"], "the converted model", OTHER_FORM)
        with in_pieces():
            rounded = self._round(converted, tokens, logits)
        with destination.written_aside() as aside:
            self._write(converted, aside, DTYPES[rounded.dtype])
            with in_pieces():
                reloaded = self._reloaded_logits(aside, tokens)
            # Against the rounded weights the tolerance is that of fp32, so that 16 bits can hide no other fault.
            Difference.between(reloaded, rounded.logits).require_within(
                TOLERANCES["fp32"], "the reloaded model", OTHER_FORM
            )
            form.remove_local_paths(aside)
            difference = Difference.between(reloaded, of_the_run)
            has_the_scores = rounded.keeps_what_was_learnt and form.is_the_trained_model
            card = model_card(self.stored, form, rounded.dtype, difference, inputs.context, has_the_scores, aside)
            (aside / CARD).write_text(card, "utf-8", "backslashreplace")
        log.info(
            "Loaded again, its logits differ from the run's by at most %.2g, and on average by %.2g.",
            difference.largest,
            difference.mean,
        )
        return rounded.dtype

    def _round(self, converted: nn.Module, tokens: Tensor, exact: Tensor) -> _Rounded:
        """A short run moves most weights by less than the gap between two 16-bit numbers, and then needs fp32."""
        is_asked_for = self.arguments.dtype != "auto"
        by_torch_name = {str(dtype).removeprefix("torch."): name for name, dtype in DTYPES.items()}
        dtype = self.arguments.dtype if is_asked_for else by_torch_name.get(self.base_dtype or "", "fp32")
        if dtype == "fp32":
            return _Rounded(dtype, exact, keeps_what_was_learnt=True)

        learnt = self._change_by_training(tokens, exact)
        weights = self.form.saved_weights(converted)
        unrounded = [] if is_asked_for else [weight.detach().clone() for weight in weights]
        for weight in weights:
            weight.detach().copy_(weight.to(DTYPES[dtype]))
        logits = check.logits_of(converted, tokens)
        rounding = Difference.between(logits, exact)
        keeps_it = rounding.mean <= MUCH_LOST * learnt and rounding.share <= TOLERANCES[dtype]
        if is_asked_for:
            rounding.require_within(TOLERANCES[dtype], f"the model in {dtype}", "Add --dtype fp32.")
            if not keeps_it:
                log.warning(
                    "%s may round away much of what was learnt, so the card has no scores. --dtype auto keeps it.",
                    dtype,
                )
        elif not keeps_it:
            log.info("%s would round away much of what was learnt, so the weights are in fp32.", dtype)
            for weight, values in zip(weights, unrounded, strict=True):
                weight.detach().copy_(values)
            return _Rounded("fp32", exact, keeps_what_was_learnt=True)
        return _Rounded(dtype, logits, keeps_it)

    def _change_by_training(self, tokens: Tensor, of_the_run: Tensor) -> float:
        """The mean change in the logits: all of them if there was no base model, and none if it is not to be had."""
        if self.form.base_name is None:
            return float(of_the_run.std(1).mean())
        try:
            base = self._base_model()
        except RunError:
            return 0.0
        length = int((tokens < token_count(base)).cummin(1).values.sum())  # Up to any token that the base lacks.
        change = Difference.between(check.logits_of(base, tokens[:, :length]), of_the_run[:length]).mean
        del base
        gc.collect()  # It is held by cycles.
        return change

    def _write(self, converted: nn.Module, folder: Path, dtype: torch.dtype) -> None:
        form = self.form
        for weight in form.saved_weights(converted):
            weight.data = weight.data.to(dtype)
        form.save(converted, folder)
        for weight in converted.parameters():
            weight.data = torch.empty(0)

        tokenizer = self.inputs.exported_tokenizer()
        tokenizer.save_pretrained(folder)
        base = base_files.base_folder(form.base_name, form.base_commit)
        base_files.restore(folder, base, tokenizer, form.trust_code)
        adds_start = bool(read_json(folder / base_files.TOKENIZER_CONFIG).get("add_bos_token"))  # Ollama goes by this.
        if isinstance(form, WholeModel) and (text := self._modelfile(".", adds_start)):
            (folder / MODELFILE).write_text(text, "utf-8")

    def _reloaded_logits(self, folder: Path, tokens: Tensor) -> Tensor:
        """The logits of the export, loaded by the calls that the card shows.

        The arithmetic is in fp32, so that only the weights' rounding counts.
        """
        transformers = import_transformers("`accel-trainer export`")
        module, name = self.form.loader.split(".")
        loader = getattr(importlib.import_module(module), name)
        options: dict[str, Any] = {"trust_remote_code": self.form.trust_code}
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(str(folder), **options)
            model = loader.from_pretrained(str(folder), dtype=torch.float32, use_kernels=False, **options)
            logits = check.logits_of(model, tokens)
        except Exception as error:  # Each loader has errors of its own.
            raise RunError(f"Nothing was exported: {self.form.loader} cannot load what was written: {error}") from error
        check.require_same_tokens(tokenizer, self.inputs.tokenizer)
        return logits

    def _base_model(self) -> Any:
        form = self.form
        with from_transformers("--model.name", form.base_name, trust_code=form.trust_code) as transformers:
            return transformers.AutoModelForCausalLM.from_pretrained(
                form.base_name,
                revision=form.base_commit,
                dtype=torch.float32,
                trust_remote_code=form.trust_code,
                use_kernels=False,
            )
