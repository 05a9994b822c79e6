"""--data.mix, and the splits and revisions of sets."""

import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from harness import assert_same_run, cli, series, stop_soon, summary
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tiny_models import write_rows

from accel_trainer import Draw, Progress, UsageError, parse, train
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.task import LanguageModelTask


def task(flags):
    return LanguageModelTask(parse(LanguageModelConfig, f"--data.tokenizer byte {flags}".split()))


def corpus(name, count):
    return write_rows(f"{name}.jsonl", [{"prompt": "?", "response": f"{name}{n}"} for n in range(count)])


def responses(dataset, positions):
    found = []
    for position in positions:
        at = np.array([position])
        targets = dataset.batch(Draw(at % len(dataset), at * 0, at, Progress(0, 0, 1), positions=at))["targets"]
        found.append(bytes(targets[targets >= 0].tolist()).decode().strip())
    return found


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=10)
@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 9)), min_size=1, max_size=3))
def test_each_corpus_gets_its_share_and_is_gone_through_before_any_example_comes_again(corpora):
    named = dict(zip("abc", corpora, strict=False))
    shares = " ".join(f"{corpus(name, count)}={weight}" for name, (count, weight) in named.items())
    mixture = task(f"--data.mix {shares} --data.val-fraction 0").dataset("train")
    drawn = responses(mixture, range(90))
    assert responses(mixture, range(89, 40, -7)) == drawn[89:40:-7]
    for name, (count, weight) in named.items():
        own = [response for response in drawn if response[0] == name]
        assert abs(len(own) - 90 * weight / sum(weight for _, weight in corpora)) <= 1.5
        assert mixture.passes(90)[name] == len(own) / count
        for start in range(0, len(own), count):
            assert max(Counter(own[start : start + count]).values()) == 1


FLAGS = "--data.tokenizer byte --data.context 16 --model.width 16 --optim.name sgd --batch-size 4 --duration 8"
FLAGS += " --eval.every 4 --log.every 1 --sample.tokens 2 --precision fp32 --data.split-by position"
MIX = "lm --data.mix a.jsonl=3 book.txt=0.5 notes.jsonl=0.5"


def test_a_mix_of_kinds_resumes_exactly_on_any_process_count_and_scores_each_corpus(run, reference):
    corpus("a", 20)
    Path("book.txt").write_text("Once upon a time. " * 20)
    write_rows("notes.jsonl", [{"text": f"Note {n}."} for n in range(30)])
    output = cli(MIX, FLAGS, "--out", reference).stdout
    cli(MIX, FLAGS, "--out", run, before=stop_soon)
    cli(MIX.replace("=3", "=2"), FLAGS, "--out", run, ok=False).refused("data.mix")
    cli(MIX, FLAGS, "--out", run)
    assert_same_run(run, reference)
    cli(MIX, FLAGS, "--micro-batch-size 1 --out two", processes=2)
    for name in ("train/loss", "val/loss", "val/loss/book"):
        assert series(Path("two"), name) == pytest.approx(series(run, name), abs=1e-5)

    metrics = summary(run)["metrics"]
    assert metrics["val/passes/a"] == 24 / 18 and "75.0%" in output
    write_rows("end.jsonl", [{"prompt": "?", "response": f"a{n}"} for n in (18, 19)])
    Path("end.txt").write_text(Path("book.txt").read_text()[324:])
    for name, path in (("a", "end.jsonl"), ("book", "end.txt")):
        alone = json.loads(cli("evaluate", run, "--data.path", path).stdout)
        assert metrics[f"val/loss/{name}"] == pytest.approx(alone["val/loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--data.mix a.jsonl", "PATH=WEIGHT"),
        ("--data.mix a.jsonl=0", "above 0"),
        ("--data.mix a.jsonl=1 a.jsonl=2", "twice"),
        ("--data.mix a.jsonl=1 --data.path a.jsonl", "takes the place"),
        ("--data.mix a.jsonl=1 missing.jsonl=1", "missing.jsonl does not exist"),
        ("--data.path a.jsonl --data.split train_sft", "--data.split train_sft"),
    ],
)
def test_a_mistake_in_choosing_the_data_is_explained(flags, words):
    corpus("a", 3)
    with pytest.raises(UsageError, match=words):
        task(flags).dataset("train")


SPLITS = ("train_gen", "train_sft", "test_gen", "test_sft")


def first_of_each(lm):
    return [responses(lm.dataset(split), [0])[0] for split in ("train", "val", "test") if lm.dataset(split)]


def test_of_several_training_splits_none_is_taken_silently():
    import datasets

    tables = {name: datasets.Dataset.from_list([{"prompt": "?", "response": name}]) for name in SPLITS}
    datasets.DatasetDict(tables).save_to_disk("set")
    with pytest.raises(UsageError, match=r"train_gen and train_sft\. Choose with --data\.split"):
        task("--data.path set").dataset("train")
    assert first_of_each(task("--data.path set --data.split train_sft")) == ["train_sft", "test_sft"]
    assert "not used: train_gen, test_gen" in cli("inspect lm --data.path set --data.split train_sft").stdout

    Path("files").mkdir()
    for name, table in tables.items():
        table.to_parquet(f"files/{name}-00000-of-00001.parquet")
    flags = "--data.split train_sft --data.val-split test_gen --data.test-split test_sft"
    for path in ("set", "files"):
        assert first_of_each(task(f"--data.path {path} {flags}")) == ["train_sft", "test_gen", "test_sft"]


def test_a_split_may_be_chosen_from_a_folder_with_no_training_files():
    Path("held").mkdir()
    for name in ("validation", "test"):
        corpus(f"held/{name}", 1)
    flags = f"--data.path {corpus('a', 1)} --data.val-path held --data.val-split validation"
    assert first_of_each(task(flags)) == ["a0", "held/validation0"]
    with pytest.raises(UsageError, match="has no training split"):
        task("--data.path held --data.val-split validation").dataset("train")


def test_a_run_keeps_to_the_commit_of_a_hub_set_that_it_began_with(run, monkeypatch):
    import datasets
    import huggingface_hub

    commits = {"a" * 40: corpus("a", 12), "b" * 40: corpus("b", 12)}
    branches = {None: "a" * 40, "next": "b" * 40}
    load = datasets.load_dataset

    def local(name, subset, streaming, revision):
        return load("json", data_files=commits[revision], cache_dir="hub")

    def dataset_info(api, name, revision, timeout):
        return SimpleNamespace(sha=branches[revision])

    monkeypatch.setattr(datasets, "load_dataset", local)
    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", dataset_info)
    assert first_of_each(task("--data.path owner/set --data.revision next --data.split-by position"))[0] == "b0"
    stop_soon()
    assert train(task(f"--data.path owner/set {FLAGS} --out {run}"))["status"] == "preempted"
    branches[None] = "b" * 40
    assert train(task(f"--data.path owner/set {FLAGS} --out {run}"))["resumed_from"] == 1


def test_evaluate_scores_a_folders_test_split_beside_other_validation_data(run):
    Path("set").mkdir()
    for name in ("train", "test"):
        corpus(f"set/{name}", 4)
    cli("lm --data.path set --data.val-path", corpus("v", 2), FLAGS, "--data.context 32 --out", run)
    assert json.loads(cli("evaluate", run).stdout) == pytest.approx(summary(run)["metrics"])
    assert "test/loss" in summary(run)["metrics"]
