"""Reading text, tokenising it and cutting it into windows."""

import gzip
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from harness import cli
from hypothesis import given
from hypothesis import strategies as st

from accel_trainer import Draw, Progress, UsageError
from accel_trainer.tasks.lm.config import TextConfig
from accel_trainer.tasks.lm.data.datasets import Windows
from accel_trainer.tasks.lm.data.packing import IGNORED, Packer
from accel_trainer.tasks.lm.readers.sources import open_sources, python_documentation
from accel_trainer.tasks.lm.tokenizers.tokenizer import ByteTokenizer, CharTokenizer


def read_corpus(path, flag, encoding):
    return "".join(text for _, text in open_sources(path, flag, TextConfig(encoding=encoding))["train"].rows())


letters = st.characters(categories=["L", "N", "P", "S"])
lines = st.lists(st.text(letters, min_size=1), min_size=1, max_size=4)
encodings = st.sampled_from(
    [("utf-8", ""), *((name, "\ufeff") for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le"))]
)


@given(lines, st.sampled_from(["\n", "\r\n", "\r"]), encodings, st.sampled_from(["NFC", "NFD"]))
def test_any_line_end_mark_and_language_gives_the_same_text(tmp_path_factory, lines, end, encoding, form):
    path = tmp_path_factory.mktemp("text") / "a.txt"
    path.write_bytes((encoding[1] + unicodedata.normalize(form, end.join(lines))).encode(encoding[0]))
    assert read_corpus(str(path), "--data.path", None) == unicodedata.normalize("NFC", "\n".join(lines))


@given(st.text())
def test_tokenizers_give_the_text_back_and_know_its_size_in_bytes(text):
    for tokenizer in (CharTokenizer().extended([text]), ByteTokenizer()):
        tokens = tokenizer.encode(text).tolist()
        assert tokenizer.decode(tokens) == text
        assert sum(tokenizer.byte_lengths[token] for token in tokens) == len(text.encode())


def test_a_folder_is_read_in_order_without_hidden_and_binary_files(tmp_path):
    (tmp_path / "b").mkdir()
    files = {
        "c.md": b"third",
        "a.txt": b"first",
        "b/x": b"second\r\n",
        ".DS_Store": b"no",
        "d.png": b"\x89PNG\0",
        "e": b"",
        "f.bin": bytes(range(1, 8)) * 9,
        "g.bin": bytes([200, 1, 2, 3]) * 9,
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert read_corpus(str(tmp_path), "--data.path", None) == "first\nsecond\nthird"


def test_an_empty_path_is_not_the_working_folder():
    Path("a.txt").write_text("some text")
    with pytest.raises(UsageError, match=r"--data\.path is empty"):
        read_corpus("", "--data.path", None)


def test_another_encoding_is_never_guessed():
    Path("a.txt").write_bytes("one\ncafé".encode("cp1252"))
    with pytest.raises(UsageError, match=r"a\.txt, line 2.*--data\.encoding"):
        read_corpus("a.txt", "--data.path", None)
    assert read_corpus("a.txt", "--data.path", "cp1252") == "one\ncafé"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"", "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        (gzip.compress(b"text" * 999, mtime=0), "binary"),
        ("some text".encode("utf-16-le") * 99, "UTF-16"),
        (b"only a few words", "too short"),
    ],
    ids=["missing", "empty", "blank", "binary", "unmarked", "short"],
)
def test_an_unusable_file_is_refused_before_anything_is_written(run, content, cause):
    if content is not None:
        Path("a.txt").write_bytes(content)
    cli("lm --data.path a.txt --out", run, ok=False).refused("a.txt", cause)
    assert not run.exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_text_of_many_blocks_is_read_whole_and_a_late_error_has_its_line(encoding):
    text = "Größe 猫e\u0301 and so\r\n" * 150_000
    Path("a.txt").write_bytes(text.encode(encoding))
    assert read_corpus("a.txt", "--data.path", None) == "Größe 猫é and so\n" * 150_000
    Path("a.txt").write_bytes(text.encode() + b"caf\xe9 \n")
    with pytest.raises(UsageError, match="line 150001"):
        read_corpus("a.txt", "--data.path", None)


def everything(windows, epoch=0):
    indices = np.arange(len(windows))
    return windows.batch(Draw(indices, np.full_like(indices, epoch), indices.astype(np.uint64), Progress(0, 0, 1)))


@given(st.integers(2, 200), st.integers(1, 20))
def test_validation_windows_score_every_token_but_the_first_once(length, context):
    batch = everything(Windows(np.arange(length), None, Packer(context, may_pack=lambda: False), training=False))
    assert batch["input_ids"].shape[1] == batch["targets"].shape[1] == context
    scored = batch["targets"] != IGNORED
    assert batch["targets"][scored].tolist() == list(range(1, length))
    assert (batch["input_ids"][:, : scored.shape[1]][scored] + 1 == batch["targets"][scored]).all()


def test_training_windows_are_cut_at_new_places_each_epoch():
    windows = Windows(np.arange(1000), None, Packer(16, may_pack=lambda: False), training=True)
    assert len({int(everything(windows, epoch)["input_ids"][0, 0]) for epoch in range(4)}) == 4
    assert len(set(everything(windows, 3)["targets"].flatten().tolist())) == len(windows) * 16


def test_the_default_text_is_real_and_its_validation_part_is_not_in_its_training_part():
    text = python_documentation()
    cut = int(0.9 * len(text))
    paragraphs = [paragraph for paragraph in text[cut:].split("\n\n")[1:] if len(paragraph) > 100]
    assert len(text) > 200_000 and "statement" in text
    assert sum(paragraph in text[:cut] for paragraph in paragraphs) < 0.02 * len(paragraphs)
