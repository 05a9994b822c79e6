"""Text as users save it, and tables of it."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel_trainer import BinaryFileError, UsageError, counted, decode, text_table
from accel_trainer.io import text


def decoded(content, encoding=None):
    return "".join(decode(io.BytesIO(content), "a.txt", encoding, "--encoding"))


@given(
    lines=st.lists(st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1), max_size=6),
    end=st.sampled_from(["\n", "\r\n", "\r", "\r\r\n", "\r\r\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
    block=st.integers(1, 9),
)
def test_joined_files_give_the_same_lines_wherever_a_block_ends(lines, end, encoding, block):
    content = b"".join(f"\ufeff{line}{end}".encode(encoding) for line in lines)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "BLOCK_CHARACTERS", block)
        assert decoded(content, "cp1252") == "".join(f"{line}\n" for line in lines)


@pytest.mark.parametrize(
    ("content", "encoding", "kind", "words"),
    [
        (b"a\r\nb\r\ncaf\xe9", None, UsageError, "a.txt, line 3: byte 0xe9 is not utf-8.*--encoding"),
        (b"a\n\x81", "cp1252", UsageError, "line 2: byte 0x81 is not cp1252"),
        ("abc".encode("utf-16") + b"d", None, UsageError, "is not utf-16"),
        (b"abc", "utf-99", UsageError, "unknown encoding"),
        (b"abc", "hex", UsageError, "unknown encoding"),
        ("abc".encode("utf-16-le"), None, BinaryFileError, "UTF-16 without a byte order mark"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\r", None, BinaryFileError, "binary"),
    ],
)
def test_what_is_not_text_is_named(content, encoding, kind, words):
    with pytest.raises(kind, match=words):
        decoded(content, encoding)


def test_utf_16_without_a_mark_is_read_when_it_is_named():
    assert decoded("é\r\n".encode("utf-16-be"), "utf-16-be") == "é\n"


def test_the_callers_file_stays_open():
    file = io.BytesIO(b"abc")
    assert "".join(decode(file, "a.txt")) == "abc" and not file.closed


def test_a_table_lines_up_wide_letters_and_reads_no_markup():
    table = text_table(["", "AP"], [["[bold]:cat:", "0.5"], ["猫", 10.25]])
    assert table.splitlines() == ["                AP", "[bold]:cat:    0.5", "猫           10.25"]


def test_a_count_agrees_with_its_noun():
    shown = [counted(1, "chat"), counted(0, "chat"), counted(2000, "chat"), counted(2, "process", "processes")]
    assert shown == ["1 chat", "0 chats", "2,000 chats", "2 processes"]
