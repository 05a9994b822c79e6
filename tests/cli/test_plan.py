"""`accel-trainer plan`."""

import json
from pathlib import Path

import pytest
import torch
from harness import checkpoint, cli
from labelled import coco_set
from safetensors.torch import load_file

from accel_trainer import parse
from accel_trainer.planning.gpus import Gpus
from accel_trainer.planning.meter import Meter
from accel_trainer.planning.rehearsal import _Rehearsal
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.task import LanguageModelTask

GIB = 2**30
SIZES = {"hidden_size": 2048, "intermediate_size": 2**17, "num_hidden_layers": 2, "num_attention_heads": 16}
LARGE = "lm --model.name large --data.path book.txt --data.context 512 --optim.name adamw --batch-size 16"


@pytest.fixture(autouse=True)
def _files(_isolated):
    Path("book.txt").write_text("Once upon a time, and so on.\n" * 900)
    Path("large").mkdir()
    Path("large/config.json").write_text(json.dumps({"model_type": "llama", **SIZES}))


def plan(*flags):
    return json.loads(cli("plan", *flags, "--json").stdout.splitlines()[-1])


def test_the_meter_follows_views_resizing_and_freeing():
    meter = Meter(is_fake=False)
    with meter.running():
        first = torch.zeros(1000)
        view = first[:10]
        del first
        second = torch.zeros(500)
        second.untyped_storage().resize_(0)
        third = torch.zeros(250)
        assert meter.peak_bytes == 6000
        del view
        meter.start_again()
    assert meter.peak_bytes == third.nbytes


def test_a_config_alone_gives_a_verdict_and_flags_that_do_make_it_fit():
    found = plan(LARGE, "--gpus 8 --gpu 10")
    adamw_state = 16 * found["parameters"] / GIB
    assert not found["fits"] and found["training_gib"] > adamw_state and found["hours"] is None
    assert found["checkpoint_gib"] == pytest.approx(0.75 * adamw_state, rel=0.001)

    assert "--parallel fsdp" in found["flags_to_fit"]
    mended = plan(LARGE, "--gpus 8 --gpu 10", found["flags_to_fit"])
    assert mended["fits"] and mended["evaluation_gib"] < mended["training_gib"] < 9
    assert not Path("runs").exists()


def test_a_config_alone_keeps_its_vocabulary_on_chats_and_says_when_a_tokenizer_changes_it():
    turns = [{"role": "user", "content": "What is 3?"}, {"role": "assistant", "content": "It is 3."}]
    Path("chats.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 20)
    assert plan(LARGE.replace("book.txt", "chats.jsonl"))["parameters"] == plan(LARGE)["parameters"]
    assert "not for the 32,000 of its config" in cli("plan", LARGE, "--data.tokenizer byte").stderr


def test_nf4_saves_what_it_should_and_the_text_says_what_is_left_out():
    lora = f"{LARGE} --model.lora-rank 2 --micro-batch-size 1 --activation-checkpointing"
    in_bf16 = plan(lora)
    text = cli("plan", lora, "--model.dtype nf4").stdout
    weights = next(float(line.split()[1]) for line in text.splitlines() if line.startswith("weights"))
    tables = 2 * 32000 * 2048
    assert weights == pytest.approx((2 * tables + (in_bf16["parameters"] - tables) * 17 / 32) / GIB, abs=0.02)
    assert in_bf16["evaluation_gib"] > 2 * in_bf16["parameters"] / GIB
    assert "It fits" in text and "MFU" in text and "planned, and not measured" in text


@pytest.mark.parametrize(("parallel", "gpus"), [("ddp", 1), ("fsdp", 2)])
def test_fake_tensors_give_the_peak_of_real_ones(parallel, gpus):
    flags = f"--data.path book.txt --model.width 64 --precision fp32 --parallel {parallel} --optim.name adamw"

    def peaks(is_fake):
        task = LanguageModelTask(parse(LanguageModelConfig, flags.split()))
        footprint = _Rehearsal(task, Gpus.from_flags(gpus, "h100")).run(is_fake)
        return footprint.training.total, footprint.evaluation.total

    assert peaks(is_fake=True) == pytest.approx(peaks(is_fake=False), rel=0.03)


@pytest.mark.parametrize(
    "recipe",
    [
        "lm --data.path book.txt --model.width 32 --ema.decay 0.9",
        "traffic --data.path a.csv --model.name stgncde --model.width 8",
        "detection --data.path set --model.name pico --data.size 64",
    ],
)
def test_every_recipe_is_planned_with_the_size_of_its_real_checkpoint(run, recipe):
    coco_set("set", [("train", 4), ("val", 3)])
    Path("a.csv").write_text("a,b\n" + "".join(f"{n % 7 + 1},{n % 5 + 1}\n" for n in range(60)))
    flags = f"{recipe} --batch-size 4 --duration 1 --precision fp32"
    found = plan(flags, "--gpus 2")
    cli(flags, "--out", run)
    files = checkpoint(run, 1).glob("[meo][omp]*.safetensors")
    stored = sum(tensor.nbytes for file in files for tensor in load_file(file).values())
    assert found["fits"] and found["checkpoint_gib"] * GIB == pytest.approx(stored, rel=0.03)


def test_a_mixture_of_experts_is_planned_without_values():
    config = {"model_type": "mixtral", **SIZES, "intermediate_size": 2**14}
    Path("large/config.json").write_text(json.dumps(config))
    found = plan(LARGE, "--gpus 16 --parallel hsdp --optim.name muon")
    assert found["fits"] and found["training_gib"] > 12 * found["parameters"] / 8 / GIB


@pytest.mark.parametrize(
    ("flags", "words"), [("--gpu h1000", "h100"), ("--gpus 0", "1 or more"), ("--gpus 5", "Use 10")]
)
def test_mistakes_are_refused(flags, words):
    cli("plan lm --data.path book.txt", flags, ok=False).refused(words)


def test_offloading_moves_the_state_to_the_host_and_eight_bits_shrink_it():
    flags = f"{LARGE} --micro-batch-size 1 --activation-checkpointing"
    plain, offloaded, in_8_bits = (plan(flags, more) for more in ("", "--cpu-offload", "--optim.name adamw8bit"))
    weights = 4 * plain["parameters"] / GIB
    assert offloaded["training_gib"] < plain["training_gib"] - 2.5 * weights
    assert offloaded["host_gib"] == pytest.approx(plain["host_gib"] + 4 * weights, rel=0.01)
    assert in_8_bits["checkpoint_gib"] == pytest.approx(1.5 * weights, rel=0.02)


def test_activation_checkpointing_is_offered_to_a_recipe_that_has_blocks():
    flags = "traffic --model.name staeformer --batch-size 64 --gpu 1.001"
    assert "--activation-checkpointing" in cli("plan", flags).output
    assert plan(flags, "--activation-checkpointing")["training_gib"] < 0.5 * plan(flags)["training_gib"]
