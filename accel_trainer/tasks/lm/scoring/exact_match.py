"""Exact match: generating the last reply of some validation examples, and comparing its answer with the reference's."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from accel_trainer import BatchDataset, Draw, Evaluator, ExtraValidation, UsageError, printable
from accel_trainer.tasks.lm.chat.chat import THINK_END
from accel_trainer.tasks.lm.config import ScoreConfig
from accel_trainer.tasks.lm.data.datasets import WholeExamples
from accel_trainer.tasks.lm.data.packing import UNKNOWN, Example
from accel_trainer.tasks.lm.serving.generate import before_stop, generate_greedily
from accel_trainer.tasks.lm.serving.prompts import Prompter
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)


# As in -$1,234.50, perhaps before a full stop. Commas count only between groups of three, so 1,2 is not 12.
_NUMBER = re.compile(r"(?P<sign>[-+]?)\$?(?P<digits>(\d{1,3}(,\d{3})+|\d+)(\.\d+)?|\.\d+)\.?")

FLAG = "--score.answers"
PROMPTS_PER_BATCH = 32
REPLIES_SHOWN = 3
CHARACTERS_SHOWN = 60

#: What the model wrote, by the index of the problem.
Replies = dict[int, str]


# The answer in a reply


def answer_in(reply: str, pattern: str | None) -> str | Decimal | None:
    """The reply's answer, in a form in which two can be compared, or None if it holds none."""
    _, _, conclusion = reply.rpartition(THINK_END)
    if pattern is None:
        return _single_spaced(conclusion) or None
    picked = [_single_spaced(_picked_by(match)) for match in re.finditer(pattern, conclusion)]
    answers = [text for text in picked if text]  # A pattern such as \d* also matches nothing, everywhere.
    return _as_number_if_possible(answers[-1]) if answers else None


def _picked_by(match: re.Match[str]) -> str:
    """The first group that took part, or all of the match if the pattern has no groups."""
    if not match.groups():
        return match[0]
    return next((group for group in match.groups() if group is not None), "")


def _single_spaced(text: str) -> str:
    return " ".join(text.split())


def _as_number_if_possible(text: str) -> str | Decimal:
    number = _NUMBER.fullmatch(text)
    if number is None:
        return text
    return Decimal(number["sign"] + number["digits"].replace(",", ""))


# Generating and comparing replies


class Problem(NamedTuple):
    number: int  # Of the validation example, from 1.
    prompt: list[int]
    reference: str
    reference_tokens: int


def answer_validation(config: ScoreConfig, prompter: Prompter, examples: WholeExamples) -> ExtraValidation:
    if len(examples) == 0:
        raise UsageError(
            f"{FLAG} needs validation examples that have a prompt and a reply, such as pairs or chats. "
            "Name some with --data.val-path, or leave the flag out."
        )
    if len(examples) < config.answers:
        log.warning("%s %d: there are only %d validation examples.", FLAG, config.answers, len(examples))
    first_examples = [examples[index] for index in range(min(config.answers, len(examples)))]
    problems = _problems(first_examples, config, prompter)
    _warn_of_long_references(problems, config.max_tokens)
    if prompter.adapter.config.model.kind == "own":
        _try_generating(prompter)

    problems.sort(key=lambda problem: len(problem.prompt))  # So that a batch's prompts are of much the same length.
    batch_size = prompter.adapter.config.eval.batch_size or PROMPTS_PER_BATCH
    return ExtraValidation(_Indices(len(problems)), partial(AnswerEvaluator, config, prompter, problems), batch_size)


