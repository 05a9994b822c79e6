"""FSDP on real processes, against one process."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import tiny_models
import torch
from harness import (
    assert_same_run,
    assert_same_tensors,
    checkpoint,
    cli,
    events,
    series,
    steps_saved,
    summary,
    toy,
    weights,
)
from hypothesis import given
from hypothesis import strategies as st
from labelled import coco_set
from safetensors.torch import load_file, save_file
from toy import Net, ToyModel

from accel_trainer import printable
from accel_trainer.checkpoint.storage.shards import part_name, read_tensors

FSDP = "--parallel fsdp"
MODEL = "--model.blocks 2 --model.awkward --ema.decay 0.8 --optim.clip 0.2 --optim.lr 0.003"


def assert_close(run, reference, tolerance=1e-4):
    for name in ("train/loss", "train/grad_norm", "val/loss", "test/loss"):
        assert series(run, name) == pytest.approx(series(reference, name), abs=tolerance), name


@pytest.mark.parametrize(("processes", "optimizer"), [(2, "adamw"), (3, "muon"), (3, "sgd")])
def test_fifty_sharded_updates_match_one_process(run, reference, processes, optimizer):
    flags = f"{MODEL} --duration 50 --optim.name {optimizer} --data.test 1"
    toy(reference, flags)
    toy(run, flags, FSDP, "--micro-batch-size 2", processes=processes)
    assert_close(run, reference)
    assert summary(run)["local_parameters"] < 1.2 * summary(run)["parameters"] / processes
    assert_same_tensors(weights(run, "best"), weights(reference, "best"), 1e-4)
    Net(ToyModel(blocks=2, awkward=True)).load_state_dict(weights(run))
    for rank in range(processes):
        part = load_file(checkpoint(run, 50) / part_name("model", rank, processes))
        assert len(part["blocks.0.weight"]) == len(torch.arange(16).chunk(processes)[rank])
    assert {path.suffix for path in checkpoint(run, 50).iterdir()} == {".json", ".safetensors"}


def test_any_layout_resumes_any_other(run, reference):
    flags = f"{MODEL} --duration 14 --optim.name muon"
    toy(reference, flags)
    layouts = [(2, FSDP), (3, FSDP), (2, ""), (3, FSDP), (1, ""), (2, FSDP), (1, FSDP)]
    for number, (processes, parallel) in enumerate(layouts, 1):
        toy(run, flags, parallel, processes=processes, faults={"signal_at": 2 * number % 14})
        assert summary(run)["step"] == 2 * number
    assert_close(run, reference, 1e-5)
    assert_same_tensors(weights(run), weights(reference), 1e-5)


def test_a_sharded_resume_is_bit_identical_and_passes_over_a_damaged_part(run, reference):
    flags = f"{MODEL} {FSDP} --model.dropout 0.2 --model.batch-norm --precision fp16 --checkpoint.every 3"
    toy(reference, flags, processes=2)
    toy(run, flags, processes=2, faults={"signal_at": 7})
    (checkpoint(run, 7) / part_name("optimizer", 1, 2)).write_bytes(b"")
    assert cli("verify", run, ok=False).codes == [1]
    result = toy(run, flags, processes=2)
    assert summary(run)["resumed_from"] == 6 and "optimizer-00002-of-00002" in result.stdout
    assert_same_run(run, reference)


def test_overflow_and_rollback_under_sharding_are_as_under_ddp(run, reference):
    flags = f"{MODEL} --precision fp16 --checkpoint.every 2 --guard.max-bad-updates 2"
    faults = {"spike": [3], "spike_by": 1e6, "nan_loss": [7], "rank": 1}
    for out, parallel in ((reference, ""), (run, FSDP)):
        toy(out, flags, parallel, processes=2, faults=faults)
    assert [row["step"] for row in events(run, "skip")] == [row["step"] for row in events(reference, "skip")] != []
    assert series(run, "train/loss_scale") == series(reference, "train/loss_scale")
    assert_close(run, reference, 2e-3)
    shutil.rmtree(run)
    result = toy(run, flags, FSDP, "--guard.max-rollbacks 1", processes=2, faults={"nan_loss": [5, 6]}, ok=False)
    assert result.codes == [3, 3] and len(events(run, "rollback")) == 1
    cli("verify", run)


def fill_the_second_disk():
    if os.environ["RANK"] == "1":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))


def test_a_part_that_cannot_be_written_ends_the_job_and_loses_nothing(run):
    toy(run, FSDP, processes=2, faults={"signal_at": 4})
    result = toy(run, FSDP, processes=2, before=fill_the_second_disk, ok=False)
    assert result.codes == [1, 1] and "Cannot write" in result.stderr and steps_saved(run)[-1] == 4
    toy(run, FSDP, processes=2)
    assert summary(run)["status"] == "finished" and not list(run.glob("checkpoints/.*"))


@given(st.integers(1, 9), st.integers(1, 4), st.integers(1, 4))
def test_parts_written_by_any_number_are_read_by_any_other(tmp_path_factory, size, writers, readers):
    folder, tensor = tmp_path_factory.mktemp("parts"), torch.arange(size * 2.0).view(size, 2)
    for rank, rows in enumerate([*tensor.chunk(writers), *[tensor[:0]] * writers][:writers]):
        whole = {"w/step": torch.tensor(3.0), "buffer": tensor.clone()} if rank == 0 else {}
        save_file({"w/exp_avg": rows.clone(), **whole}, folder / part_name("a", rank, writers))
    for rank in range(readers):
        rows = slice(rank * 3, rank * 3 + 3)
        found = read_tensors(folder / "a.safetensors", {"w": rows})
        assert_same_tensors(found, {"w/exp_avg": tensor[rows], "w/step": torch.tensor(3.0), "buffer": tensor})


@pytest.mark.parametrize(
    "model",
    ["llama --activation-checkpointing --optim.lr 0.003", "gpt2 --model.lora-rank 2", "decoder --model.width 16"],
)
def test_language_models_match_one_process_and_sample(run, reference, model):
    if model.split()[0] in tiny_models.SETTINGS:
        tiny_models.save(model.split()[0])
    tiny_models.write_rows("rows.jsonl", tiny_models.pairs(50))
    flags = "--data.path rows.jsonl --data.prompt-field question --data.response-field answer --precision fp32"
    flags += f" --batch-size 4 --duration 6 --log.every 1 --eval.every 3 --sample.tokens 4 --model.name {model}"
    flags += " --sample.prompts What"
    cli("lm", flags, "--out", reference)
    cli("lm", flags, FSDP, "--micro-batch-size 1 --out", run, processes=2)
    assert_close(run, reference)
    in_one_process = cli("predict", run, "What --max-tokens 4 --seed 0 --precision fp32").stdout
    assert printable(summary(run)["sample"]) + "\n" == in_one_process
    scores = json.loads(cli("evaluate", checkpoint(run, 6), "--precision fp32").stdout)
    assert scores["val/loss"] == pytest.approx(series(run, "val/loss")[6], abs=1e-5)


@pytest.mark.parametrize(
    "recipe",
    [
        "detection --data.path set --model.name pico --data.size 64 --optim.name sgd",
        *(f"traffic --data.path a.csv --model.name {name} --model.width 8" for name in ("stid", "agcrn", "stgncde")),
    ],
)
def test_the_other_recipes_match_ddp(run, reference, recipe):
    coco_set("set", [("train", 4), ("val", 3)])
    Path("a.csv").write_text("a,b\n" + "".join(f"{n % 7 + 1},{n % 5 + 1}\n" for n in range(60)))
    for out, parallel in ((reference, ""), (run, FSDP)):
        cli(
            recipe,
            "--batch-size 4 --duration 3 --log.every 1 --eval.every 0 --precision fp32",
            parallel,
            "--out",
            out,
            processes=2,
        )
    assert_close(run, reference, 2e-3)


def test_what_cannot_be_sharded_is_refused_at_the_start(run):
    Path("mine.py").write_text(
        "import torch\nfrom own_models import Bigram\n"
        "def build(vocab_size):\n    model = Bigram(vocab_size)\n"
        "    model.heat = torch.nn.Parameter(torch.ones(()))\n    return model\n"
    )
    cli("lm --model.name mine:build", FSDP, "--out", run, processes=2, ok=False).refused("scalar heat")
    cli("traffic --loss.weight-penalty 0.1", FSDP, "--out", run, ok=False).refused("--parallel fsdp")
    assert not run.exists()
