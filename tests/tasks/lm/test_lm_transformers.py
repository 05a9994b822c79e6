"""transformers models from the command line."""

import json
import math
import shutil
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers
from harness import ROOT, Word, assert_same_run, cli, events, series, stop_soon, summary, weights
from safetensors.torch import load_file

ROWS = tiny_models.pairs(60)
FLAGS = "--data.path rows.jsonl --data.prompt-field question --data.response-field answer --precision fp32"
FLAGS += " --data.chat-template none --data.split-by position"
FLAGS += " --batch-size 6 --duration 6 --log.every 1 --eval.every 3 --optim.lr 0.01 --sample.tokens 5"


def lm(kind, out, *flags, **options):
    if not Path("rows.jsonl").exists():
        tiny_models.write_rows("rows.jsonl", ROWS)
    if kind in tiny_models.SETTINGS and not Path(kind).exists():
        tiny_models.save(kind)
    return cli("lm --model.name", kind, FLAGS, "--out", out, *flags, **options)


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "mamba"])
def test_the_export_has_the_runs_weights_and_validation_loss_in_plain_transformers(run, kind):
    result = lm(
        kind, run, "--log.peak-tflops 1 --wandb.examples", env={"WANDB_MODE": "offline"} if kind == "gpt2" else None
    )
    before = tiny_models.plain_loss(kind, ROWS[54:])[1].item()
    shutil.rmtree(kind)
    cli("export", run, "--to out")
    model, loss = tiny_models.plain_loss("out", ROWS[54:])
    metrics = summary(run)["metrics"]
    assert metrics["val/loss"] == pytest.approx(loss.item(), abs=1e-5) and metrics["val/loss"] < before
    assert metrics["val/perplexity"] == pytest.approx(math.exp(loss.item()), rel=1e-4)
    assert all(torch.equal(value, model.state_dict()[name]) for name, value in weights(run, "best").items())
    assert bool(series(run, "train/router_loss")) == (kind == "mixtral") and ("padded" in result.stdout) == (
        kind == "mamba"
    )
    assert result.stdout.count(ROWS[54]["question"]) == 2 and 0 < series(run, "train/share_of_peak")[6] < 1
    if kind == "gpt2":
        assert len(list(run.glob("wandb/*/files/media/html/**/sample*"))) >= 2


def test_two_processes_and_accumulation_give_the_same_losses(run, reference):
    lm("llama", reference, "--optim.name sgd --data.no-pack")
    lm("llama", run, "--optim.name sgd --micro-batch-size 1 --activation-checkpointing", processes=2)
    for name in ("train/loss", "train/grad_norm", "val/loss"):
        assert series(run, name) == pytest.approx(series(reference, name), abs=1e-4)
        assert len(set(series(run, name).values())) > 1


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_stays_near_fp32(run, reference, precision):
    lm("gemma2", reference, "--optim.lr 0")
    lm("gemma2", run, "--optim.lr 0 --precision", precision)
    applied = set(range(1, 7)) - {row["step"] for row in events(run, "skip")}
    assert len(applied) >= 3
    for name in ("train/loss", "train/grad_norm"):
        ours, expected = ([series(folder, name)[step] for step in applied] for folder in (run, reference))
        assert ours == pytest.approx(expected, rel=0.05)


def test_lora_stores_only_adapters_resumes_exactly_and_exports_both_ways(run, reference):
    flags = "--model.lora-rank 2 --ema.decay 0.5 --model.dropout 0.1 --activation-checkpointing"
    lm("gpt2", reference, flags)
    lm("gpt2", run, flags, before=stop_soon)
    lm("gpt2", run, flags)
    assert_same_run(run, reference)
    assert all("lora_" in name for file in run.rglob("*.safetensors") for name in load_file(file))

    cli("export", run, "--to merged")
    cli("export", run, "--to adapter --adapter")
    assert Path("adapter/adapter_config.json").exists() and not Path("merged/adapter_config.json").exists()
    tiny_models.name_the_base("adapter", "gpt2")
    for folder in ("merged", "adapter"):
        loss = tiny_models.plain_loss(folder, ROWS[54:])[1].item()
        assert loss == pytest.approx(summary(run)["metrics"]["val/loss"], abs=1e-4)
    assert cli("predict", run, Word("What is 3?"), "--max-tokens 3").stdout.startswith("What is 3?\n")
    tiny_models.save("gpt2", seed=1)
    cli("evaluate", run, ok=False).refused("no longer has the weights")


