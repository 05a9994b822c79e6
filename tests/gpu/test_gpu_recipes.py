"""Each recipe on a GPU against the CPU: training, validation, a resume, predict and export. New features add a case."""

import json
import os
from pathlib import Path

import pytest
import tiny_models
import torch
from harness import Word, cli, series, stop_soon, summary
from labelled import coco_set
from test_detection_pretrained import saved
from watching import assert_as_on_the_cpu, noting_waits, resolved, skip_without_bitsandbytes, updates, watch, watching

pytestmark = pytest.mark.gpu

SHORT = "--duration 3 --batch-size 4 --log.every 1 --eval.every 2 --eval.max-examples 4 --no-tf32"
PAIRS = "lm --data.path rows.jsonl --data.prompt-field question --data.response-field answer --sample.tokens 2"
LLAMA = f"{PAIRS} --model.name llama --optim.lr 0.003"
DETECTION = "detection --data.path set --data.size 64"
TRAFFIC = "traffic --data.path a.csv --model.width 8 --data.input-length 3 --data.horizon 2 --loss.units scaled"
FP32 = 2e-3
BF16 = 0.03


@pytest.fixture(autouse=True)
def _files(_isolated):
    tiny_models.save("llama", hidden_size=64, intermediate_size=64)  # NF4 takes rows of 64.
    tiny_models.save("qwen3", "teacher")
    tiny_models.write_rows("rows.jsonl", tiny_models.pairs(40))
    preferences = [{"prompt": f"What is {n}?", "chosen": f"It is {n}.", "rejected": "Say."} for n in range(20)]
    tiny_models.write_rows("preferences.jsonl", preferences)
    coco_set("set", [("train", 4), ("val", 2)])
    rows = [f"2024-06-01 {n // 6:02d}:{n % 6}0,{n % 7 + 1},{n % 5 + 1}\n" for n in range(60)]
    Path("a.csv").write_text("time,a,b\n" + "".join(rows))


def on_the_cpu(reference, *flags):
    skip_without_bitsandbytes(*flags)
    cli(*flags, "--device cpu --precision fp32 --out", reference, **watching(reference))


def stop_soon_and_watch():
    stop_soon()
    watch()


RECIPES = {
    "decoder": (f"{PAIRS} --model.width 16 --model.layers 2", "What --max-tokens 4"),
    "llama": (f"{LLAMA} --score.answers 2 --score.max-tokens 3", "What --max-tokens 4"),
    "lora": (f"{LLAMA} --model.lora-rank 2 --micro-batch-size 2", "What --max-tokens 4"),
    "dora": (f"{LLAMA} --model.lora-rank 2 --model.dora --model.rslora", "What --max-tokens 4"),
    "qlora": (f"{LLAMA} --model.lora-rank 2 --model.dtype nf4 --activation-checkpointing", "What --max-tokens 4"),
    "dpo": ("lm --data.path preferences.jsonl --model.name llama --optim.lr 1e-4 --sample.tokens 2", "What"),
    "distill": (f"{LLAMA} --objective distill --teacher teacher --distill.dtype bf16", "What --max-tokens 4"),
    "detection": (f"{DETECTION} --model.name pico --optim.name sgd --optim.lr 0.001", "set/val --to found"),
    "traffic": (f"{TRAFFIC} --ema.decay 0.9 --model.dropout 0", "a.csv"),
}


@pytest.mark.parametrize("name", RECIPES)
def test_with_default_settings_it_trains_resumes_predicts_and_exports(run, reference, name):
    flags, to_predict = RECIPES[name]
    on_the_cpu(reference, flags, SHORT)
    cli(flags, SHORT, "--out", run, **watching(run) | {"before": stop_soon_and_watch})
    cli(flags, SHORT, "--out", run, **watching(run))
    assert summary(run)["resumed_from"] == 1 and summary(run)["usage"]["peak_gpu_memory_mib"] > 0
    assert resolved(run)["precision"] in ("bf16", "fp16")
    assert_as_on_the_cpu(run, reference, BF16)

    assert cli("predict", run, to_predict).output.strip()
    if flags.startswith("lm"):
        cli("generate", run, "--data.path preferences.jsonl --samples 2 --max-tokens 3 --top-p 0.9 --to out.jsonl")
        assert [len(json.loads(line)["generated"]) for line in Path("out.jsonl").read_bytes().splitlines()] == [2] * 20
    cli("export", run, "--to exported")
    assert {"model.safetensors", "model.onnx"} & set(os.listdir("exported"))  # noqa: PTH208


