"""The language-modelling task."""

import hashlib
import logging
import math
import unicodedata
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from accel_trainer import (
    Evaluator,
    Loss,
    ParameterGroup,
    Progress,
    Split,
    Task,
    UsageError,
    build_user_model,
    printable,
)
from accel_trainer.tasks.lm import own_model
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.corpus import python_documentation, read_corpus
from accel_trainer.tasks.lm.decoder import Decoder, ShortConvolution
from accel_trainer.tasks.lm.generate import NoLogitsError, Sampling, generate, parse_request
from accel_trainer.tasks.lm.tokenizer import (
    FILE_NAME,
    UNKNOWN,
    ByteTokenizer,
    CharTokenizer,
    Tokenizer,
    Tokens,
    load_tokenizer,
)
from accel_trainer.tasks.lm.windows import IGNORED, Windows

log = logging.getLogger(__name__)

CONVOLUTION_LR_SCALE = 3.0


class LanguageModelTask(Task[LanguageModelConfig]):
    name = "lm"
    unit = "tokens"
    weight_decay = 0.06

    def __init__(self, config: LanguageModelConfig) -> None:
        super().__init__(config)
        self._training = True
        self._base_tokenizer: Tokenizer = CharTokenizer() if config.data.tokenizer == "char" else ByteTokenizer()
        self._other_text: str | None = None

    @cached_property
    def _texts(self) -> dict[Split, str]:
        data = self.config.data
        if self._other_text is not None:
            return {"val": read_corpus(self._other_text, "--data.path", data.encoding)}
        texts: dict[Split, str] = {}
        if self._training or data.val_path is None:
            whole = (
                python_documentation() if data.path is None else read_corpus(data.path, "--data.path", data.encoding)
            )
            cut = len(whole) if data.val_path is not None else int(len(whole) * (1 - data.val_fraction))
            texts["train"] = whole[:cut]
            if cut < len(whole):
                texts["val"] = whole[cut:]
        if data.val_path is not None:
            texts["val"] = read_corpus(data.val_path, "--data.val-path", data.encoding)
        if data.test_path is not None:
            texts["test"] = read_corpus(data.test_path, "--data.test-path", data.encoding)
        return texts

    @cached_property
    def tokenizer(self) -> Tokenizer:
        # Test text has no say in the vocabulary, as it has none in anything else that is trained.
        known = (text for split, text in self._texts.items() if split != "test") if self._training else ()
        return self._base_tokenizer.extended(known)

    @cached_property
    def _tokens(self) -> dict[Split, Tokens]:
        tokens = {split: self.tokenizer.encode(text) for split, text in self._texts.items()}
        sizes = ", ".join(
            f"{len(values):,} {split}" for split, values in tokens.items() if self._training or split != "train"
        )
        log.info("Text: %s tokens, with a vocabulary of %d %ss.", sizes, self.tokenizer.size, self.tokenizer.kind)
        return tokens

    def dataset(self, split: Split) -> Windows | None:
        if (tokens := self._tokens.get(split)) is None:
            return None
        data = self.config.data
        needed = data.context + 1 if split == "train" else 2
        if len(tokens) < needed:
            source = {"train": None, "val": self._other_text or data.val_path, "test": data.test_path}[
                split
            ] or data.path
            remedy = "Give more text" + (", or a smaller --data.context" if split == "train" else "")
            raise UsageError(
                f"{source or 'The text'} is too short: {split} has {len(tokens)} tokens and needs {needed}. {remedy}."
            )
        if unknown := int((tokens == UNKNOWN).sum()):
            log.warning(
                "%d of %d characters in the %s text are not in the vocabulary (%s). They are read as spaces and not "
                "scored; a model trained with --data.tokenizer byte can score any text.",
                *(unknown, len(tokens), split, self._unknown_characters(self._texts[split])),
            )
        filler = max(0, int(self.tokenizer.encode(" ")[0]))
        return Windows(tokens, data.context, self._shifted_labels, training=split == "train", filler=filler)

    def _unknown_characters(self, text: str) -> str:
        unknown = [character for character in sorted(set(text)) if self.tokenizer.encode(character)[0] == UNKNOWN]
        return " ".join(map(repr, unknown[:10])) + " ..." * (len(unknown) > 10)

    @cached_property
    def _shifted_labels(self) -> bool:
        model, context = self.config.model, self.config.data.context
        if model.name == "decoder":
            return True
        shifted = model.labels == "shifted"
        if model.labels == "auto":
            shifted = own_model.expects_shifted_labels(self.build_model(), self.tokenizer.size, context)
            log.info(
                "The model is given %s as labels.", "the next tokens" if shifted else "its input, which it shifts,"
            )
        if not shifted and context < 2:
            raise UsageError("--data.context must be at least 2 for a model that shifts its labels.")
        return shifted

    def build_model(self) -> nn.Module:
        config, vocab_size, context = self.config.model, self.tokenizer.size, self.config.data.context
        if config.name == "decoder":
            model: nn.Module = Decoder(config, vocab_size, context)
        else:
            model = build_user_model(config.name, vocab_size=vocab_size, context=context)
        self._call = own_model.caller(model)
        return model

    def loss(self, model: nn.Module, batch: dict[str, Tensor], progress: Progress) -> Loss:
        count = (batch["targets"] != IGNORED).sum()
        mean = own_model.mean_loss(self._call(model, batch["input_ids"], batch["labels"]))
        return Loss(total=mean * count, count=count)

    def parameter_groups(self, model: nn.Module) -> list[ParameterGroup]:
        taps = {module.taps for module in model.modules() if isinstance(module, ShortConvolution)}
        groups = super().parameter_groups(model)
        for group in groups:
            group.parameters = [parameter for parameter in group.parameters if parameter not in taps]
        # The taps stand in for the norms' gains, so they get no weight decay.
        ordered = [parameter for parameter in model.parameters() if parameter in taps]
        return [*groups, ParameterGroup(ordered, decay=False, lr_scale=CONVOLUTION_LR_SCALE)]

    def default_lr(self) -> float:
        adam = self.config.optim.name in ("adam", "adamw")
        return 0.004 if adam and self.config.model.name == "decoder" else super().default_lr()

    def evaluator(self, split: Split, progress: Progress) -> Evaluator:
        return TextEvaluator(self, progress)

    def eval_batch_size(self, micro_batch_size: int) -> int:
        return 2 * micro_batch_size

    def identity(self) -> dict[str, Any]:
        texts = {
            f"{split}_text": f"{len(text):,} characters, sha256 {hashlib.sha256(text.encode()).hexdigest()[:12]}"
            for split, text in self._texts.items()
        }
        data = {"val_text": None, **texts, "context": self.config.data.context, "tokenizer": self.config.data.tokenizer}
        return {"data": data, "model": asdict(self.config.model)}

    def assets(self) -> dict[str, bytes]:
        return {FILE_NAME: self.tokenizer.to_json()}

    def load_assets(self, folder: Path, training: bool) -> None:
        self._training, self._base_tokenizer = training, load_tokenizer(folder)
        if (kind := self._base_tokenizer.kind) != self.config.data.tokenizer:
            raise UsageError(f"{folder} was trained with --data.tokenizer {kind}, not {self.config.data.tokenizer}.")

    def load_weights(self, model: nn.Module, weights: dict[str, Tensor]) -> None:
        """Characters that the earlier stage never saw get fresh rows."""
        old, new = self._base_tokenizer.size, self.tokenizer.size
        for name, fresh in model.state_dict().items():
            stored = weights.get(name)
            if old < new and stored is not None and stored.shape == (old, *fresh.shape[1:]) and len(fresh) == new:
                weights[name] = torch.cat([stored, fresh[old:]])
        super().load_weights(model, weights)

    def score_on(self, path: str) -> None:
        self._other_text = path

    def predict(self, model: nn.Module, argv: list[str]) -> None:
        prompt, sampling = parse_request(argv)
        prompt = unicodedata.normalize("NFC", prompt.replace("\r\n", "\n"))
        if unknown := self._unknown_characters(prompt):
            raise UsageError(f"The prompt has characters that this model never saw: {unknown}. Leave them out.")
        print(printable(self._continue(model, prompt, sampling)))

    def conclude(self, model: nn.Module, metrics: dict[str, float], folder: Path | None) -> dict[str, Any]:
        try:
            sample = self._continue(model, "", Sampling(seed=self.config.seed % 2**63))
        except NoLogitsError as error:
            log.info("No sample: %s", error)
            return {}
        log.info("Sample:\n%s\n", sample)
        return {"sample": sample}

    def _continue(self, model: nn.Module, prompt: str, sampling: Sampling) -> str:
        given = self.tokenizer.encode(prompt).tolist()
        start = given or [max(0, int(self.tokenizer.encode("\n")[0]))]
        added = generate(model, start, self.tokenizer.size, self.config.data.context, sampling)
        return self.tokenizer.decode(given + added)


