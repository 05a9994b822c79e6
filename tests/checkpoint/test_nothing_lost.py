"""What surrounds the checkpoints: other people's files, hang-ups, bad data, time limits, blow-ups and locks."""

import errno
import fcntl
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import toy as toy_module
from harness import (
    Job,
    assert_same_run,
    checkpoint,
    cli,
    series,
    snapshot,
    start_toy,
    steps_saved,
    summary,
    toy,
    wait_until,
)
from labelled import coco_set

from accel_trainer import GuardConfig
from accel_trainer.checkpoint.storage import run_folder
from accel_trainer.counters import Counters, Measurement, Sums
from accel_trainer.loop.guard import Guard

LM = "lm --model.width 16 --model.layers 1 --duration 4 --batch-size 2 --data.context 8 --sample.tokens 4"


@pytest.mark.parametrize(
    "theirs",
    ["config.json", "metrics.jsonl", "summary.json", "report.html", "checkpoints/model.pt", "best/a.txt", "last/b"],
)
def test_a_folder_with_someone_elses_files_in_the_way_is_refused_untouched(run, theirs):
    (run / "checkpoints").mkdir(parents=True)
    (run / theirs).parent.mkdir(exist_ok=True)
    (run / theirs).write_text('{"mine": 1}')
    before = snapshot(run)
    toy(run, ok=False).refused("is not a run's folder", theirs.partition("/")[0])
    assert snapshot(run) == before


def test_a_run_shares_its_folder_with_its_data_and_resumes(run, reference):
    run.mkdir()
    (run / "book.txt").write_text("Once upon a time.\n" * 40)
    (run / "sample.txt").write_text("A sample of my own.\n" * 9)
    shutil.copytree(run, "texts")
    theirs = snapshot(run)
    (run / "STOP").touch()
    first = cli(LM, "--data.path run --out run")
    assert summary(run)["step"] == 1
    assert "sample.txt is not written" in first.output + cli(LM, "--data.path run --out run").output
    cli(LM, "--data.path texts --out", reference)
    assert_same_run(run, reference)
    assert theirs.items() <= snapshot(run).items()


def test_reports_replace_only_reports(run):
    toy(run)
    cli("report run --to page.html")
    cli("report run --to page.html")
    Path("mine.html").write_text("<p>Mine</p>")
    cli("report run --to mine.html", ok=False).refused("mine.html exists")
    (run / "summary.json").write_text(json.dumps(summary(run) | {"metrics": [1], "usage": "fast"}))
    cli("report run", ok=False).refused("summary.json", "wrong kind")


def test_a_hang_up_saves_the_run_unless_it_is_under_nohup(run, reference):
    faults = {"signal_at": 3, "signal": "SIGHUP"}
    toy(run, faults=faults)
    assert (summary(run)["stop_reason"], steps_saved(run)[-1]) == ("SIGHUP", 3)
    toy(reference, faults=faults, before=partial(signal.signal, signal.SIGHUP, signal.SIG_IGN))
    toy(run)
    assert_same_run(run, reference)


def close_the_terminal_in_update_3():
    terminal, screen = pty.openpty()
    os.dup2(screen, 1)
    os.dup2(screen, 2)
    sys.stdout = sys.stderr = os.fdopen(1, "w")
    loss = toy_module.Toy.loss
    still_open = [terminal]

    def closing(self, model, batch, progress):
        if progress.step == 2 and still_open:
            os.close(still_open.pop())
        print("The user's own line.", flush=True)
        return loss(self, model, batch, progress)

    toy_module.Toy.loss = closing


def test_a_closed_terminal_is_no_failure(run):
    toy(run, before=close_the_terminal_in_update_3, env={"TERM": "xterm"})
    assert summary(run)["status"] == "finished"


def lose_an_example(split, after, rank):
    """It cannot be read once so many of the split's have been."""
    from accel_trainer.loop.trainer import Trainer

    get = toy_module.Rows.__getitem__
    read = []

    def failing(self, index):
        if self.split == split and os.environ.get("RANK", "0") == rank:
            read.append(index)
            if len(read) > after:
                raise FileNotFoundError("row.bin is gone")
        return get(self, index)

    def train(self):
        toy_module.Rows.__getitem__ = failing
        return plain_train(self)

    plain_train, Trainer._train = Trainer._train, train