@pytest.mark.parametrize("name", ["llama", "detection", "traffic"])
def test_in_fp16_it_scales_the_loss_and_learns_as_on_the_cpu(run, reference, name):
    """The first updates overflow and are skipped. With a learning rate of zero, that leaves the runs comparable."""
    flags = f"{RECIPES[name][0]} {SHORT} --duration 12 --eval.every 0 --optim.lr 0 --optim.adam-lr 0"
    on_the_cpu(reference, flags)
    cli(flags, "--precision fp16 --out", run, **watching(run))
    assert series(run, "train/loss")[12] == pytest.approx(series(reference, "train/loss")[12], rel=0.01)
    assert series(run, "train/grad_norm")[12] == pytest.approx(series(reference, "train/grad_norm")[12], rel=0.1)
    assert series(run, "train/loss_scale")[12] > 1
    assert len(updates(run)[-1]["waits"]) == 1 and updates(run)[-1]["learning"] == updates(reference)[-1]["learning"]


@pytest.mark.parametrize("flag", ["--model.name", "--model.dropout 0 --model.average-with"])
def test_a_pretrained_forecaster_alone_and_in_an_average(run, reference, flag):
    tiny_models.save_chronos()
    flags = f"{TRAFFIC} {SHORT} {flag} ./chronos --model.history 16 --model.quantiles 0.1 0.9"
    on_the_cpu(reference, flags)
    cli(flags, "--out", run, **watching(run))
    assert_as_on_the_cpu(run, reference, BF16)
    assert cli("predict", run, "a.csv").stdout.strip()


@pytest.mark.parametrize("name", ["stid", "agcrn", "stgncde", "dcrnn", "staeformer", "gwnet"])
def test_each_other_forecaster(run, reference, name):
    flags = f"{TRAFFIC} {SHORT} --model.name {name} --model.layers 1 --model.dropout 0 --optim.name sgd --duration 2"
    flags += " --data.graph graph.csv --model.sampling-decay 0" * (name == "dcrnn")
    Path("graph.csv").write_text("0,1\n1,0\n")
    on_the_cpu(reference, flags)
    cli(flags, "--out", run, **watching(run))
    assert_as_on_the_cpu(run, reference, BF16)


@pytest.mark.parametrize(("family", "most_waits"), [("detr", 5), ("rt_detr", 10)])
def test_a_pretrained_detector_waits_a_few_times(run, reference, family, most_waits):
    """Two waits are ours: for the loss, and for the update. The others are in transformers' forward pass."""
    flags = f"{DETECTION} {SHORT} --model.name {saved(family)} --duration 2 --eval.no-at-start"
    on_the_cpu(reference, flags)
    cli(flags, "--precision fp32 --out", run, **watching(run))
    # RT-DETR trains on random queries too, and a GPU draws other numbers.
    assert_as_on_the_cpu(run, reference, 0.2 if family == "rt_detr" else FP32, most_waits)
    assert sum(not place.startswith(("modeling_", "masking_utils")) for place in updates(run)[-1]["waits"]) == 2
    if family == "detr":
        assert series(run, "train/grad_norm") == pytest.approx(series(reference, "train/grad_norm"), rel=FP32)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_long_packed_rows_skip_other_examples_and_have_the_dense_masks_loss(run, reference, kind):
    longer = (
        {"n_positions": 1024, "n_embd": 32} if kind == "gpt2" else {"max_position_embeddings": 1024, "head_dim": 16}
    )
    tiny_models.save(kind, "long", **longer, num_hidden_layers=1)
    rows = [{"question": "What is 1? " * (40 + n), "answer": f"It is {n}."} for n in range(12)]
    tiny_models.write_rows("rows.jsonl", rows)
    flags = f"{PAIRS} {SHORT} --model.name long --data.context 1024 --duration 3 --eval.no-at-start --sample.tokens 0"
    on_the_cpu(reference, flags)
    result = cli(flags, "--out", run, **watching(run) | {"before": watch_and_name_the_attention})
    assert "by blocks" in result.stdout and "is not used" not in result.output
    # Without Inductor, as on the pretend GPU, flex_attention itself waits twice.
    assert_as_on_the_cpu(run, reference, 0.005, most_waits=3)


def watch_and_name_the_attention():
    from accel_trainer.tasks.lm.models.attention import BlockAttention

    attend = BlockAttention.__call__

    def named(self, q, k, v, *scale):
        if scale:  # Only a model gives one.
            print("by blocks")
        return attend(self, q, k, v, *scale)

    BlockAttention.__call__ = named
    watch()


@pytest.mark.parametrize("name", ["decoder", "lora"])
def test_compiled_with_an_automatic_micro_batch(run, reference, name):
    flags = f"{RECIPES[name][0]} {SHORT} --micro-batch-size auto --eval.every 0 --data.context 64"
    on_the_cpu(reference, flags)
    result = cli(flags, "--compile on --out", run, **watching(run))
    assert resolved(run)["compiled"] and "is not used" not in result.output
    assert_as_on_the_cpu(run, reference, BF16)


