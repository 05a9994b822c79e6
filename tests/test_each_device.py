"""The recipes' paths for a GPU. Each test also runs on the CPU, at the same tiny size, so that it does not rot."""

import json
import math
import subprocess
import sys
import warnings

import pytest
import tiny_models
import torch
from harness import ROOT, assert_same_run, cli, series, stop_soon, summary
from labelled import coco_set

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

RECIPES = {
    "lm": "--model.name llama --data.path rows.jsonl --data.prompt-field question --data.response-field answer "
    "--optim.lr 0.01 --sample.tokens 2",
    "detection": "--data.path set --model.name pico --data.size 64",
    "traffic": "--model.width 8 --eval.max-examples 8 --loss.units scaled --data.path a.csv",
}


@pytest.fixture(params=RECIPES)
def recipe(request, device, tmp_path):
    tiny_models.save("llama")
    tiny_models.write_rows("rows.jsonl", tiny_models.pairs(40))
    coco_set("set", [("train", 4), ("val", 2)])
    (tmp_path / "a.csv").write_text("a,b\n" + "".join(f"{n % 7 + 1},{n % 5 + 1}\n" for n in range(80)))
    return f"{request.param} {RECIPES[request.param]} --device {device} --batch-size 2 --log.every 1 --eval.every 0"


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_trains_and_resumes_bit_identically(run, reference, recipe, precision):
    flags = f"{recipe} --precision {precision} --deterministic --duration 14"
    cli(flags, "--out", reference)
    cli(flags, "--out", run, before=stop_soon)
    cli(flags, "--out", run)
    assert_same_run(run, reference)
    assert math.isfinite(series(run, "val/loss")[14]) and summary(run)["skipped_updates"] <= 12 * (precision == "fp16")


def test_a_compiled_run_with_an_automatic_micro_batch_matches_a_plain_one(run, reference, recipe, device):
    flags = f"{recipe} --precision fp32 --duration 2 --optim.name sgd"
    cli(flags, "--out", reference)
    backend = {"ACCELERATE_DYNAMO_BACKEND": "inductor" if device == "cuda" else "eager"}  # Inductor takes minutes.
    cli(flags, "--micro-batch-size auto --out", run, env=backend)
    assert json.loads((run / "config.json").read_text())["resolved"]["compiled"]
    assert series(run, "train/loss") == pytest.approx(series(reference, "train/loss"), rel=0.02)


def count_waits():
    """On a GPU torch warns of each wait. On a CPU, reading a tensor's value stands in for one."""
    warnings.simplefilter("always")
    if torch.cuda.is_available():
        return torch.cuda.set_sync_debug_mode("warn")
    for name in ("item", "tolist", "nonzero", "__bool__", "__float__", "__int__"):

        def counted(self, *arguments, original=getattr(torch.Tensor, name)):  # noqa: B008
            warnings.warn("called a synchronizing operation", stacklevel=2)
            return original(self, *arguments)

        setattr(torch.Tensor, name, counted)


def test_an_update_waits_for_the_device_once(tmp_path, recipe):
    flags = f"{recipe} --precision bf16 --micro-batch-size 1 --ema.decay 0.9 --optim.name sgd"
    outputs = [cli(flags, f"--duration {n} --out", tmp_path / str(n), before=count_waits).stderr for n in (2, 6)]
    short, long = (
        [line for line in output.splitlines() if "Warning: called a synchronizing" in line] for output in outputs
    )
    assert len(long) - len(short) == 4, sorted(long)


def test_the_speed_benchmark_runs_and_its_loops_agree(device):
    command = [sys.executable, ROOT / "benchmarks/lm_speed.py", "tiny"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    losses = [float(line.split("last loss ")[1][:6]) for line in result.stdout.splitlines() if "tokens/s" in line]
    assert losses == pytest.approx([losses[0]] * 3, abs=0.02), result.stderr