class TextEvaluator(Evaluator):
    def __init__(self, task: LanguageModelTask, progress: Progress) -> None:
        self.task, self.progress = task, progress
        self.byte_lengths = torch.tensor(task.tokenizer.byte_lengths)
        self.sums = torch.zeros(3, dtype=torch.float64)  # Nats, tokens and bytes.

    def update(self, model: nn.Module, batch: dict[str, Tensor]) -> None:
        targets = batch["targets"]
        self.byte_lengths, self.sums = self.byte_lengths.to(targets.device), self.sums.to(targets.device)
        scored = targets != IGNORED
        # The mean over no targets is NaN, and must not count.
        nats = torch.where(scored.any(), self.task.loss(model, batch, self.progress).total, 0.0)
        size = (self.byte_lengths[targets.clamp(min=0)] * scored).sum()
        self.sums += torch.stack([value.double().reshape(()) for value in (nats, scored.sum(), size)])

    def state(self) -> list[float]:
        return self.sums.tolist()

    def compute(self, states: Sequence[list[float]]) -> dict[str, float]:
        nats, tokens, size = torch.tensor(states, dtype=torch.float64).sum(0)
        loss = nats / tokens
        return {
            "loss": loss.item(),
            "perplexity": loss.exp().item(),
            "bits_per_byte": (nats / size).item() / math.log(2),
        }
