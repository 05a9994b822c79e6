"""The text that is generated while a run trains, to show how it is going."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from accel_trainer.tasks.lm.config import SampleConfig
from accel_trainer.tasks.lm.data.packing import UNKNOWN, Example
from accel_trainer.tasks.lm.generate import SEED_LIMIT, Sampling
from accel_trainer.tasks.lm.prompts import Prompter

log = logging.getLogger(__name__)

SAMPLE_SUBWORDS = 48
SAMPLE_CHARACTERS = 300  # Or bytes.


@dataclass(frozen=True)
class Sampler:
    config: SampleConfig
    seed: int
    prompter: Prompter
    examples: Sequence[Example]  # Of the validation split, if it has whole ones.

    def prompts(self) -> list[list[int]]:
        """Those of the flags; else what the first validation reply answers; else an empty one."""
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
