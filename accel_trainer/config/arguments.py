"""Reading a command line into a dataclass, through tyro, with its complaints as UsageError."""

import dataclasses
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any, Generic, NamedTuple, TypeVar

import tyro

from accel_trainer.config.tree import flag
from accel_trainer.errors import UsageError

T = TypeVar("T")

_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
_FLAG_WITH_VALUE = re.compile(r"--[\w.-]+=")


class PartlyParsed(NamedTuple, Generic[T]):
    known: T
    rest: list[str]


def parse_arguments(kind: type[T], argv: Sequence[str], prog: str) -> T:
    """The arguments of a task's own command, such as `predict`. Each field of the dataclass `kind` is a flag.

    A field's docstring is its help, and `tyro.conf.Positional` marks one that is given without a flag.
    A flag may be shortened, as long as no other begins in the same way.
    """
    words, literal = _split_at_double_dash(argv)
    texts = [word for word in words if _is_text(word)]
    flags = _flags_of(kind)
    others = [_spelled_out(word, flags) for word in words if not _is_text(word)]
    if texts or literal:
        others += ["--", *texts, *literal]
    with complaints_as_errors():
        return tyro.cli(kind, args=others, prog=prog, config=help_style(others))


def help_style(words: Sequence[str]) -> tuple[Any, ...]:
    """tyro's markers for these words. None may be typed as a value, but would only clutter --help."""
    return (tyro.conf.DisallowNone,) if {"-h", "--help"} & set(words) else ()


def parse_known(kind: Any, argv: Sequence[str], prog: str | None) -> PartlyParsed[Any]:
    """What `kind` has a field for. The other words, --help among them, are left in order for the next parser."""
    words, literal = _split_at_double_dash(argv)
    with complaints_as_errors():
        known, unknown = tyro.cli(kind, args=words, prog=prog, return_unknown_args=True, add_help=False)
    return PartlyParsed(known, [*unknown, "--", *literal] if literal else unknown)


@contextmanager
def complaints_as_errors() -> Iterator[None]:
    """Around tyro, which prints its complaint and exits. After --help it still exits."""
    complaint = io.StringIO()
    try:
        with redirect_stderr(complaint):
            yield
    except SystemExit as error:
        if not error.code:
            raise
        raise UsageError("\n" + _COLOUR_CODE.sub("", complaint.getvalue().strip())) from None


def _flags_of(kind: Any, prefix: str = "") -> list[str]:
    flags = []
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.type):
            flags += _flags_of(field.type, f"{prefix}{field.name}.")
        else:
            flags.append(flag(prefix + field.name))
    return flags


def _spelled_out(word: str, flags: list[str]) -> str:
    """`--temp=0` gives `--temperature=0`."""
    name, equals, value = word.partition("=")
    meant = [whole for whole in flags if whole.startswith(name)]
    if name.startswith("--") and len(meant) == 1:
        return meant[0] + equals + value
    return word


def _is_text(word: str) -> bool:
    """Such as a prompt that begins with a dash. No flag has a space in its name."""
    return word.startswith("-") and " " in word and not _FLAG_WITH_VALUE.match(word)


class _Words(NamedTuple):
    ordinary: list[str]
    literal: list[str]  # Those after `--`, none of which is a flag.


def _split_at_double_dash(argv: Sequence[str]) -> _Words:
    words = list(argv)
    if "--" not in words:
        return _Words(words, [])
    dashes = words.index("--")
    return _Words(words[:dashes], words[dashes + 1 :])
