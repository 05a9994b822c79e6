"""Checkpoints under kills, damage and full disks."""

import functools
import json
import os
import resource
import shutil
import signal
import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import (
    ROOT,
    assert_same_run,
    assert_same_tensors,
    checkpoint,
    cli,
    series,
    snapshot,
    steps_saved,
    summary,
    toy,
    weights,
)
from hypothesis import given
from hypothesis import strategies as st
from toy import Net, ToyModel

from accel_trainer import UsageError
from accel_trainer.checkpoint.storage.folder import damage_in
from accel_trainer.checkpoint.storage.shards import read_tensors
from accel_trainer.checkpoint.storage.values import pack, unpack
from accel_trainer.checkpoint.storage.writer import BackgroundWriter

FLAGS = "--checkpoint.every 4 --eval.every 4 --ema.decay 0.9 --model.dropout 0.1"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """An uninterrupted run, and the same run stopped at update 9, whose checkpoints are 8 and 9."""
    folder = tmp_path_factory.mktemp("originals")
    toy(folder / "whole", FLAGS, "--device cpu")
    toy(folder / "stopped", FLAGS, "--device cpu", faults={"signal_at": 9})
    return folder / "whole", folder / "stopped"


def die_at_operation(number):
    """SIGKILL this process just before the writer thread's `number`th sync, rename or removal."""
    import threading

    count = [0]

    def deadly(function):
        def call(*arguments, **options):
            if threading.current_thread().name.startswith("checkpoint-writer"):
                count[0] += 1
                if count[0] == number:
                    os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    os.fsync, os.rename, os.rmdir = map(deadly, (os.fsync, os.rename, os.rmdir))


def test_sigkill_at_each_operation_of_a_save_loses_nothing(tmp_path, originals):
    whole, stopped = originals
    for number in range(1, 100):
        run = shutil.copytree(stopped, tmp_path / f"run{number}")
        if toy(run, FLAGS, before=functools.partial(die_at_operation, number), ok=False).codes == [0]:
            break
        unfinished = list(run.rglob(".*.partial/"))
        result = toy(run, FLAGS)
        assert ("ended while writing" in result.stdout) == bool(unfinished)
        assert_same_run(run, whole)
        assert [path.name for path in run.rglob(".*")] == [".lock"]
    assert 25 < number < 99


def zero_512_bytes(path):
    content = bytearray(path.read_bytes())
    start = max(0, len(content) - 600)
    content[start : start + 512] = bytes(len(content[start : start + 512]))
    path.write_bytes(content)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("damage", [zero_512_bytes, truncate, Path.unlink])
def test_damage_to_any_file_is_named_set_aside_and_passed_over(tmp_path, originals, damage):
    whole, stopped = originals
    names = [path.name for path in checkpoint(stopped, 9).iterdir()]
    assert len(names) == 9
    for name in names:
        run = shutil.copytree(stopped, tmp_path / name)
        damage(checkpoint(run, 9) / name)
        result = toy(run, FLAGS)
        assert f"step-00000009 is damaged ({name}" in result.stdout
        assert (run / "damaged/step-00000009").is_dir() and summary(run)["resumed_from"] == 8
        assert_same_run(run, whole)


def test_a_run_without_a_usable_checkpoint_is_never_started_again(run, originals):
    shutil.copytree(originals[1], run)
    for step in steps_saved(run):
        truncate(checkpoint(run, step) / "model.safetensors")
    before = snapshot(run)
    toy(run, FLAGS, processes=2, ok=False).refused("No checkpoint is usable", "step-00000008", "step-00000009")
    assert snapshot(run) == before
    shutil.rmtree(run / "checkpoints")
    toy(run, FLAGS, ok=False).refused("no usable checkpoint")


def test_damaged_best_weights_are_set_aside_and_replaced(run, originals):
    shutil.copytree(originals[1], run)
    zero_512_bytes(run / "best/model.safetensors")
    assert "best is damaged" in toy(run, FLAGS).stdout
    assert damage_in(run / "best") is None
    assert summary(run)["metrics"] == summary(originals[0])["metrics"]


def test_verify_checks_every_folder_and_changes_nothing(run, originals):
    shutil.copytree(originals[1], run)
    assert cli("verify", run).stdout.count("ok ") == 4
    zero_512_bytes(checkpoint(run, 8) / "optimizer.safetensors")
    zero_512_bytes(run / "last/model.safetensors")
    before = snapshot(run)
    result = cli("verify", run, ok=False)
    assert result.codes == [1] and result.stdout.count("DAMAGED") == 2 and "optimizer.safetensors" in result.stdout
    assert snapshot(run) == before
    cli("verify", run / "nothing", ok=False).refused("holds no checkpoints")


def test_a_newer_format_is_refused_and_left_alone(run, originals):
    shutil.copytree(originals[1], run)
    manifest = checkpoint(run, 9) / "manifest.json"
    manifest.write_text(json.dumps({"format_version": 3, "shards": []}))
    before = snapshot(run)
    toy(run, FLAGS, ok=False).refused("format version 3", "Upgrade")
    assert snapshot(run) == before


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