@pytest.mark.parametrize(
    ("split", "after", "processes", "flags", "step"),
    [
        ("train", 56, 1, "--precision fp16 --model.batch-norm --micro-batch-size 4", 4),
        ("train", 26, 2, "--model.batch-norm", 4),
        ("train", 24, 2, "--parallel fsdp", 4),
        ("val", 7, 2, "", 6),
    ],
)
def test_data_that_goes_missing_costs_no_update(run, reference, split, after, processes, flags, step):
    fault = partial(lose_an_example, split, after, rank=str(processes - 1))
    result = toy(run, flags, processes=processes, before=fault, ok=False)
    assert set(result.codes) == {1} and "row.bin is gone" in result.stderr
    assert (summary(run)["status"], steps_saved(run)[-1]) == ("failed", step)
    toy(run, flags, processes=processes)
    toy(reference, flags, processes=processes)
    assert_same_run(run, reference)


def test_every_start_advances_though_validation_outlasts_the_time_limit(run, reference):
    flags = "--duration 2 --eval.every 1 --eval.batch-size 4"
    for _ in range(6):
        toy(run, flags, "--time-limit 0.1s", faults={"eval_sleep": 0.1})
    toy(reference, flags)
    assert_same_run(run, reference)


def test_a_start_that_gets_nowhere_says_so(run):
    flags = "--eval.every 2 --eval.batch-size 4"
    assert "begin at the same place" not in toy(run, flags, faults={"signal_in_eval": 2}).output
    assert "begin at the same place" in toy(run, flags, faults={"signal_in_eval": 2}).output


def test_ctrl_c_does_not_wait_for_the_data(run):
    job = start_toy(run, faults={"slow_data": 600}, env={"TOY_READY": "ready"})
    wait_until(Path("ready").exists)
    os.kill(job.processes[0].pid, signal.SIGINT)
    assert job.wait(30).codes != [0] and not run.exists()


def test_a_finite_blow_up_is_rolled_back_or_on_request_only_named(run, reference):
    flags = "--duration 30 --checkpoint.every 3 --optim.lr 1e-3"
    assert "from update 30 to 9" in toy("mended", flags, faults={"wreck_at": 10, "wreck_by": 5.0}).output
    assert summary(Path("mended"))["status"] == "finished" and series(Path("mended"), "val/loss")[30] < 1

    result = toy(run, flags, "--guard.no-blow-ups", faults={"wreck_at": 10, "wreck_by": 5.0})
    assert f"healthy checkpoint is kept: {checkpoint(run, 9)}" in result.output
    assert steps_saved(run) == [9, 27, 30] and 10 < summary(run)["blew_up_at"] < 20

    assert "blew up" not in toy(reference, flags, faults={"spike": [10, 11]}).output
    assert steps_saved(reference) == [27, 30] and "blew_up_at" not in summary(reference)


def test_a_resume_from_before_the_best_weights_never_makes_them_worse(run):
    flags = "--duration 8 --eval.every 2 --checkpoint.every 2 --checkpoint.keep all"
    toy(run, flags, faults={"val_losses": [9, 5, 9, 4, 9, 1, 9, 3], "signal_at": 7})
    for step in (4, 6, 7):
        shutil.rmtree(checkpoint(run, step))
    best = snapshot(run / "best")
    toy(run, flags, "--optim.lr 1e-3", faults={"val_losses": [9, 5, 9, 4.5, 9, 4, 9, 3.5]})
    assert snapshot(run / "best") == best and series(run, "val/loss")[8] == 3.5
    assert (summary(run)["best_step"], summary(run)["metrics"]["val/loss"]) == (6, 1)


def test_verify_misses_deleted_best_weights(run):
    toy(run)
    shutil.rmtree(run / "best")
    result = cli("verify", run, ok=False)
    assert result.codes == [1] and f"MISSING  {run / 'best'}" in result.stdout


