"""`accel-trainer export`: convert the model, write it aside, load it again, compare, and only then move it in."""

import gc
import importlib
import logging
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from accel_trainer import RunError, from_transformers, import_transformers, is_deferred
from accel_trainer.tasks.lm.export import check
from accel_trainer.tasks.lm.export.arguments import DTYPES
from accel_trainer.tasks.lm.export.card import model_card
from accel_trainer.tasks.lm.export.check import TOLERANCES, Difference
from accel_trainer.tasks.lm.export.folder import CARD, ExportFolder
from accel_trainer.tasks.lm.export.form import ExportForm
from accel_trainer.tasks.lm.hub import reading_later
from accel_trainer.tasks.lm.models.adapter import ModelInputs
from accel_trainer.tasks.lm.models.new_tokens import token_count

log = logging.getLogger(__name__)

MUCH_LOST = 0.1  # Of what rounding changes in the logits, as a share of what training changed.
OTHER_FORM = "For a LoRA run, the other form may work: with --adapter, or without it."


@dataclass(frozen=True)
class Exporter:
    form: ExportForm
    dtype: str  # A key of DTYPES.
    inputs: ModelInputs
    stored: Path  # The folder of the weights.
    token_limit: int  # The model's rows.
    markers: Collection[int]  # Tokens to include in the comparison.

    def export(self, model: nn.Module, folder: Path) -> None:
        """`model` is used up, so that only one copy of the weights is held at a time."""
        form = self.form
        inputs = self.inputs
        destination = ExportFolder(folder, form.name, form.base_name)
        tokens = check.trial_tokens(inputs.tokenizer, self.markers, self.token_limit, inputs.context)
        if is_deferred(model):
            log.info("Exporting a weight at a time, and checking the result. On a CPU that takes minutes.")
        of_the_run = check.logits_of(model, tokens)
        in_pieces = reading_later if is_deferred(model) else nullcontext

        with destination.written_aside() as aside:
            expected = self._write(model, aside, tokens, of_the_run)
            with in_pieces():
                reloaded = self._reloaded_logits(aside, tokens)
            # Against the rounded weights the tolerance is that of fp32, so that 16 bits can hide no other fault.
            Difference.between(reloaded, expected).require_within(TOLERANCES["fp32"], "the reloaded model", OTHER_FORM)
            form.remove_local_paths(aside)
            difference = Difference.between(reloaded, of_the_run)
            card = model_card(self.stored, form, self.dtype, difference, inputs.context)
            (aside / CARD).write_text(card, "utf-8", "backslashreplace")

        trust = " with trust_remote_code=True" if form.trust_code else ""
        log.info("Wrote %s in %s, for %s.from_pretrained%s.", folder, self.dtype, form.loader, trust)
        log.info(
            "Loaded again, its logits differ from the run's by at most %.2g, and on average by %.2g.",
            difference.largest,
            difference.mean,
        )
        if self.dtype != "fp32":
            with in_pieces():
                self._warn_of_lost_training(tokens, of_the_run, reloaded)

    def _write(self, model: nn.Module, folder: Path, tokens: Tensor, of_the_run: Tensor) -> Tensor:
        """Returns the logits that the written weights should give."""
        converted = self.form.convert(model)
        logits = check.logits_of(converted, tokens)
        Difference.between(logits, of_the_run).require_within(TOLERANCES["fp32"], "the converted model", OTHER_FORM)

        dtype = DTYPES[self.dtype]
        weights = self.form.saved_weights(converted)
        if dtype != torch.float32:
            for weight in weights:
                weight.detach().copy_(weight.to(dtype))
            logits = check.logits_of(converted, tokens)
            rounding = Difference.between(logits, of_the_run)
            rounding.require_within(TOLERANCES[self.dtype], f"the model in {self.dtype}", "Add --dtype fp32.")

        for weight in weights:
            weight.data = weight.data.to(dtype)
        self.form.save(converted, folder)
        self.inputs.exported_tokenizer().save_pretrained(folder)
        for weight in converted.parameters():
            weight.data = torch.empty(0)
        return logits

    def _reloaded_logits(self, folder: Path, tokens: Tensor) -> Tensor:
        """By the calls that the card shows. The arithmetic is in fp32, so that only the weights' rounding counts."""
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

    def _warn_of_lost_training(self, tokens: Tensor, of_the_run: Tensor, reloaded: Tensor) -> None:
        """A short run moves most weights by less than the gap between two 16-bit numbers."""
        if self.form.base_name is None:
            return
        gc.collect()  # The reloaded model may be held by a cycle.
        try:
            base = self._base_model()
        except RunError:
            log.info("The base model is not to be had, so how much of the training 16 bits lose is not known.")
            return
        length = int((tokens < token_count(base)).cummin(1).values.sum())  # Up to any token that the base lacks.
        learnt = Difference.between(check.logits_of(base, tokens[:, :length]), of_the_run[:length])
        rounding = Difference.between(reloaded[:length], of_the_run[:length])
        if rounding.mean > MUCH_LOST * learnt.mean:
            log.warning(
                "%s rounds away much of what was learnt, so replies may differ from the run's: on average, rounding "
                "moves the logits by %.2g, and all the training by only %.2g. --dtype fp32 keeps it all.",
                self.dtype,
                rounding.mean,
                learnt.mean,
            )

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
