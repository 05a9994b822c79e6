"""Prompts in the form that a model was trained on, and their continuations as text."""

import unicodedata
from collections.abc import Collection
from dataclasses import dataclass

from torch import nn

from accel_trainer import UsageError
from accel_trainer.tasks.lm.data.examples import Kind
from accel_trainer.tasks.lm.generate import Sampling, generate
from accel_trainer.tasks.lm.tokenizers.subwords import SubwordTokenizer
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer, unknown_characters


@dataclass
class Prompter:
    tokenizer: Tokenizer
    kind: Kind  # Of the training data.
    separator: str
    context: int
    ends: Collection[int] = ()  # Tokens that end a response, besides the tokenizer's.

    def encode(self, prompt: str) -> list[int]:
        prompt, tokenizer = unicodedata.normalize("NFC", prompt.replace("\r\n", "\n")), self.tokenizer
        if unknown := unknown_characters(prompt, tokenizer):
            raise UsageError(f"The prompt has characters that this model never saw: {unknown}. Leave them out.")
        if self.kind == "chats" and isinstance(tokenizer, SubwordTokenizer):
            chat = tokenizer.render([{"role": "user", "content": prompt}], "The prompt", to_be_answered=True)
            return tokenizer.encode(chat).tolist()
        return [*tokenizer.start, *tokenizer.encode(prompt + self.separator * (self.kind == "pairs")).tolist()]

    def continued(self, model: nn.Module, prompt: list[int], sampling: Sampling) -> str:
        """The prompt, and what the model writes after it."""
        tokenizer = self.tokenizer
        stop = () if self.kind == "text" else {*tokenizer.stop, *self.ends}
        added = generate(model, prompt or [max(0, tokenizer.end[0])], tokenizer.size, self.context, sampling, stop)
        return tokenizer.decode((prompt + added)[len(tokenizer.start) :])
