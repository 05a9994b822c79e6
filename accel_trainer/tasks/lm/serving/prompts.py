"""Prompts in the form that a model was trained on, what it writes after them, and the samples of a run."""

import logging
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from accel_trainer import UsageError
from accel_trainer.tasks.lm.chat.chat import Message
from accel_trainer.tasks.lm.config import SampleConfig
from accel_trainer.tasks.lm.data.datasets import WholeExamples
from accel_trainer.tasks.lm.data.packing import UNKNOWN
from accel_trainer.tasks.lm.data.prompt_format import PromptFormat
from accel_trainer.tasks.lm.models.adapter import ModelAdapter
from accel_trainer.tasks.lm.models.kv_cache import POSITIONS_IF_UNSTATED, Decoding
from accel_trainer.tasks.lm.serving.generate import SEED_LIMIT, Sampling, generate, stream
from accel_trainer.tasks.lm.tokenizers.subwords import SubwordTokenizer
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer, unknown_characters

log = logging.getLogger(__name__)


INCOMPLETE_CHARACTER = "\ufffd"
SAMPLE_SUBWORDS = 48
SAMPLE_CHARACTERS = 300  # Or bytes.

_UNDECODED_BYTE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Prompter:
    adapter: ModelAdapter
    tokenizer: Tokenizer
    form: PromptFormat

    def encode(self, prompt: str) -> list[int]:
        return self.form.prompt_tokens([self.message("user", prompt)])

    def message(self, role: str, text: str) -> Message:
        """What someone typed, tidied as the training data was."""
        text = unicodedata.normalize("NFC", text.replace("\r\n", "\n"))
        if unknown := unknown_characters(text, self.tokenizer):
            raise UsageError(f"The prompt has characters that this model never saw: {unknown}. Leave them out.")
        if self.tokenizer.kind == "subword" and _UNDECODED_BYTE.search(text):
            raise UsageError("The prompt is not valid UTF-8. Convert it first.")
        return {"role": role, "content": text}

    def continued(self, model: nn.Module, prompt: list[int], sampling: Sampling) -> str:
        """The prompt, and what the model writes after it."""
        tokenizer = self.tokenizer
        decoding = self.adapter.decoding(model, prompt or [self._opening_token()])
        added = generate(decoding, tokenizer.size, sampling, self.stop_tokens())
        tokens = prompt + added
        return tokenizer.decode(tokens[len(tokenizer.start) :])

    def reply(self, model: nn.Module, prompt: list[int], sampling: Sampling) -> Iterator[str]:
        """The reply alone, without special tokens, in pieces as it is written."""
        tokenizer = self.tokenizer
        markers = _special_tokens(tokenizer)
        added = []
        text = ""
        given = 0
        for token in stream(self.reply_decoding(model, prompt), tokenizer.size, sampling, self.stop_tokens()):
            if token not in markers:
                added.append(token)
            # All are decoded again, because a token's text depends on its neighbours: it may be half a character.
            text = tokenizer.decode(added).lstrip()
            settled = text.rstrip(INCOMPLETE_CHARACTER)
            if len(settled) > given:
                yield settled[given:]
                given = len(settled)
        yield text[given:]

    def reply_decoding(self, model: nn.Module, prompt: list[int]) -> Decoding:
        decoding = self.adapter.decoding(model, prompt or [self._opening_token()])
        decoding.context = self.reply_context()
        return decoding

    def reply_context(self) -> int:
        """The most tokens that the model sees when it replies. A pretrained one knows more than it is tuned on."""
        context = self.adapter.inputs.context
        if not self.adapter.config.model.has_weights:
            return context
        return self.adapter.max_positions() or max(context, POSITIONS_IF_UNSTATED)

    def stop_tokens(self) -> set[int]:
        if self.form.kind == "text":  # Running text has no end.
            return set()
        return {*self.tokenizer.stop, *self.adapter.end_tokens()}

    def _opening_token(self) -> int:
        """The token in place of an empty prompt: what ends a document, or token 0 if that is UNKNOWN."""
        return max(0, self.tokenizer.end[0])


def _special_tokens(tokenizer: Tokenizer) -> set[int]:
    """The tokens that transformers skips in decoding. Its `all_special_ids` lacks most templates' markers."""
    if not isinstance(tokenizer, SubwordTokenizer):
        return set()
    return {index for index, token in tokenizer.inner.added_tokens_decoder.items() if token.special}


@dataclass(frozen=True)
class Sampler:
    """Generates text while a run trains, to show how it is going."""

    config: SampleConfig
    seed: int
    prompter: Prompter
    examples: WholeExamples  # Of the validation split, if it has whole ones.

    def prompts(self) -> list[list[int]]:
        """The prompts of the flags; else what the first validation reply answers; else an empty one."""
        if self.config.prompts:
            return [self.prompter.encode(prompt) for prompt in self.config.prompts]
        if len(self.examples):
            example = self.examples[0]
            response_start = example.trained.argmax()
            return [[token for token in example.tokens[:response_start].tolist() if token != UNKNOWN]]
        return [self.prompter.encode("")]

    def sample(self, model: nn.Module) -> str:
        """Every prompt with its continuation. Empty if samples are off, or if the model fails."""
        length = self._length()
        if length == 0:
            return ""
        sampling = Sampling(length, self.config.temperature, seed=self.seed % SEED_LIMIT)
        try:
            return "\n\n".join(self.prompter.continued(model, prompt, sampling) for prompt in self.prompts())
        except Exception as error:  # A model that trains but cannot generate is no reason to lose the run.
            log.warning("No sample: %s", error)
            return ""

    def _length(self) -> int:
        if self.config.tokens is not None:
            return self.config.tokens
        return SAMPLE_SUBWORDS if self.prompter.tokenizer.kind == "subword" else SAMPLE_CHARACTERS