@pytest.mark.parametrize("tokenizer", ["bpe", "char", "byte"])
def test_a_config_alone_trains_from_scratch_and_exports_with_its_tokenizer(run, tokenizer):
    transformers.AutoConfig.for_model("llama", **tiny_models.COMMON).save_pretrained("bare")
    result = lm("bare", run, f"--data.tokenizer {tokenizer} --data.vocab-size 300")
    cli("export", run, "--to out")
    words, model = (
        transformers.AutoTokenizer.from_pretrained("out"),
        transformers.AutoModelForCausalLM.from_pretrained("out"),
    )
    assert "holds no weights" in result.stdout and model.config.vocab_size == len(words) <= 300
    tokens = words("What is 3?\n", return_tensors="pt").input_ids
    expected = words.decode([*tokens[0], model(tokens).logits[0, -1].argmax()])
    assert cli("predict", run, Word("What is 3?"), "--max-tokens 1 --temperature 0").stdout == expected + "\n"


@pytest.mark.parametrize("resumed_on", [1, 2])
def test_a_stream_resumes_on_any_number_of_processes(run, reference, resumed_on):
    flags = (
        "--data.stream --data.shuffle-tokens 200 --duration 14 --model.width 16 --optim.name sgd --checkpoint.every 5"
    )
    lm("decoder", reference, flags, "--checkpoint.keep all")
    shutil.copytree(reference, run)
    for path in [*sorted(run.glob("checkpoints/*"))[2:], run / "best"]:
        shutil.rmtree(path)
    lm("decoder", run, flags, processes=resumed_on)
    assert (summary(run)["resumed_from"], summary(run)["epochs"]) == (5, None)
    assert series(run, "train/loss") == pytest.approx(series(reference, "train/loss"), abs=1e-5 * (resumed_on - 1))


def test_remote_code_runs_only_on_request(run):
    folder = tiny_models.save("llama", "custom")
    (folder / "mine.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(Path('ran').absolute())!r}).touch()\n"
        "class Settings(transformers.LlamaConfig):\n    model_type = 'mine'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Settings\n"
    )
    names = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Settings", "AutoModelForCausalLM": "mine.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | names))
    env = {"HF_MODULES_CACHE": "modules"}
    lm("custom", run, ok=False, env=env).refused("--trust-code")
    assert not Path("ran").exists()
    lm("custom", run, "--trust-code", env=env)
    Path("ran").unlink()
    cli("evaluate", run, ok=False, env=env).refused("--trust-code")
    assert not Path("ran").exists()
    assert json.loads(cli("evaluate", run, "--trust-code --precision fp32", env=env).stdout) == pytest.approx(
        summary(run)["metrics"]
    )


@pytest.mark.parametrize(
    ("kind", "flags", "words"),
    [
        ("./nowhere/model", "", ["--model.name", "cannot be loaded"]),
        ("gpt2", "--data.context 200", ["96 positions"]),
        ("gpt2", "--data.tokenizer byte", ["--model.no-pretrained"]),
        ("gpt2", "--model.lora-rank 2 --model.lora-targets q_proj", ["--model.lora-targets", "c_attn"]),
        ("decoder", "--model.lora-rank 2", ["pretrained"]),
        ("decoder", "--data.stream --duration 1ep", ["no epochs"]),
        ("decoder", "--data.response-field reply", ["reply", "question, answer"]),
    ],
)
def test_mistakes_are_explained(run, kind, flags, words):
    lm(kind, run, flags, ok=False, env={"HF_HUB_OFFLINE": "1"}).refused(*words)
    assert not run.exists()


def test_the_gpt2_small_preset_takes_a_real_update(run):
    tiny_models.tokenizer().inner.save_pretrained("words")
    flags = "--data.tokenizer words --data.context 8 --batch-size 1 --duration 1 --optim.ns-steps 1 --sample.tokens 1"
    Path("a.txt").write_text("What is 3 and 4? " * 9)
    cli("lm --config", ROOT / "recipes/configs/lm_gpt2_small.toml", flags, "--data.path a.txt --out", run)
    assert summary(run)["parameters"] > 84e6 and weights(run)["head.weight"].any()
    shutil.rmtree(run)  # Gigabytes.
