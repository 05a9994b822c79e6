"""Reading a file of multiple-choice questions, in any of the usual layouts."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import takewhile
from string import ascii_uppercase
from typing import Any, NamedTuple

from accel_trainer import UsageError
from accel_trainer.tasks.lm.config import TextConfig
from accel_trainer.tasks.lm.readers.sources import Source, open_sources

log = logging.getLogger(__name__)

FLAG = "--score.choices"
QUESTION_FIELDS = ("query", "question", "ctx")
CHOICE_FIELDS = ("choices", "options", "endings")
ANSWER_FIELDS = ("gold", "answer", "label", "answerKey")
_SPELLINGS = {name.lower(): name for name in (*QUESTION_FIELDS, *CHOICE_FIELDS, *ANSWER_FIELDS, *ascii_uppercase)}


class Question(NamedTuple):
    where: str
    text: str
    choices: list[str]
    gold: int  # The right choice, by index.


class _Choices(NamedTuple):
    texts: list[str]
    labels: list[str]  # Empty if the row gives them none.


class _Item(NamedTuple):
    """A question whose answer is still as it was written."""

    where: str
    text: str
    choices: _Choices
    answer_field: str
    answer: str


#: The ways to write an answer. Each gives what it would call the choices.
_NOTATIONS: dict[str, Callable[[_Choices], list[str]]] = {
    "a label": lambda choices: choices.labels,
    "an index from 0": lambda choices: [str(index) for index in range(len(choices.texts))],
    "a letter": lambda choices: list(ascii_uppercase[: len(choices.texts)]),
    "a small letter": lambda choices: list(ascii_uppercase[: len(choices.texts)].lower()),
    "a choice's text": lambda choices: [text.strip() for text in choices.texts],
}


def read_questions(path: str) -> list[Question]:
    items = []
    unused: dict[str, None] = {}
    for where, row in _source(path).rows():
        if not isinstance(row, Mapping):
            raise UsageError(f"{where}: a row of {FLAG} must be an object with a question, choices and an answer.")
        fields = {_usual_spelling(name): value for name, value in row.items() if value is not None}
        items.append(_take_item(fields, where))
        unused |= dict.fromkeys(fields)
    if not items:
        raise UsageError(f"{FLAG} {path} holds no questions.")
    if unused:
        log.warning("%s %s: these fields are not used: %s.", FLAG, path, ", ".join(unused))

    by_field = defaultdict(list)
    for item in items:
        by_field[item.answer_field].append(item)
    notations = {field: _notation_of(members) for field, members in by_field.items()}
    return [
        Question(item.where, item.text, item.choices.texts, _gold(item, notations[item.answer_field])) for item in items
    ]


def _source(path: str) -> Source:
    sources = open_sources(path, FLAG, TextConfig())  # The --data flags describe other files.
    if len(sources) > 1:
        raise UsageError(f"{FLAG} {path} has several splits: {', '.join(sources)}. Name the file of one.")
    (source,) = sources.values()
    if source.is_text:
        raise UsageError(f"{FLAG} {path} is plain text. Give rows, in a .jsonl, .json, .csv or .parquet file.")
    return source


# One row


def _usual_spelling(field: str) -> str:
    return _SPELLINGS.get(field.strip().lower(), field)


def _take_item(fields: dict[str, Any], where: str) -> _Item:
    """Read a question, and remove from `fields` those that it uses."""
    question_field = _one_of(QUESTION_FIELDS, fields, where)
    question = _text(fields.pop(question_field), f"`{question_field}`", where)
    choices = _take_choices(fields, where)
    if len(choices.texts) < 2:
        raise UsageError(f"{where}: a question needs two choices or more, and this has {len(choices.texts)}.")
    answer_field = _one_of(ANSWER_FIELDS, fields, where)
    answer = _text(fields.pop(answer_field), f"`{answer_field}`", where).strip()
    if answer not in (*choices.labels, *map(str.strip, choices.texts)):
        answer = answer.removesuffix(".0")  # As pandas writes an index from a column that once had a gap.
    return _Item(where, question, choices, answer_field, answer)


def _one_of(names: tuple[str, ...], fields: dict[str, Any], where: str) -> str:
    present = [name for name in names if name in fields]
    if not present:
        raise UsageError(f"{where}: {FLAG} needs one of the fields {', '.join(names)}, and the row has none.")
    first, *others = present
    for other in others:
        if fields[other] != fields[first]:
            raise UsageError(f"{where}: `{first}` and `{other}` differ, and either could be meant. Remove one.")
    return first


def _text(value: Any, what: str, where: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise UsageError(f"{where}: {what} must be one text or number, and not {str(value)[:40]}.")
    if not str(value).strip():
        raise UsageError(f"{where}: {what} is empty. Mend or remove the row.")
    return str(value)


def _take_choices(fields: dict[str, Any], where: str) -> _Choices:
    if "A" in fields and not any(name in fields for name in CHOICE_FIELDS):  # A column for each.
        columns = {letter: fields.pop(letter) for letter in list(takewhile(fields.__contains__, ascii_uppercase))}
        return _choices({letter: cell for letter, cell in columns.items() if cell != ""}, where)
    value = fields.pop(_one_of(CHOICE_FIELDS, fields, where))
    if isinstance(value, str):  # A table's cell.
        try:
            value = json.loads(value, parse_int=str, parse_float=str)
        except (ValueError, RecursionError):
            raise UsageError(f'{where}: the choices must be a JSON list, such as ["yes", "no"].') from None
    return _choices(value, where)


def _choices(value: Any, where: str) -> _Choices:
    match value:
        case {"text": list(texts), "label": list(labels)} if len(texts) == len(labels):
            pass
        case dict() if "text" not in value:  # By their labels. Parquet fills in those of other rows with None.
            labels = [label for label, text in value.items() if text is not None]
            texts = [value[label] for label in labels]
        case [dict(), *_] if all(isinstance(choice, dict) for choice in value):
            texts = [choice.get("text") for choice in value]
            labels = [choice.get("label") for choice in value]
        case list():
            texts = value
            labels = []
        case _:
            raise UsageError(f"{where}: the choices must be a list, or lists of `text` and `label` of one length.")
    choices = _Choices(
        texts=[_text(text, "a choice", where) for text in texts],
        labels=[_text(label, "a choice's label", where).strip() for label in labels],
    )
    if len(set(choices.labels)) < len(choices.labels):
        raise UsageError(f"{where}: two choices have the same label. Rename one.")
    return choices


# The answers


def _notation_of(items: list[_Item]) -> str:
    """The notation that all these answers are in. A row alone cannot tell: "2" may be an index, a label or a text."""
    possible = list(_NOTATIONS)
    for item in items:
        fitting = [notation for notation in _NOTATIONS if item.answer in _NOTATIONS[notation](item.choices)]
        if not fitting:
            raise UsageError(
                f"{item.where}: the answer {item.answer[:40]!r} is none of the {len(item.choices.texts)} choices. "
                "Give an index from 0, a letter, or the choice's label or text."
            )
        if not set(fitting) & set(possible):
            raise UsageError(
                f"{item.where}: the answer {item.answer[:40]!r} is {fitting[0]}, but in the rows before it is "
                f"{possible[0]}. Write them all in one way."
            )
        possible = [notation for notation in possible if notation in fitting]

    first, *others = possible
    if first != "a label":  # Labels are there to be answered with, even if they are numbers.
        for other in others:
            _require_agreement(items, first, other)
    return first


def _require_agreement(items: list[_Item], first: str, second: str) -> None:
    for item in items:
        if _gold(item, first) != _gold(item, second):
            raise UsageError(
                f"{item.where}: the answer {item.answer!r} may be {first} or {second}, and no row settles which. "
                'Label the choices, as in {"text": ["2", "1"], "label": ["A", "B"]}, and answer with the label.'
            )


def _gold(item: _Item, notation: str) -> int:
    return _NOTATIONS[notation](item.choices).index(item.answer)