@pytest.mark.parametrize("processes", [1, 2])
def test_a_disk_that_takes_no_more_gets_a_message_and_keeps_what_there_was(run, processes):
    flags = "--model.width 128 --checkpoint.keep 1 --duration 101 --eval.every 10 --checkpoint.every 10"
    toy(run, flags, faults={"signal_at": 9})
    toy(run, flags, faults={"signal_at": 11})
    assert steps_saved(run) == [10, 11]
    for age, step in enumerate(steps_saved(run)):  # The newest looks the oldest.
        os.utime(checkpoint(run, step), (1e9 - age, 1e9 - age))
    result = toy(run, flags, before=limit_file_size, processes=processes, ok=False)
    assert set(result.codes) == {1} and "Traceback" not in result.output
    assert result.stderr.count("Cannot write") == 1 and "File too large" in result.stderr
    assert steps_saved(run) == [11] and summary(run)["status"] == "failed"
    assert cli("verify", run).stdout.count("ok ") == 3 and not list(run.rglob("*.partial"))
    toy(run, flags)
    assert steps_saved(run) == [101] and list(series(run, "train/loss")) == list(range(1, 102))


def test_an_unwritable_run_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    toy(tmp_path / "file/run", ok=False).refused("Cannot write in", "--out")


@pytest.mark.parametrize(("keep", "kept"), [("2", [10, 12]), ("1", [12]), ("all", [0, 5, 10, 12])])
def test_retention(run, keep, kept):
    toy(run, f"--checkpoint.every 5 --checkpoint.keep {keep}")
    assert steps_saved(run) == kept


@pytest.mark.parametrize(("every", "some"), [("1ep", [0, 4, 7, 10, 12]), ("0.01s", list(range(13)))])
def test_checkpoints_by_epoch_and_by_wall_time(run, every, some):
    toy(run, f"--checkpoint.every {every} --checkpoint.keep all", processes=2, faults={"sleep": 0.02, "rank": 1})
    assert steps_saved(run) == some


def test_files_are_safetensors_and_json_and_follow_the_umask(run):
    toy(run, FLAGS, before=functools.partial(os.umask, 0o027))
    stored = [path for name in ("checkpoints", "best", "last") for path in (run / name).rglob("*") if path.is_file()]
    assert {path.suffix for path in stored} == {".safetensors", ".json"}
    assert {stat.S_IMODE(path.stat().st_mode) for path in run.rglob("*")} == {0o640, 0o750}
    assert "middle.weight/exp_avg" in read_tensors(checkpoint(run, 12) / "optimizer.safetensors")


def test_tied_channels_last_compiled_ddp_weights_load_strictly_into_the_plain_model(run, reference):
    toy(run, "--model.awkward --duration 3", processes=2, env={"ACCELERATE_DYNAMO_BACKEND": "AOT_EAGER"})
    toy(reference, "--model.awkward --duration 3")
    assert json.loads((run / "config.json").read_text())["resolved"]["compiled"]
    net = Net(ToyModel(awkward=True))
    net.load_state_dict(weights(run), strict=True)
    assert net.twin.weight is net.middle.weight
    assert_same_tensors(net.state_dict(), weights(reference), 1e-4)


def test_a_version_1_run_still_resumes(run):
    fixture = ROOT / "tests/fixtures/version-1"
    shutil.copytree(fixture / "run", run)
    toy(run, "--config", checkpoint(run, 5) / "config.json", "--checkpoint.keep all")
    assert (summary(run)["status"], summary(run)["resumed_from"]) == ("finished", 5)
    # Not bit for bit: other processors and versions of torch round differently.
    assert_same_tensors(weights(run), read_tensors(fixture / "final.safetensors"), 1e-4)


plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
keys = st.text(alphabet="$tuple", max_size=6) | st.integers() | st.tuples(st.integers())
nested = st.recursive(plain, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner))


@given(nested)
def test_a_tasks_values_come_back_with_their_types(value):
    assert repr(unpack(json.loads(json.dumps(pack(value, {}), allow_nan=False)), {})) == repr(value)


def test_arrays_come_back_as_arrays_and_objects_are_refused():
    tensors = {}
    back = unpack(pack({"a": np.arange(6)[::-2], "t": [torch.ones(2)]}, tensors), tensors)
    assert isinstance(back["a"], np.ndarray) and back["a"].tolist() == [5, 3, 1] and back["t"][0].tolist() == [1, 1]
    with pytest.raises(UsageError, match="cannot hold a set"):
        pack({"seen": {1}}, {})


dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool])


@given(st.lists(st.tuples(st.lists(st.integers(0, 4), max_size=4), dtypes), min_size=1, max_size=4), st.data())
def test_any_tensors_are_written_as_they_were_and_any_flipped_bit_is_noticed(tmp_path_factory, kinds, data):
    folder = tmp_path_factory.mktemp("folder") / "best"
    tensors = {str(n): (9 * torch.randn(shape)).to(dtype).transpose(0, -1) for n, (shape, dtype) in enumerate(kinds)}
    tensors["tied"] = tensors["0"]
    expected = {name: tensor.clone() for name, tensor in tensors.items()}
    writer = BackgroundWriter()
    writer.write({folder: {"model.safetensors": tensors}})
    for tensor in tensors.values():  # Training goes on during the write.
        tensor.zero_()
    writer.wait()
    assert damage_in(folder) is None
    assert_same_tensors(read_tensors(folder / "model.safetensors"), expected)

    content = bytearray((folder / "model.safetensors").read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    (folder / "model.safetensors").write_bytes(content)
    assert "checksum" in damage_in(folder)
