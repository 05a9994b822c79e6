"""Multiple-choice accuracy, as lm-evaluation-harness defines it: the likeliest continuation is the model's choice."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from accel_trainer import BatchDataset, Draw, Evaluator, ExtraValidation, UsageError
from accel_trainer.tasks.lm.data.packing import UNKNOWN, Example, Packer, SequenceBatch, Tokens
from accel_trainer.tasks.lm.generation.decoding import POSITIONS_IF_UNSTATED
from accel_trainer.tasks.lm.models.adapter import ModelAdapter
from accel_trainer.tasks.lm.readers.questions import FLAG, Question, read_questions
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

DELIMITER = " "  # Between a question and a choice.
QUESTIONS_PER_BATCH = 8

#: The log-likelihood of each choice, by the index of the question.
LogLikelihoods = dict[int, list[float]]


def choice_validation(path: str, adapter: ModelAdapter, tokenizer: Tokenizer) -> ExtraValidation:
    if adapter.config.model.kind == "own":
        raise UsageError(
            f"{FLAG} needs each token's probability, and --model.name {adapter.config.model.name} gives only a mean "
            "loss. Leave the flag out, or use --score.answers."
        )
    questions = read_questions(path)
    encoder = _Encoder(tokenizer, _most_inputs(adapter))
    encoded = [encoder.encode(question) for question in questions]
    _warn_of(questions, [question.was_cut for question in encoded], f"lose their start, to fit {encoder.limit} tokens")
    _warn_of(
        questions,
        [question.has_unknown for question in encoded],
        "have characters that the model lacks, which are read as spaces and not scored",
    )
    dataset = ChoiceDataset([question.examples for question in encoded], adapter, tokenizer.filler)
    batch_size = adapter.config.eval.batch_size or QUESTIONS_PER_BATCH
    return ExtraValidation(dataset, partial(ChoiceEvaluator, adapter, questions), batch_size)


def _most_inputs(adapter: ModelAdapter) -> int:
    """A transformers model is given all that it can take, whatever it is trained on here."""
    if adapter.config.model.kind == "transformers":
        return adapter.max_positions() or max(POSITIONS_IF_UNSTATED, adapter.row_length())
    return adapter.row_length()


def _warn_of(questions: list[Question], affected: list[bool], what: str) -> None:
    if any(affected):
        first = questions[affected.index(True)].where
        log.warning("%s: %d question(s) %s; the first is %s.", FLAG, sum(affected), what, first)


def _distinct(choices: list[str]) -> list[str]:
    """A repeated choice is scored once, so that it ties with itself exactly and the first wins."""
    return list(dict.fromkeys(choices))


class _Encoded(NamedTuple):
    examples: list[Example]  # One for each distinct choice, whose tokens are the trained ones.
    was_cut: bool
    has_unknown: bool


@dataclass(frozen=True)
class _Encoder:
    tokenizer: Tokenizer
    limit: int  # The most inputs.

    def encode(self, question: Question) -> _Encoded:
        """A choice's tokens are those by which the whole text is longer than the question without its last spaces."""
        whole_texts = [question.text + DELIMITER + choice for choice in _distinct(question.choices)]
        context, *wholes = self.tokenizer.encode_all([question.text.rstrip(), *whole_texts])
        continuations = [whole[len(context) :] for whole in wholes]
        context = np.concatenate([self._start_for(question.text), context]).astype(np.int64)
        return _Encoded(
            examples=[self._example(context, continuation, question.where) for continuation in continuations],
            was_cut=len(context) + max(map(len, continuations)) > self.limit + 1,
            has_unknown=any((whole.astype(np.int64) == UNKNOWN).any() for whole in wholes),
        )

    def _start_for(self, text: str) -> Sequence[int]:
        start = self.tokenizer.start
        return () if text.startswith(self.tokenizer.decode(start)) else start

    def _example(self, context: Tokens, continuation: Tokens, where: str) -> Example:
        if len(context) == 0 or len(continuation) == 0:
            raise UsageError(f"{where}: the tokenizer makes no tokens of the question or of a choice. Remove the row.")
        if len(continuation) > self.limit:
            raise UsageError(
                f"{where}: a choice has {len(continuation):,} tokens, and the model takes {self.limit:,}. "
                "Remove the row, or train with a longer --data.context."
            )
        tokens = np.concatenate([context, continuation])[-(self.limit + 1) :]  # The last token is a target alone.
        return Example(tokens, trained=np.arange(len(tokens)) >= len(tokens) - len(continuation))


class ChoiceBatch(TypedDict):
    questions: list[int]  # By index.
    sequences: SequenceBatch  # Their distinct choices, in order.


class ChoiceDataset(BatchDataset):
    def __init__(self, examples: list[list[Example]], adapter: ModelAdapter, filler: int) -> None:
        self.examples = examples
        self.adapter = adapter
        self.filler = filler

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, draw: Draw) -> ChoiceBatch:
        examples = [example for index in draw.indices for example in self.examples[index]]
        row_length = max(len(example.tokens) - 1 for example in examples)
        packer = Packer(row_length, self.adapter.may_pack, self.filler)
        return ChoiceBatch(questions=draw.indices.tolist(), sequences=packer.sequences(examples))


class ChoiceEvaluator(Evaluator):
    def __init__(self, adapter: ModelAdapter, questions: list[Question]) -> None:
        self.adapter = adapter
        self.questions = questions
        self._indices: list[int] = []
        self._log_likelihoods: list[Tensor] = []  # They stay on the device, to be fetched once.

    def update(self, model: nn.Module, batch: ChoiceBatch) -> None:
        self._indices += batch["questions"]
        self._log_likelihoods.append(self.adapter.sequence_log_probs(model, batch["sequences"]))

    def state(self) -> LogLikelihoods:
        if not self._indices:
            return {}
        values = iter(torch.cat(self._log_likelihoods).tolist())
        state = {}
        for index in self._indices:
            choices = self.questions[index].choices
            by_choice = {choice: next(values) for choice in _distinct(choices)}
            state[index] = [by_choice[choice] for choice in choices]
        return state

    def compute(self, states: Sequence[LogLikelihoods]) -> dict[str, float]:
        right = []
        right_per_character = []
        for state in states:
            for index, values in state.items():
                question = self.questions[index]
                characters = [len(choice) for choice in question.choices]
                right.append(_credit(np.array(values), question.gold))
                right_per_character.append(_credit(np.array(values) / characters, question.gold))
        return {"choice_accuracy": float(np.mean(right)), "choice_accuracy_norm": float(np.mean(right_per_character))}


def _credit(scores: np.ndarray, gold: int) -> float:
    """A model that gives NaN has chosen nothing, though argmax would say the first."""
    if np.isnan(scores).any():
        return math.nan
    return float(scores.argmax() == gold)
