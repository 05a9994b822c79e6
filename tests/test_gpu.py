"""What only a GPU can show. Run with `pytest -m gpu`."""

import json
import warnings

import pytest
import torch
from harness import (
    assert_same_run,
    assert_same_tensors,
    cli,
    events,
    free_port,
    series,
    stop_soon,
    summary,
    toy,
    weights,
)

pytestmark = pytest.mark.gpu

LM = "lm --duration 60 --eval.every 30 --eval.max-examples 96 --log.every 1"


def resolved(run):
    return json.loads((run / "config.json").read_text())["resolved"]


@pytest.mark.parametrize(
    "flags", ["", "--precision fp16", "--precision fp32 --workers 2 --micro-batch-size 4", "--compile on"]
)
def test_the_language_model_learns_as_it_does_on_the_cpu(run, reference, flags):
    cli(LM, "--device cpu --precision fp32 --out", reference)
    cli(LM, flags, "--out", run)
    assert resolved(run)["device"] == "cuda" and resolved(run)["compiled"] == ("compile" in flags)
    if "precision" not in flags:
        assert resolved(run)["precision"] == ("bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16")
    assert summary(run)["metrics"]["val/loss"] == pytest.approx(summary(reference)["metrics"]["val/loss"], abs=0.05)
    assert summary(run)["usage"]["peak_gpu_memory_mib"] > 0
    for device in ("cpu", "cuda"):
        assert cli("predict", run, "The --max-tokens 100 --device", device).stdout.startswith("The")


def test_overflow_and_nan_are_skipped(run):
    toy(run, "--precision fp16 --model.batch-norm", faults={"spike": [3], "spike_by": 1e6, "nan_loss": [6]})
    assert {3: "fp16 overflow", 6: "non-finite loss"}.items() <= {
        e["step"]: e["reason"] for e in events(run, "skip")
    }.items()
    assert series(run, "train/loss_scale")[4] == series(run, "train/loss_scale")[3] / 2
    assert all(tensor.isfinite().all() for tensor in weights(run).values())


@pytest.mark.parametrize("flags", ["--precision fp16 --workers 2", "--precision bf16 --optim.name muon"])
def test_deterministic_resume_is_bit_identical(run, reference, flags):
    flags += " --deterministic --model.dropout 0.2 --model.batch-norm --model.awkward --data.augment --ema.decay 0.9"
    toy(reference, flags)
    toy(run, flags, faults={"signal_at": 5})
    toy(run, flags)
    assert_same_run(run, reference)


def test_deterministic_resume_of_the_language_model_is_bit_identical(run, reference):
    flags = f"{LM} --deterministic --model.dropout 0.1 --data.context 256"
    cli(flags, "--out", reference)
    cli(flags, "--out", run, before=stop_soon)
    cli(flags, "--out", run)
    assert summary(run)["resumed_from"] == 1
    assert_same_run(run, reference)


def test_a_run_moves_between_cpu_and_gpu(run, reference):
    toy(reference, "--device cpu --precision fp32")
    toy(run, "--device cpu --precision fp32", processes=2, faults={"signal_at": 4})
    toy(run, "--device cuda --precision fp32", faults={"signal_at": 8})
    toy(run, "--device cpu --precision fp32")
    assert series(run, "train/loss") == pytest.approx(series(reference, "train/loss"), abs=2e-3)  # TF32 rounds.


def test_ddp_over_nccl_matches_one_plain_process(run, reference):
    """With one GPU nothing is wrapped, and this shows only that a launcher's variables do no harm."""
    processes = min(2, torch.cuda.device_count())
    alone = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    toy(run, "--precision fp32 --micro-batch-size 3", processes=processes, env=alone if processes == 1 else None)
    toy(reference, "--precision fp32 --micro-batch-size 3")
    assert_same_tensors(weights(run), weights(reference), 2e-3)


def warn_of_each_wait():
    warnings.simplefilter("always")
    torch.cuda.set_sync_debug_mode("warn")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_an_update_waits_for_the_device_once(tmp_path, precision):
    flags = f"lm --precision {precision} --micro-batch-size 4 --ema.decay 0.9 --data.val-fraction 0"
    outputs = [
        cli(flags, f"--duration {n} --out", tmp_path / str(n), before=warn_of_each_wait).stderr for n in (10, 30)
    ]
    short, long = (output.count("called a synchronizing CUDA operation") for output in outputs)
    assert long - short == 20


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["stid", "mixer", "agcrn", "stgncde", "dcrnn", "staeformer", "gwnet"])
def test_each_forecaster_learns(run, name, precision):
    flags = "--duration 40 --model.width 16 --log.every 10 --eval.every 0 --eval.batch-size 512 --loss.units scaled"
    cli(f"traffic --model.name {name} --precision {precision} {flags} --out", run)
    assert summary(run)["metrics"]["test/mae"] < series(run, "train/mae")[10]
    assert summary(run)["skipped_updates"] < (10 if precision == "fp16" else 1)
