"""Rows in every format, the token cache, chats and streams."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tiny_models
from harness import real_data
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tiny_models import write_rows

from accel_trainer import Draw, Progress, UsageError, parse
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.readers.json_rows import json_rows
from accel_trainer.tasks.lm.readers.rows import read_blocks
from accel_trainer.tasks.lm.task import LanguageModelTask

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ROWS = [{"q": "007", "a": 'He said, "no";\nthen 猫.'}, {"q": "NA", "a": "null"}, {"q": "x,y", "a": "1.50"}]
EXPECTED = [(row["q"] + "\n", row["a"] + "\n") for row in ROWS]
FIELDS = "--data.prompt-field q --data.response-field a"


def task(flags):
    return LanguageModelTask(parse(LanguageModelConfig, f"--data.tokenizer byte --data.val-fraction 0 {flags}".split()))


def examples(flags, split="train"):
    """What is read and what is trained on, for each example."""
    lm = task(flags)
    data = lm.dataset(split)
    found = [data.examples(index)[0] for index in range(len(data))]
    return [
        tuple(lm.tokenizer.decode(tokens[mask].tolist()) for mask in (~trained, trained)) for tokens, trained in found
    ]


def as_csv(data, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(data[0]), **dialect)
    writer.writeheader()
    writer.writerows(data)
    return text.getvalue()


LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
FILES = {
    "a.jsonl": LINES.encode(),
    "blank.ndjson": LINES.replace("}\n", "}\r\n\r\n").encode("utf-8-sig"),
    "lines.json": LINES.encode("utf-16"),
    "array.json": json.dumps(ROWS, indent=2, ensure_ascii=False).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "number.jsonl": LINES.replace('"1.50"', "1.50").encode(),
    "a.csv": as_csv(ROWS).encode("utf-8-sig"),
    "semicolons.CSV": ("sep=;\n" + as_csv(ROWS, delimiter=";").replace("q;a", "Q ; A") + ";\n").encode(),
    "spaced.csv": as_csv(ROWS, delimiter="|").replace("|", "| ").encode(),
    "a.tsv": as_csv(ROWS, delimiter="\t").encode("utf-16"),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.csv.bz2": bz2.compress(as_csv(ROWS).encode()),
    "a.json.xz": lzma.compress(json.dumps(ROWS).encode()),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_examples(name):
    Path(name).write_bytes(FILES[name])
    assert examples(f"--data.path {name} {FIELDS}") == EXPECTED


def test_parquet_zstd_saved_sets_folders_and_globs_do_too():
    import datasets

    Path("a.jsonl.zst").write_bytes(zstd.compress(LINES.encode()))
    table = datasets.Dataset.from_list(ROWS)
    table.to_parquet("a[1].parquet")
    table.save_to_disk("saved")
    Path("parts").mkdir()
    Path("parts/README.md").write_text("About")
    write_rows("parts/1.jsonl", ROWS[:2])
    Path("parts/2.csv").write_text(as_csv(ROWS[2:]))
    for path in ("a.jsonl.zst", "a[1].parquet", "saved", "parts", "parts/[12].*"):
        assert examples(f"--data.path {path} {FIELDS}") == EXPECTED, path


COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".lzma": partial(lzma.compress, format=lzma.FORMAT_ALONE),
    ".zst": zstd.compress,
    ".zstd": zstd.compress,
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_file_is_read_under_any_name_with_progress(suffix):
    content = COMPRESSORS[suffix](LINES.encode())
    for name in (f"a.jsonl{suffix}", f"b.jsonl{suffix}".upper(), f"c[1]*?.jsonl{suffix}", f"d::e.jsonl{suffix}"):
        Path(name).write_bytes(content)
        assert examples(f"--data.path {name} {FIELDS}") == EXPECTED, name
        steps = []
        assert "".join(read_blocks(Path(name), None, steps.append)) == LINES
        assert sum(steps) == len(content)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_damage_to_a_compressed_file_is_told_from_a_fault_in_its_text(suffix):
    path = Path(f"a.txt{suffix}")
    content = COMPRESSORS[suffix](LINES.encode())
    for damaged in (content[:-20], b"\xff" * 8 + content[8:]):
        path.write_bytes(damaged)
        with pytest.raises(UsageError, match=f"{path} is cut short or damaged"):
            list(read_blocks(path, None))
    path.write_bytes(COMPRESSORS[suffix](b"caf\xe9"))
    with pytest.raises(UsageError, match=f"^{path}, line 1: byte 0xe9"):
        list(read_blocks(path, None))


def test_an_archive_is_refused_and_not_read_in_part():
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("1.txt", "first")
        archive.writestr("2.txt", "second")
    with pytest.raises(UsageError, match="binary"):
        list(read_blocks(Path("a.zip"), None))


def test_a_folders_own_splits_are_kept_apart():
    Path("set").mkdir()
    for name, row in zip(("train", "validation", "test"), ROWS, strict=True):
        write_rows(f"set/{name}.jsonl", [row])
    assert [examples(f"--data.path set {FIELDS}", split)[0] for split in ("train", "val", "test")] == EXPECTED


@pytest.mark.parametrize("stream", ["", "--data.stream"])
def test_a_name_is_handed_to_datasets_with_its_splits(monkeypatch, stream):
    import datasets
    import huggingface_hub

    files = {"train": write_rows("a.jsonl", ROWS[:2]), "validation": write_rows("b.jsonl", ROWS[2:])}
    load, asked = datasets.load_dataset, []

    def local(name, subset, streaming):
        asked.append((name, subset, streaming))
        return load("json", data_files=files, streaming=streaming, cache_dir="hub")

    def offline(*arguments, **options):
        raise OSError

    monkeypatch.setattr(datasets, "load_dataset", local)
    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", offline)
    assert examples(f"--data.path owner/set --data.subset main {FIELDS} {stream}", "val") == EXPECTED[2:]
    assert asked == [("owner/set", "main", bool(stream))]


@given(
    st.lists(st.dictionaries(st.text(max_size=3), st.text() | st.none() | st.booleans(), max_size=3), max_size=4),
    st.integers(1, 9),
    st.booleans(),
)
def test_json_is_read_alike_wherever_its_blocks_end(data, size, array):
    text = json.dumps(data, indent=1) if array else "\n".join(map(json.dumps, data))
    blocks = [text[start : start + size] for start in range(0, len(text), size)]
    assert [row for _, row in json_rows(blocks, Path("a.json"), lambda row: True)] == data


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", LINES + '\n{"q": "x", "a": "y"\n' + LINES, ["line 5", "not valid JSON"]),
        ("a.jsonl", LINES + '{"q": "x", "a": "y', ["line 4", "not valid JSON"]),
        ("a.jsonl", LINES + '{"q": "x", "b": "y"}', ["line 4", "no field named a", "q, b"]),
        ("a.jsonl", LINES + '{"q": "x", "a": null}', ["line 4", "null"]),
        ("a.jsonl", LINES + '{"q": "x", "a": "\\ud83d"}', ["line 4", "surrogate"]),
        ("a.jsonl", LINES + '{"q":' * 100_000, ["line 4", "nested"]),
        ("a.json", json.dumps(ROWS)[:-1], ["ends before"]),
        ("a.csv", as_csv(ROWS) + "one,two,three\n", ["line 6", "3 cell"]),
        ("a.csv", as_csv(ROWS) + 'one,"two\nthree,four\n', ["line 6", "quotes"]),
        ("a.csv", "q,a\n", ["empty"]),
        ("a.txt", "some text", ["no fields"]),
        ("a.parquet", "some text", ["cannot be read"]),
        ("a.jsonl.gz", FILES["a.jsonl.gz"][:-20], ["cut short"]),
    ],
    ids=lambda value: str(value)[-14:],
)
def test_a_bad_row_is_named_by_file_and_line(name, content, words):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UsageError) as caught:
        examples(f"--data.path {name} {FIELDS}")
    assert all(word in str(caught.value) for word in [name, *words]), caught.value
    assert not list(Path(".cache").glob("tokens-*"))


def test_without_a_usual_field_those_that_exist_are_listed():
    with pytest.raises(UsageError, match=r"only: q, a.*--data.text-field"):
        examples(f"--data.path {write_rows('a.jsonl', ROWS)}")


def test_what_is_truncated_or_dropped_is_reported_also_from_the_cache():
    from accel_trainer.reporting.console import start_logging

    write_rows(
        "a.jsonl", [{"q": "a", "a": "b"}, {"q": "a", "a": "b" * 20}, {"q": "a" * 20, "a": "b"}, {"q": "a", "a": " "}]
    )
    for name in ("first.log", "second.log"):
        start_logging(True).write_to(Path(name).absolute())
        assert examples(f"--data.path a.jsonl {FIELDS} --data.context 8") == [("a\n", "b\n"), ("a\n", "b" * 7)]
        lines = Path(name).read_text().splitlines()
        for word, line in (("truncated", 2), ("prompt fills", 3), ("no response", 4)):
            assert any(word in text and f"a.jsonl, line {line}" in text for text in lines)


def test_the_cache_is_built_once_and_notices_a_changed_file_or_tokenizer():
    def built(flags=""):
        found = examples(f"--data.path a.jsonl {FIELDS} {flags}")
        return found, {path: path.stat().st_mtime_ns for path in Path(".cache").glob("tokens-*/*.bin")}

    path = Path(write_rows("a.jsonl", ROWS))
    assert built() == built() and len(built()[1]) == 3
    path.write_text(LINES.replace("007", "008"))
    assert built()[0][0][0] == "008\n"
    for seed, size in ((0, 280), (1, 290)):
        tiny_models.SubwordTokenizer.from_json(tiny_models.train_bpe([LINES * 9], size)).inner.save_pretrained("words")
        assert len(built("--data.tokenizer words")[1]) == 9 + 3 * seed


def test_text_tokenised_in_pieces_equals_the_whole():
    path = real_data("text/tinyshakespeare.txt")
    lm = task(f"--data.path {path} --data.tokenizer bpe --data.vocab-size 600")
    assert lm.tokenizer.size == 600
    assert lm.dataset("train").tokens.tolist() == lm.tokenizer.inner(path.read_text()).input_ids


THINKING = tiny_models.CHATML.replace(
    "m.content", "('<think></think>' if loop.last and m.role == 'assistant' else '') + m.content"
)


@pytest.mark.parametrize("template", [tiny_models.CHATML, THINKING, None], ids=["plain", "last turn differs", "none"])
def test_only_the_assistants_turns_are_trained_on(template):
    tiny_models.tokenizer(template).inner.save_pretrained("words")
    turns = [
        ("system", "Be brief."),
        ("user", "Say yes"),
        ("assistant", "yes"),
        ("user", "And 猫?"),
        ("assistant", "猫 too"),
    ]
    write_rows("a.jsonl", [{"messages": [{"role": role, "content": text} for role, text in turns]}])
    write_rows(
        "b.jsonl",
        [
            {
                "conversations": [
                    {"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text}
                    for role, text in turns
                ]
            }
        ],
    )
    ((read, trained),) = found = examples("--data.path a.jsonl --data.tokenizer words")
    assert trained.replace("<think></think>", "") == "yes<|endoftext|>猫 too<|endoftext|>" and "Say yes" in read
    assert examples("--data.path b.jsonl --data.tokenizer words") == found


def taken(stream, start, stop):
    batches = (stream.batch(Draw(np.array([n]), None, None, Progress(0, 0, 1))) for n in range(start, stop))
    return [bytes(batch["targets"][batch["targets"] >= 0].tolist()).decode() for batch in batches]


def shards():
    Path("set").mkdir(exist_ok=True)
    for shard in range(3):
        write_rows(
            f"set/{shard}.jsonl",
            [{"q": "q", "a": f"#{n:02d}" * (1 + n % 3)} for n in range(20 * shard, 20 * shard + 20)],
        )
    return [f"#{n:02d}" * (1 + n % 3) + "\n" for n in range(60)]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(stop=st.integers(1, 140), block=st.integers(1, 300), fields=st.sampled_from([FIELDS, "--data.text-field a"]))
def test_a_stream_goes_on_from_any_point_as_if_it_had_not_stopped(stop, block, fields):
    shards()
    flags = f"--data.path set {fields} --data.stream --data.shuffle-tokens {block} --data.context 12 --batch-size 2"
    whole, first, second = (task(flags) for _ in range(3))
    expected = taken(whole.dataset("train"), 0, 150)
    taken(first.dataset("train"), 0, stop + 2)  # The loop has fetched ahead.
    second.load_state_dict(first.state_dict())
    assert taken(second.dataset("train"), stop, 150) == expected[stop:]
    assert len(set(expected)) > 20


def test_a_stream_is_shuffled_and_gives_each_training_row_once_an_epoch():
    answers = shards()
    flags = f"--data.path set {FIELDS} --data.stream --data.shuffle-tokens 100 --data.val-fraction 0.2"
    held_out = [answer for _, answer in examples(flags, "val")]
    rest = [answer for answer in answers if answer not in held_out]
    found = taken(task(flags).dataset("train"), 0, 2 * len(rest))
    first, second = found[: len(rest)], found[len(rest) :]
    assert held_out and sorted(first) == sorted(second) == rest and rest != first != second