def wait_briefly_for_locks(seconds):
    run_folder.LOCK_WAIT_SECONDS = 0.1
    run_folder.FOREIGN_LOCK_WAIT_SECONDS = seconds


def test_a_dead_machines_lock_is_waited_for_and_is_never_the_users_mistake(run):
    toy(run, faults={"signal_at": 2})
    with (run / ".lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        assert toy(run, before=partial(wait_briefly_for_locks, 0.1), ok=False).codes == [1]
        job = start_toy(run, before=partial(wait_briefly_for_locks, 60))
        time.sleep(2)
    assert job.wait().codes == [0] and summary(run)["status"] == "finished"


def refuse_chmod():
    def refuse(*arguments, **options):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    os.chmod = refuse


def test_a_file_system_without_modes_takes_checkpoints(run):
    toy(run, before=refuse_chmod)
    assert cli("verify", run).stdout.count("ok ") == 4


@pytest.mark.parametrize(
    ("losses", "blown"),
    [([4.5] + [34] * 30, True), ([4.5, 4.5, 9] + [30] * 30, True), ([0.1] + [1, 2, 1, 1, 3, 1, 2, 0.2] * 5, False)],
)
def test_a_blow_up_in_the_first_updates_is_told_from_a_lucky_first_batch(losses, blown):
    guard = Guard(GuardConfig(), SimpleNamespace(counters=Counters()))
    for loss in losses:
        guard.judge(Measurement(Sums(loss, 1), grad_norm=1, loss_scale=None))
    assert (guard.health.blew_up_at is not None) == blown


def _has_trained(run):
    return (run / "metrics.jsonl").exists() and "train/loss" in (run / "metrics.jsonl").read_text()


def test_an_image_that_changes_in_mid_run_is_named_and_the_updates_are_kept(run):
    coco_set("set", [("train", 4), ("val", 2)])
    flags = "detection --data.path set --model.name pico --data.size 64 --data.cache-mib 0 --batch-size 2"
    job = Job("cli", [*flags.split(), "--duration", 10**5, "--log.every", 1, "--out", run])
    wait_until(lambda: _has_trained(run))
    first, second, *_ = sorted(
        path for path in Path("set").rglob("*") if path.suffix in (".jpg", ".png") and "train" in str(path)
    )
    shutil.copy(second, "other")
    Path("other").replace(first)
    job.wait().refused(first.name, "has changed since the run began")
    assert steps_saved(run)[-1] == summary(run)["step"] > 0


def test_a_shard_that_changes_in_mid_run_is_named_and_the_updates_are_kept(run):
    Path("shards").mkdir()
    for name in "ab":
        Path(f"shards/{name}.jsonl").write_text("".join(f'{{"text": "{name} line {n}"}}\n' for n in range(200)))
    flags = f"{LM} --data.path shards --data.stream --data.tokenizer byte --eval.every 0"
    job = Job("cli", [*flags.split(), "--duration", 10**6, "--log.every", 1, "--out", run])
    wait_until(lambda: _has_trained(run))
    with Path("shards/b.jsonl").open("a") as shard:
        shard.write('{"text": "one more"}\n')
    job.wait().refused("b.jsonl has changed since the run began")
    assert steps_saved(run)[-1] == summary(run)["step"] > 0


class _Unavailable(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(503)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize("flag", ["--data.path", "--model.name"])
def test_a_hub_that_is_down_is_not_the_users_mistake(run, tmp_path, flag):
    without_waiting = "import time; time.sleep = lambda seconds: None; from accel_trainer.cli import main; main()"
    command = [sys.executable, "-c", without_waiting, "lm", flag, "some/name", "--out", run]
    with ThreadingHTTPServer(("127.0.0.1", 0), _Unavailable) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        variables |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
        }
        ended = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
        hub.shutdown()
    assert ended.returncode == 1 and "This may pass" in ended.stderr and "Traceback" not in ended.stderr, ended.stderr
