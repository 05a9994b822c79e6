"""The language-model recipe and its commands, end to end."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import (
    ROOT,
    Word,
    assert_same_run,
    assert_same_tensors,
    cli,
    real_data,
    series,
    snapshot,
    stop_soon,
    summary,
    weights,
)

from accel_trainer import parse
from accel_trainer.tasks.lm.config import DecoderConfig, LanguageModelConfig
from accel_trainer.tasks.lm.models.decoder import Decoder

TEXT = "".join(
    f"Größe {n} of 猫 is {n * n % 97}.\n" for n in range(300)
)  # Synthetic, with 1, 2 and 3 bytes a character.
SMALL = "--model.width 16 --model.layers 2 --model.bigrams 53 --data.context 16 --duration 150"
SMALL += " --device cpu --precision fp32"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    (folder / "text.txt").write_text(TEXT)
    cli("lm", SMALL, "--data.path", folder / "text.txt", "--out", folder / "run")
    return folder / "run"


@pytest.fixture
def text():
    Path("text.txt").write_text(TEXT)
    return "--data.path text.txt"


def plain_scores(run, text):
    """Loss and bits per byte, one window at a time."""
    characters = json.loads((run / "best/vocabulary.json").read_text())["characters"]
    model = Decoder(DecoderConfig(width=16, layers=2, bigrams=53), len(characters), 16).eval()
    model.load_state_dict(weights(run, "best"))
    tokens = torch.tensor([characters.index(character) for character in text])
    pairs = zip(tokens[:-1].split(16), tokens[1:].split(16), strict=True)
    nats = sum(F.cross_entropy(model(x[None])["logits"][0], y, reduction="sum").item() for x, y in pairs)
    return nats / (len(text) - 1), nats / math.log(2) / len(text[1:].encode())


def test_metrics_match_a_plain_computation_over_the_last_tenth(trained):
    loss, bits = plain_scores(trained, TEXT[int(0.9 * len(TEXT)) :])
    expected = {"val/loss": loss, "val/perplexity": math.exp(loss), "val/bits_per_byte": bits}
    assert summary(trained)["metrics"] == pytest.approx(expected, rel=1e-5)
    assert loss < 1.5 and summary(trained)["tokens_seen"] == 150 * 12 * 16
    assert min(series(trained, "train/tokens_per_second").values()) > 0


@pytest.mark.parametrize("processes", [1, 2])
def test_evaluate_repeats_the_runs_score_and_changes_nothing(trained, processes):
    before = snapshot(trained)
    scores = json.loads(cli("evaluate", trained, "--precision fp32", processes=processes).stdout)
    assert scores == pytest.approx(summary(trained)["metrics"], rel=1e-5)
    assert snapshot(trained) == before


def test_evaluate_scores_all_of_another_file_and_names_unknown_characters(trained):
    text = TEXT[:200][::-1]
    Path("other.txt").write_text(text)
    scores = json.loads(cli("evaluate", trained, "--precision fp32 --data.path other.txt").stdout)
    assert scores["val/loss"] == pytest.approx(plain_scores(trained, text)[0], rel=1e-5)

    Path("other.txt").write_text(text + "Ω" * 100)
    result = cli("evaluate", trained, "--precision fp32 --data.path other.txt")
    assert "100 of 300 characters" in result.stderr and "'Ω'" in result.stderr
    assert json.loads(result.stdout) == pytest.approx(scores, rel=1e-5)


def test_predict_needs_only_the_weights_folder(trained):
    shutil.copytree(trained / "best", "copy")
    greedy = cli("predict copy", Word("Größe 12 "), "--temperature 0 --max-tokens 30").stdout
    assert greedy.startswith("Größe 12 of 猫 is ") and len(greedy) == 9 + 30 + 1
    assert cli("predict", trained, Word("Größe 12 "), "--top-k 1 --max-tokens 30").stdout == greedy
    assert cli("predict copy G --seed 1").stdout != cli("predict copy G --seed 2").stdout
    cli("predict copy Ω", ok=False).refused("'Ω'")
    cli("predict copy G --temperature -1", ok=False).refused("--temperature")


@pytest.mark.parametrize("prompt", ["-1", "- G", "-G is"])
def test_a_prompt_may_begin_with_a_dash(trained, prompt):
    cli("predict", trained, Word(prompt), "--max-tokens 1", ok=False).refused("never saw: '-'")


def test_resume_is_exact_and_follows_the_text_and_not_its_path(run, reference, text):
    flags = f"lm {SMALL} --model.dropout 0.1 --duration 8"
    cli(flags, text, "--out", reference, processes=2)
    cli(flags, text, "--out", run, processes=2, before=stop_soon)
    assert summary(run)["status"] == "preempted"

    Path("text.txt").write_text(TEXT.replace("Größe 7 ", "Größe 8 "))
    cli(flags, text, "--out", run, ok=False).refused("data.train_text", "sha256")
    Path("moved.txt").write_bytes(TEXT.replace("\n", "\r\n").encode())
    cli(flags, "--data.path moved.txt --out", run, processes=2)
    assert_same_run(run, reference)


def test_fine_tuning_keeps_the_model_and_adds_new_characters(trained, run):
    Path("new.txt").write_text(TEXT.replace("猫", "犬"))
    cli("lm --duration 2 --checkpoint.keep all --data.path new.txt --init-from", trained, "--out", run)
    before, after = weights(trained, "best"), weights(run, "checkpoints/step-00000000")
    assert len(after["head.weight"]) == len(before["head.weight"]) + 1
    assert_same_tensors({name: after[name][: len(tensor)] for name, tensor in before.items()}, before)
    assert summary(run)["stage"] == "finetune" and cli("predict", run, "犬猫").stdout.startswith("犬猫")


def test_bytes_with_separate_validation_and_test_files(run, text):
    Path("val.txt").write_text(TEXT[:99])
    Path("test.txt").write_text("Anything at all, даже это.")
    cli("lm", SMALL, text, "--data.tokenizer byte --data.val-path val.txt --data.test-path test.txt --out", run)
    metrics = summary(run)["metrics"]
    assert metrics["val/bits_per_byte"] == pytest.approx(metrics["val/loss"] / math.log(2))
    assert metrics["test/loss"] > metrics["val/loss"]
    assert summary(run)["epochs"] == 150 * 12 / ((len(TEXT.encode()) - 1) // 16)


@pytest.mark.parametrize("name", ["Bigram", "ShiftingBigram"])
def test_an_own_model_gets_the_labels_it_expects(run, text, name):
    cli("lm", SMALL, text, f"--model.name own_models:{name} --optim.name adamw --optim.lr 0.3 --out", run)
    characters = json.loads((run / "best/vocabulary.json").read_text())["characters"]
    tokens = torch.tensor([characters.index(character) for character in TEXT[int(0.9 * len(TEXT)) :]])
    expected = F.cross_entropy(weights(run, "best")["table.weight"][tokens[:-1]], tokens[1:]).item()
    assert summary(run)["metrics"]["val/loss"] == pytest.approx(expected, rel=1e-5) and expected < 1.6


def test_a_stored_import_path_runs_only_on_the_users_word(run, text):
    Path("mine.py").write_text("import pathlib\nfrom own_models import Bigram\npathlib.Path('imported').touch()\n")
    cli("lm", SMALL, text, "--model.name mine:Bigram --out", run)
    Path("imported").unlink()
    for command in (
        ("predict", run, "G"),
        ("evaluate", run),
        ("lm --config", run / "config.json"),
        ("lm --init-from", run),
    ):
        cli(*command, ok=False).refused("mine:Bigram", "--trust-code")
    assert not Path("imported").exists()
    assert cli("predict", run, "G --trust-code").stdout == cli("predict", run, "G --model.name mine:Bigram").stdout


def test_a_transformers_model_trains_and_samples(run, text):
    result = cli("lm", SMALL, text, "--model.name own_models:gpt2 --out", run)
    assert "which it shifts" in result.stdout and len(summary(run)["sample"]) == 300
    assert summary(run)["metrics"]["val/loss"] < 2.5


@pytest.mark.parametrize(
    ("name", "cause"),
    [("nowhere:build", "No module"), ("own_models:nope", "nope"), ("own_models:needy", "needs depth")],
)
def test_a_factory_that_cannot_be_used_is_named(run, text, name, cause):
    cli("lm", text, f"--model.name {name} --out", run, ok=False).refused(name, cause)


def test_with_no_data_it_trains_on_pythons_documentation_and_shows_a_sample(tmp_path):
    result = cli("lm --duration 25 --eval.every 0 --eval.max-examples 48")
    (run,) = tmp_path.glob("runs/lm-*")
    assert summary(run)["metrics"]["val/loss"] < 2.7 and summary(run)["sample"] in result.stdout


def test_the_fast_preset_beats_nanogpts_loss_within_its_budget(run):
    path = real_data("text/tinyshakespeare.txt")
    cli("lm --config", ROOT / "recipes/configs/lm_shakespeare_fast.toml", "--data.path", path, "--out", run)
    result = summary(run)
    assert (
        result["metrics"]["val/loss"] <= 1.898 and result["tokens_seen"] <= 130_000 and result["parameters"] <= 850_000
    )


def test_the_full_preset_keeps_to_its_budget():
    config = parse(LanguageModelConfig, ["--config", str(ROOT / "recipes/configs/lm_shakespeare.toml")])
    assert config.duration * config.batch_size * config.data.context <= 1_536_000 and config.data.context == 64
    assert sum(p.numel() for p in Decoder(config.model, 65, 64).parameters()) <= 850_000