@pytest.mark.gpu(2)
@pytest.mark.parametrize(("name", "parallel"), [("dpo", "ddp"), ("qlora", "fsdp"), ("traffic", "fsdp")])
def test_two_gpus_take_the_updates_of_one_cpu(run, reference, name, parallel):
    flags = f"{RECIPES[name][0]} {SHORT}"
    on_the_cpu(reference, flags)
    cli(flags, f"--parallel {parallel} --micro-batch-size 1 --out", run, processes=2, **watching(run))
    assert resolved(run)["sharded"] == (parallel == "fsdp")
    assert_as_on_the_cpu(run, reference, BF16)


ON_ITS_OWN_REPLIES = {
    "grpo": "--objective grpo --reward rewards.py:length --grpo.beta 0.1",
    "grpo with lora": "--objective grpo --reward rewards.py:length --grpo.beta 0.1 --model.lora-rank 2",
    "distill": "--objective distill --teacher teacher",
}


def training_on_replies(name):
    Path("rewards.py").write_text("def length(completions):\n    return list(map(len, completions))")
    prompts = "lm --data.path rows.jsonl --model.name llama --rollout.max-tokens 4 --sample.tokens 0"
    return f"{prompts} {SHORT} {ON_ITS_OWN_REPLIES[name]} --rollout.samples 3 --optim.name sgd --optim.lr 0.01"


@pytest.mark.parametrize("name", ON_ITS_OWN_REPLIES)
def test_training_on_its_own_replies_samples_as_on_the_cpu_and_resumes_in_bf16(run, reference, name):
    """It waits for each token that it samples, and then once for the update."""
    flags = training_on_replies(name)
    on_the_cpu(reference, flags)
    exact = Path("exact")
    cli(flags, "--precision fp32 --out", exact, **watching(exact))
    for metric in ("train/entropy", "train/grad_norm", "val/entropy"):
        assert series(exact, metric) == pytest.approx(series(reference, metric), rel=FP32), metric
    assert updates(exact)[-1]["learning"] == updates(reference)[-1]["learning"]
    assert len(updates(exact)[-1]["waits"]) == 4 + 1, " ".join(updates(exact)[-1]["waits"])

    cli(flags, "--out", run, before=stop_soon)
    cli(flags, "--out", run)
    assert summary(run)["resumed_from"] == 1 and resolved(run)["precision"] in ("bf16", "fp16")
    assert series(run, "train/entropy") == pytest.approx(series(reference, "train/entropy"), rel=0.1)


@pytest.mark.gpu(2)
@pytest.mark.parametrize("name", ["grpo", "distill"])
def test_two_gpus_with_a_sharded_frozen_model_sample_as_one_cpu(run, reference, name):
    on_the_cpu(reference, training_on_replies(name))
    cli(training_on_replies(name), "--parallel fsdp --precision fp32 --out", run, processes=2)
    assert series(run, "train/grad_norm") == pytest.approx(series(reference, "train/grad_norm"), rel=FP32)


def test_offloaded_weights_stay_on_the_host_and_learn_the_same(run, reference):
    flags = f"{RECIPES['llama'][0]} {SHORT} --micro-batch-size 2"
    on_the_cpu(reference, flags)
    cli(flags, "--cpu-offload --out", run, **watching(run) | {"before": stop_soon_and_watch})
    cli(flags, "--cpu-offload --out", run, **watching(run))
    assert resolved(run)["offloaded"] and updates(run)[-1]["weights_on"] == ["cpu"]
    assert_as_on_the_cpu(run, reference, BF16, most_waits=100)
    assert json.loads(cli("evaluate", run).stdout)["val/loss"] == pytest.approx(
        summary(run)["metrics"]["val/loss"], 0.01
    )


def count_in_generating():
    """Prints the waits of each token that is sampled, and the kinds of attention that were allowed meanwhile."""
    from accel_trainer.tasks.lm.generation import engine

    choose = engine.choose

    def counted(logits, *arguments):
        with noting_waits() as waits:
            token = choose(logits, *arguments)
        seen = f"{logits.device.type}, {len(waits)} waits, cuDNN {torch.backends.cuda.cudnn_sdp_enabled()}"
        with Path("tokens").open("a") as file:
            print(seen, file=file)
        return token

    engine.choose = counted


def test_tokens_are_sampled_on_the_device_by_their_seed_and_without_cudnns_plans():
    texts = [
        cli("predict llama", Word("What is"), f"--max-tokens 6 --seed {seed}", before=count_in_generating).stdout
        for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]
    assert set(Path("tokens").read_text().splitlines()) == {"cuda, 0 waits, cuDNN False"}