def _problems(examples: list[Example], config: ScoreConfig, prompter: Prompter) -> list[Problem]:
    """The examples whose reference is whole and holds an answer. The others are counted in a warning."""
    tokenizer = prompter.tokenizer
    ends = _reply_ends(tokenizer)
    problems = []
    left_out: dict[str, list[int]] = defaultdict(list)
    for number, example in enumerate(examples, 1):
        prompt, reply = _last_exchange(example)
        if not tokenizer.stop and ends & set(reply[:-1]):
            raise UsageError(
                f"{FLAG}: this tokenizer ends a reply with a line end, and that of validation example {number} has "
                "several lines. Use one with an end token, such as --data.tokenizer bpe."
            )
        reference = before_stop(reply, ends)
        fills_the_context = len(example.tokens) > prompter.adapter.row_length() and example.trained[-1]
        if fills_the_context and reference == reply:
            left_out["were truncated to --data.context"].append(number)
        elif UNKNOWN in reference:
            left_out["have characters that the model lacks"].append(number)
        elif answer_in(text := tokenizer.decode(reference), config.pattern) is None:
            left_out["do not match --score.pattern" if config.pattern else "are empty"].append(number)
        else:
            known_prompt = [tokenizer.filler if token == UNKNOWN else token for token in prompt]
            problems.append(Problem(number, known_prompt, text, len(reference)))

    reasons = "; ".join(
        f"{len(numbers)} {why} (the first is validation example {numbers[0]})" for why, numbers in left_out.items()
    )
    if not problems:
        raise UsageError(f"{FLAG} has no reference to compare with: {reasons}. `accel-trainer inspect` shows them.")
    if left_out:
        log.warning("%s scores %d of %d references, because %s.", FLAG, len(problems), len(examples), reasons)
    return problems


class _Exchange(NamedTuple):
    prompt: list[int]
    reply: list[int]


def _last_exchange(example: Example) -> _Exchange:
    """The last run of trained tokens, and all that comes before it."""
    stop = np.flatnonzero(example.trained)[-1] + 1
    last_untrained = np.flatnonzero(~example.trained[:stop]).max(initial=0)
    tokens = example.tokens.tolist()
    return _Exchange(tokens[: last_untrained + 1], tokens[last_untrained + 1 : stop])


def _reply_ends(tokenizer: Tokenizer) -> set[int]:
    """Characters and bytes have no end token, and end a reply with a line end."""
    return set(tokenizer.stop or tokenizer.end[-1:])


def _warn_of_long_references(problems: list[Problem], max_tokens: int) -> None:
    lengths = [problem.reference_tokens for problem in problems if problem.reference_tokens > max_tokens]
    if lengths:
        message = "%d reference(s) are longer than --score.max-tokens %d, where replies are cut. The longest has %d."
        log.warning(message, len(lengths), max_tokens, max(lengths))


def _try_generating(prompter: Prompter) -> None:
    """Generate on a spare copy, so that a model which returns no logits is refused before it is trained."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        model = prompter.adapter.build().eval()
        prompter.adapter.decoding(model, [prompter.tokenizer.filler]).next_logits()


class _Indices(BatchDataset):
    """A batch only says which problems are to be answered."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def batch(self, draw: Draw) -> list[int]:
        return draw.indices.tolist()


class AnswerEvaluator(Evaluator):
    def __init__(self, config: ScoreConfig, prompter: Prompter, problems: list[Problem]) -> None:
        self.config = config
        self.prompter = prompter
        self.problems = problems
        self._replies: Replies = {}

    def update(self, model: nn.Module, batch: list[int]) -> None:
        tokenizer = self.prompter.tokenizer
        start = partial(self.prompter.reply_decoding, model)
        prompts = [self.problems[index].prompt for index in batch]
        stop = self.prompter.stop_tokens() | _reply_ends(tokenizer)
        replies = generate_greedily(start, prompts, tokenizer.size, self.config.max_tokens, stop)
        for index, reply in zip(batch, replies, strict=True):
            self._replies[index] = tokenizer.decode(reply)

    def state(self) -> Replies:
        return self._replies

    def compute(self, states: Sequence[Replies]) -> dict[str, float]:
        answered = [(self.problems[index], reply) for state in states for index, reply in state.items()]
        answered.sort(key=lambda pair: pair[0].number)
        shown = [self._described(problem, reply) for problem, reply in answered[:REPLIES_SHOWN]]
        log.info("The first generated answers:\n%s", printable("\n".join(shown)))
        right = sum(self._is_right(problem, reply) for problem, reply in answered)
        return {"exact_match": right / len(answered)}

    def _is_right(self, problem: Problem, reply: str) -> bool:
        return answer_in(reply, self.config.pattern) == answer_in(problem.reference, self.config.pattern)

    def _described(self, problem: Problem, reply: str) -> str:
        verdict = "right" if self._is_right(problem, reply) else "wrong"
        return f"  {verdict}: {_ending(reply)!r}, for {_ending(problem.reference)!r}"


def _ending(text: str) -> str:
    """The end of the text, which is where the answer usually is."""
    return text if len(text) <= CHARACTERS_SHOWN else "..." + text[-CHARACTERS_SHOWN:]
