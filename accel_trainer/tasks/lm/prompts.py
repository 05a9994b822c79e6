"""Prompts in the form that a model was trained on, and their continuations as text."""

import unicodedata
from dataclasses import dataclass

from torch import nn

from accel_trainer import UsageError
from accel_trainer.tasks.lm.data.form import Form
from accel_trainer.tasks.lm.generate import Sampling, generate
from accel_trainer.tasks.lm.models.adapter import ModelAdapter
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer, unknown_characters


@dataclass(frozen=True)
class Prompter:
    adapter: ModelAdapter
    tokenizer: Tokenizer
    form: Form

    def encode(self, prompt: str) -> list[int]:
        tokenizer = self.tokenizer
        prompt = unicodedata.normalize("NFC", prompt.replace("\r\n", "\n"))
        if unknown := unknown_characters(prompt, tokenizer):
            raise UsageError(f"The prompt has characters that this model never saw: {unknown}. Leave them out.")
        return self.form.prompt_tokens([{"role": "user", "content": prompt}])

    def continued(self, model: nn.Module, prompt: list[int], sampling: Sampling) -> str:
        """The prompt, and what the model writes after it."""
        tokenizer = self.tokenizer
        decoding = self.adapter.decoding(model, prompt or [self._opening_token()])
        added = generate(decoding, tokenizer.size, sampling, self._stop_tokens())
        tokens = prompt + added
        return tokenizer.decode(tokens[len(tokenizer.start) :])

    def _opening_token(self) -> int:
        """In place of an empty prompt: what ends a document, or token 0 if that is UNKNOWN."""
        return max(0, self.tokenizer.end[0])

    def _stop_tokens(self) -> set[int]:
        if self.form.kind == "text":  # Running text has no end.
            return set()
        return {*self.tokenizer.stop, *self.adapter.end_tokens()}
