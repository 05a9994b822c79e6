"""The loop on a GPU: overflow, exact resumes, moving between devices, `fit`, and code from the hub."""

import copy
import os
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers
from harness import assert_same_run, assert_same_tensors, events, in_a_process, series, summary, toy, weights
from taught import in_place_of_the_toy
from watching import assert_as_on_the_cpu, resolved, skip_without_bitsandbytes, updates, watch, watching

from accel_trainer import fit

pytestmark = pytest.mark.gpu

AWKWARD = "--model.dropout 0.2 --model.batch-norm --model.awkward --model.blocks 1 --data.augment --ema.decay 0.9"


def test_overflow_and_nan_are_skipped(run):
    toy(run, "--precision fp16 --model.batch-norm", faults={"spike": [3], "spike_by": 1e6, "nan_loss": [6]})
    reasons = {event["step"]: event["reason"] for event in events(run, "skip")}
    assert (reasons[3], reasons[6]) == ("fp16 overflow", "non-finite loss")
    assert series(run, "train/loss_scale")[4] == series(run, "train/loss_scale")[3] / 2
    assert all(tensor.isfinite().all() for tensor in weights(run).values())


@pytest.mark.parametrize(
    "flags",
    [
        "--precision fp16 --workers 1",
        "--precision bf16 --optim.name muon --activation-checkpointing",
        "--precision fp16 --cpu-offload --micro-batch-size 6",
        "--optim.name adamw8bit --model.width 96",
    ],
)
def test_a_deterministic_resume_is_bit_identical(run, reference, flags):
    skip_without_bitsandbytes(flags)
    flags += f" --deterministic --duration 8 {AWKWARD}"
    toy(reference, flags, **watching(reference))
    toy(run, flags, faults={"signal_at": 5})
    toy(run, flags)
    assert_same_run(run, reference)
    assert "offload" in flags or len(updates(reference)[-1]["waits"]) == 1


@pytest.mark.parametrize(
    ("processes", "flags"), [(1, ""), pytest.param(2, "--parallel fsdp", marks=pytest.mark.gpu(2))]
)
def test_a_task_makes_its_batches_and_calls_its_teacher(run, reference, processes, flags):
    flags = f"--model.blocks 1 --duration 3 {flags}"
    toy(reference, flags, "--device cpu", processes=processes, before=in_place_of_the_toy)
    toy(run, flags, "--precision bf16", processes=processes, before=in_place_of_the_toy)
    assert series(run, "train/loss") == pytest.approx(series(reference, "train/loss"), rel=0.03)


def test_a_run_moves_between_cpus_and_a_gpu(run, reference):
    toy(reference, "--device cpu")
    toy(run, "--device cpu", processes=2, faults={"signal_at": 3})
    toy(run, "--no-tf32", faults={"signal_at": 6})
    toy(run, "--no-tf32 --cpu-offload", faults={"signal_at": 9})
    assert resolved(run)["device"] == "cuda"
    toy(run, "--device cpu")
    assert series(run, "train/loss") == pytest.approx(series(reference, "train/loss"), abs=1e-4)


@pytest.mark.gpu(2)
@pytest.mark.parametrize("flags", ["--parallel ddp", "--cpu-offload"])
def test_two_gpus_match_one_cpu(run, reference, flags):
    common = "--model.blocks 2 --optim.name muon --optim.lr 0.003 --ema.decay 0.8 --duration 4"
    toy(reference, common, "--device cpu", **watching(reference))
    toy(run, common, flags, "--no-tf32 --micro-batch-size 3", processes=2, **watching(run))
    assert_as_on_the_cpu(run, reference, 1e-4, most_waits=100 if "offload" in flags else 1)
    assert_same_tensors(weights(run), weights(reference), 1e-4)


def fit_without_and_with_offload():
    data = torch.utils.data.TensorDataset(torch.ones(8, 2), torch.ones(8, 2))
    settings = {"loss": torch.nn.MSELoss(), "duration": 1, "batch_size": 4}
    fit(torch.nn.Linear(2, 2), data, out="plain", **settings)
    model = torch.nn.Linear(2, 2)
    fit(model, data, out="offloaded", cpu_offload=True, **settings)
    fit(model, data, out="again", **settings)


@pytest.mark.gpu(2)
def test_a_script_may_offload_after_a_run_that_did_not():
    result = toy("unused", processes=2, before=fit_without_and_with_offload, ok=False)
    assert summary(Path("offloaded"))["status"] == "finished" and "Build it anew" in result.stderr


def start_cuda_and_report_at_the_end():
    """As a user's script does that moves a tensor before it trains."""
    from accel_trainer.loop.trainer import Trainer

    torch.ones(1, device="cuda")
    end = Trainer.end

    def reporting(*arguments):
        large = torch.empty(2**24, device="cuda")
        (segment,) = [each for each in torch.cuda.memory_snapshot() if each["allocated_size"] >= large.nbytes]
        print(f"expandable {segment['is_expandable']}, tf32 {torch.backends.cuda.matmul.allow_tf32}")
        return end(*arguments)

    Trainer.end = reporting


def test_segments_are_expandable_and_a_launchers_compiler_does_not_turn_tf32_on(run):
    backend = {"ACCELERATE_DYNAMO_BACKEND": "eager"}
    result = toy(run, "--no-tf32 --duration 1", before=start_cuda_and_report_at_the_end, env=backend)
    assert "expandable True, tf32 False" in result.stdout and resolved(run)["compiled"]


def fit_on_each_device():
    """With `from_pretrained`'s defaults, this model would fetch layers from the hub as soon as it is on a GPU."""
    watch()
    model = transformers.AutoModelForCausalLM.from_pretrained("llama")
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.arange(160).view(20, 8) * 7 % 50]
    settings = {"precision": "fp32", "tf32": False, "duration": 3, "batch_size": 4, "log": {"every": 1}}
    for folder, own in (("reference", {"device": "cpu"}), ("run", {"activation_checkpointing": True})):
        os.environ["WATCHED"] = f"{folder}.watched"
        fit(copy.deepcopy(model), rows[:16], rows[16:], out=folder, **settings, **own)


def test_fit_trains_a_users_pretrained_model_without_the_hub(run, reference):
    tiny_models.save("llama")
    in_a_process(fit_on_each_device)
    assert_as_on_the_cpu(run, reference, 1e-4, most_waits=2)  # transformers looks once for packed examples.
