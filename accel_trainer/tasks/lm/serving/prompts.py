"""Prompts in the form that a model was trained on, what it writes after them, and the samples of a run."""

import logging
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from torch import nn

from accel_trainer import UsageError
from accel_trainer.tasks.lm.chat.chat import Chat, Message
from accel_trainer.tasks.lm.config import SampleConfig
from accel_trainer.tasks.lm.data.datasets import WholeExamples
from accel_trainer.tasks.lm.data.packing import UNKNOWN
from accel_trainer.tasks.lm.data.prompt_format import PromptFormat
from accel_trainer.tasks.lm.generation.decoding import POSITIONS_IF_UNSTATED
from accel_trainer.tasks.lm.generation.engine import Engine, Prompt, before_stop
from accel_trainer.tasks.lm.generation.sampling import SEED_LIMIT, Sampling
from accel_trainer.tasks.lm.models.adapter import ModelAdapter
from accel_trainer.tasks.lm.readers.fields import WHOLE_ROWS
from accel_trainer.tasks.lm.readers.records import Pair, texts_in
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
        return self.form.prompt_tokens(Chat([self.message("user", prompt)]))

    def message(self, role: str, text: str) -> Message:
        """What someone typed, tidied as the training data was."""
        text = unicodedata.normalize("NFC", text.replace("\r\n", "\n"))
        if unknown := unknown_characters(text, self.tokenizer):
            raise UsageError(f"The prompt has characters that this model never saw: {unknown}. Leave them out.")
        if self.tokenizer.kind == "subword" and _UNDECODED_BYTE.search(text):
            raise UsageError("The prompt is not valid UTF-8. Convert it first.")
        return {"role": role, "content": text}

    def tokens_of(self, prompt: Pair | Chat, where: str) -> list[int]:
        """The tokens of a row's prompt. One that the model cannot read whole is refused."""
        if unknown := unknown_characters("".join(texts_in(prompt)), self.tokenizer):
            raise UsageError(f"{where} has characters that this model never saw: {unknown}. Leave them out.")
        tokens = self.form.tokens_of_prompt(prompt, where)
        context = self.reply_context()
        if len(tokens) > context and (self.gives_replies or self.adapter.config.model.has_weights):
            raise UsageError(f"{where} has {len(tokens):,} tokens, and the model sees {context:,}. Shorten it.")
        return tokens

    @property
    def gives_replies(self) -> bool:
        """Whether the model answers a prompt, as opposed to going on with it."""
        return self.form.takes_chats or self.form.kind in WHOLE_ROWS

    def continued(self, model: nn.Module, prompts: list[list[int]], sampling: Sampling) -> list[str]:
        """Each prompt, and what the model writes after it."""
        stop = set() if self.form.kind == "text" else self.stop_tokens()  # Running text has no end.
        decoding = partial(self.adapter.decoding, model, self.adapter.inputs.context)
        added = Engine(decoding, self.tokenizer.size, stop).generate(self.numbered(prompts), sampling)
        texts = [prompt + before_stop(tokens, stop) for prompt, (tokens,) in zip(prompts, added, strict=True)]
        return [self.tokenizer.decode(tokens[len(self.tokenizer.start) :]) for tokens in texts]

    def replies(self, model: nn.Module, prompts: list[list[int]], sampling: Sampling) -> list[str]:
        """A reply to each prompt, without special tokens."""
        return [self.text_of(tokens) for (tokens,) in self.engine(model).generate(self.numbered(prompts), sampling)]

    def reply_in_pieces(self, model: nn.Module, prompt: list[int], sampling: Sampling) -> Iterator[str]:
        """One reply, as it is written."""
        added = []
        text = ""
        given = 0
        for step in self.engine(model).steps(self.numbered([prompt]), sampling):
            added.append(step.token)
            # All are decoded again, because a token's text depends on its neighbours: it may be half a character.
            text = self.text_of(added)
            settled = text.rstrip(INCOMPLETE_CHARACTER)
            if len(settled) > given:
                yield settled[given:]
                given = len(settled)
        yield text[given:]

    def text_of(self, reply: list[int]) -> str:
        text = self.without_markers(reply)
        return text.lstrip() if self.gives_replies else text

    def without_markers(self, reply: list[int]) -> str:
        return self.tokenizer.decode([token for token in reply if token not in self._unspoken])

    @cached_property
    def _unspoken(self) -> set[int]:
        return _special_tokens(self.tokenizer) | self.stop_tokens()

    def engine(self, model: nn.Module, further_stops: Collection[int] = ()) -> Engine:
        """The engine for replies."""
        decoding = partial(self.adapter.decoding, model, self.reply_context())
        return Engine(decoding, self.tokenizer.size, self.stop_tokens().union(further_stops))

    def numbered(self, prompts: list[list[int]]) -> list[Prompt]:
        return [Prompt(tokens or [self._opening_token()], number) for number, tokens in enumerate(prompts)]

    def reply_context(self) -> int:
        """The most tokens that the model sees when it replies. A pretrained one knows more than it is tuned on."""
        context = self.adapter.inputs.context
        if not self.adapter.config.model.has_weights:
            return context
        return self.adapter.max_positions() or max(context, POSITIONS_IF_UNSTATED)

    def stop_tokens(self) -> set[int]:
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
            response_start = example.trained.argmax() if example.trained.any() else len(example.tokens)
            return [[token for token in example.tokens[:response_start].tolist() if token != UNKNOWN]]
        return [self.prompter.encode("")]

    def sample(self, model: nn.Module) -> str:
        """Every prompt with its continuation. Empty if samples are off, or if the model fails."""
        length = self._length()
        if length == 0:
            return ""
        sampling = Sampling(length, self.config.temperature, seed=self.seed % SEED_LIMIT)
        try:
            return "\n\n".join(self.prompter.continued(model, self.prompts(), sampling))
        except Exception as error:  # A model that trains but cannot generate is no reason to lose the run.
            log.warning("No sample: %s", error)
            return ""

    def _length(self) -> int:
        if self.config.tokens is not None:
            return self.config.tokens
        return SAMPLE_SUBWORDS if self.prompter.tokenizer.kind == "subword" else SAMPLE_CHARACTERS
