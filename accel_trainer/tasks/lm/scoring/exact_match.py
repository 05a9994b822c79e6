"""Exact match: generating the last reply of some validation examples, and comparing its answer with the reference's."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from accel_trainer import BatchDataset, Draw, Evaluator, ExtraValidation, UsageError, printable, replace_file
from accel_trainer.tasks.lm.chat.chat import THINK_END
from accel_trainer.tasks.lm.config import ScoreConfig
from accel_trainer.tasks.lm.data.datasets import WholeExamples
from accel_trainer.tasks.lm.data.packing import UNKNOWN, Example
from accel_trainer.tasks.lm.generation.engine import before_stop
from accel_trainer.tasks.lm.generation.sampling import Sampling
from accel_trainer.tasks.lm.serving.prompts import Prompter
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)


# As in -$1,234.50, perhaps before a full stop. Commas count only between groups of three, so 1,2 is not 12.
_NUMBER = re.compile(r"(?P<sign>[-+]?)\$?(?P<digits>(\d{1,3}(,\d{3})+|\d+)(\.\d+)?|\.\d+)\.?")

FLAG = "--score.answers"
PROMPTS_PER_BATCH = 32
REPLIES_SHOWN = 3
CHARACTERS_SHOWN = 60
WRONG_REPORTED = 5
CHARACTERS_REPORTED = 600
EVIDENCE_FILE = "predictions/val.jsonl"


# The answer in a reply


def answer_in(reply: str, pattern: str | None) -> str | Decimal | None:
    """The reply's answer, in a form in which two can be compared, or None if it holds none."""
    _, _, conclusion = reply.rpartition(THINK_END)
    if pattern is None:
        return _single_spaced(conclusion) or None
    picked = [_single_spaced(_picked_by(match)) for match in re.finditer(pattern, conclusion)]
    answers = [text for text in picked if text]  # A pattern such as \d* also matches nothing, everywhere.
    return _as_number_if_possible(answers[-1]) if answers else None


def matches(reply: str, reference: str, pattern: str | None) -> bool:
    """Whether the two have one answer. A reference in which the pattern finds none is the bare answer."""
    wanted = answer_in(reference, pattern)
    if wanted is None:
        wanted = _as_number_if_possible(_single_spaced(reference))
    return answer_in(reply, pattern) == wanted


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


class Verdict(NamedTuple):
    """A row of EVIDENCE_FILE."""

    example: int  # Of the validation split, from 1.
    prompt: str
    reply: str
    answer: str | None  # What was picked out of the reply.
    reference: str
    reference_answer: str
    correct: bool


class ExactMatch:
    def __init__(self, config: ScoreConfig, prompter: Prompter, examples: WholeExamples) -> None:
        self.config = config
        self.prompter = prompter
        self.problems = _checked_problems(config, prompter, examples)
        self.problems.sort(key=lambda problem: len(problem.prompt))  # So that a batch's are of much the same length.
        self.batch_size = prompter.adapter.config.eval.batch_size or PROMPTS_PER_BATCH

    def validation(self) -> ExtraValidation:
        return ExtraValidation(_Indices(len(self.problems)), partial(AnswerEvaluator, self), self.batch_size)

    def verdicts(self, model: nn.Module, indices: Sequence[int]) -> list[Verdict]:
        tokenizer = self.prompter.tokenizer
        problems = [self.problems[index] for index in indices]
        engine = self.prompter.engine(model, further_stops=reply_ends(tokenizer))
        prompts = self.prompter.numbered([problem.prompt for problem in problems])
        written = engine.generate(prompts, Sampling(self.config.max_tokens, temperature=0))
        replies = [tokenizer.decode(before_stop(tokens, engine.stop)) for (tokens,) in written]
        return list(map(self._judged, problems, replies))

    def _judged(self, problem: Problem, reply: str) -> Verdict:
        found, wanted = (answer_in(text, self.config.pattern) for text in (reply, problem.reference))
        prompt = self.prompter.tokenizer.decode(problem.prompt)
        answer = None if found is None else str(found)
        return Verdict(problem.number, prompt, reply, answer, problem.reference, str(wanted), found == wanted)

    def keep_evidence(self, model: nn.Module, folder: Path | None) -> str:
        """Answer all again, in validation's batches, and write EVIDENCE_FILE. Returns some wrong answers as a text."""
        indices = range(len(self.problems))
        batches = (indices[first : first + self.batch_size] for first in indices[:: self.batch_size])
        verdicts = sorted(verdict for batch in batches for verdict in self.verdicts(model, batch))
        if folder is not None:
            lines = (json.dumps(verdict._asdict(), ensure_ascii=False) + "\n" for verdict in verdicts)
            replace_file(folder / EVIDENCE_FILE, "".join(lines).encode(errors="backslashreplace"))
        wrong = [verdict for verdict in verdicts if not verdict.correct]
        heading = f"{len(wrong):,} of {len(verdicts):,} are wrong. {EVIDENCE_FILE} has them all."
        return "\n\n".join([heading, *map(_described, wrong[:WRONG_REPORTED])])


def _described(wrong: Verdict) -> str:
    given = "no answer" if wrong.answer is None else repr(_ending(wrong.answer))
    prompt, reply = (_ending(text.strip(), CHARACTERS_REPORTED) for text in (wrong.prompt, wrong.reply))
    return (
        f"Example {wrong.example}: {given}, for {_ending(wrong.reference_answer)!r}\nPrompt: {prompt}\nReply: {reply}"
    )


def _checked_problems(config: ScoreConfig, prompter: Prompter, examples: WholeExamples) -> list[Problem]:
    if len(examples) == 0 or not examples[0].trained.any():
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
    return problems


def _problems(examples: list[Example], config: ScoreConfig, prompter: Prompter) -> list[Problem]:
    """The examples whose reference is whole and holds an answer. The others are counted in a warning."""
    tokenizer = prompter.tokenizer
    ends = reply_ends(tokenizer)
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


def reply_ends(tokenizer: Tokenizer) -> set[int]:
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
        prompter.continued(model, [[prompter.tokenizer.filler]], Sampling(max_tokens=1))


class _Indices(BatchDataset):
    """A batch only says which problems are to be answered."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def batch(self, draw: Draw) -> list[int]:
        return draw.indices.tolist()


class AnswerEvaluator(Evaluator):
    def __init__(self, score: ExactMatch) -> None:
        self.score = score
        self._verdicts: list[Verdict] = []

    def update(self, model: nn.Module, batch: list[int]) -> None:
        self._verdicts += self.score.verdicts(model, batch)

    def state(self) -> list[Verdict]:
        return self._verdicts

    def compute(self, states: Sequence[list[Verdict]]) -> dict[str, float]:
        verdicts = sorted(verdict for state in states for verdict in state)
        shown = [
            f"  {'right' if each.correct else 'wrong'}: {_ending(each.reply)!r}, for {_ending(each.reference)!r}"
            for each in verdicts[:REPLIES_SHOWN]
        ]
        log.info("The first generated answers:\n%s", printable("\n".join(shown)))
        return {"exact_match": sum(verdict.correct for verdict in verdicts) / len(verdicts)}


def _ending(text: str, characters: int = CHARACTERS_SHOWN) -> str:
    """The end of the text, which is where the answer usually is."""
    return text if len(text) <= characters else "..." + text[-characters:]
