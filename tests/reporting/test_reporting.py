"""The run folder, the console, W&B and TensorBoard."""

import http.server
import json
import os
import pty
import signal
import struct
import subprocess
import sys
import threading

import psutil
import pytest
from harness import ROOT, TIMEOUT, events, rows, series, signal_each, summary, toy, wait_until
from hypothesis import given
from hypothesis import strategies as st

from accel_trainer.io.jsonl import MetricsFile

OFFLINE = {"WANDB_MODE": None, "NETRC": "no-such-file"}  # Not logged in, and nothing said about the mode.


def test_the_run_folder_and_the_job_log_tell_the_whole_story(run):
    result = toy(run, "--log.every 5")
    expected = {
        "config.json",
        "train.log",
        "report.html",
        "loss.png",
        "metrics.jsonl",
        "summary.json",
        "checkpoints",
        "best",
        "last",
    }
    assert {path.name for path in run.glob("[!.]*")} == expected
    assert list(series(run, "train/targets_per_second")) == list(series(run, "train/absolute")) == [5, 10, 12]
    facts = summary(run)
    assert facts["parameters"] == facts["local_parameters"] == 8 * 16 + 16 + 32 + 2 * (16 * 16 + 16)
    assert 0 < facts["train_seconds"] < facts["usage"]["total_seconds"] and facts["epochs"] == 12 * 12 / 40
    assert json.loads((run / "config.json").read_text())["environment"]["torch"]
    logged = (run / "train.log").read_text()
    for detail in ("batch_size=12", "Net("):
        assert detail in logged and detail not in result.stdout
    for text in (result.stdout, logged):
        for phrase in (
            "720 parameters",
            "update 12/12",
            "updates/s",
            "inference step",
            "peak",
        ):
            assert phrase in text
        assert "\x1b" not in text and "\r" not in text
    assert result.stderr == ""


def test_a_logged_loss_is_over_all_the_targets_since_the_last_row(run, reference):
    toy(run, "--duration 10 --log.every 10")
    toy(reference, "--duration 10")
    counts = [
        row["train/targets_per_second"] / row["train/examples_per_second"]
        for row in rows(reference)
        if "train/lr" in row
    ]
    total = sum(loss * count for loss, count in zip(series(reference, "train/loss").values(), counts, strict=True))
    assert series(run, "train/loss") == {10: pytest.approx(total / sum(counts))}


def test_a_terminal_gets_a_progress_bar(run):
    leader, follower = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120", "TOY_FAULTS": '{"sleep": 0.05}'}
    process = subprocess.Popen([sys.executable, ROOT / "tests/toy.py", "--out", run], stdout=follower, env=environment)
    os.close(follower)
    screen = b""
    with pytest.raises(OSError):
        while True:
            screen += os.read(leader, 65536) or os.read(-1, 1)
    assert process.wait() == 0
    bar = [line for line in screen.decode().split("\r") if "━" in line][-1]
    assert all(word in bar for word in ("loss", "targets/s", "MiB", "left"))


def test_debug_takes_a_few_updates_and_writes_nothing(run, tmp_path):
    result = toy(run, "--debug --duration 100ep --log.tensorboard", env=OFFLINE)
    assert "update 3/3" in result.stdout and result.stdout.count("update 3  val/loss") == 1
    assert "batch_size=12" in result.stdout and "Net(" in result.stdout  # There is no log to hold them.
    assert not list(tmp_path.iterdir())


@given(st.lists(st.integers(0, 2), min_size=1, max_size=12), st.integers(0, 12), st.integers(0, 60))
def test_rewinding_after_a_crash_keeps_exactly_the_whole_rows_up_to_the_step(tmp_path_factory, counts, step, cut):
    path = tmp_path_factory.mktemp("rows") / "metrics.jsonl"
    lines = [json.dumps({"step": n, f"train/{k}": 1.5}) + "\n" for n, count in enumerate(counts) for k in range(count)]
    text = "".join(lines)[: -cut or None]
    path.write_text(text)
    file = MetricsFile(path)
    file.rewind(step)
    file.close()
    whole = [line for line in text.splitlines(keepends=True) if line.endswith("\n")]
    assert path.read_text() == "".join(line for line in whole if json.loads(line)["step"] <= step)


def wandb_records(path):
    """A .wandb file is a 7-byte header and a LevelDB log: blocks of 32 KiB holding pieces of records."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, pieces = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        if -place % 32768 < 7:
            place += -place % 32768
        _, length, kind = struct.unpack_from("<IHB", content, place)
        if place + 7 + length > len(content):
            return
        pieces += content[place + 7 : place + 7 + length]
        place += 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def items(entries):
    return {entry.key or ".".join(entry.nested_key): json.loads(entry.value_json) for entry in entries}


def wandb_losses(path):
    history = [items(record.history.item) for record in wandb_records(path) if record.HasField("history")]
    return {row["step"]: row["train/loss"] for row in history if "train/loss" in row}


def test_wandb_gets_config_metrics_and_summary_offline_from_one_process(run):
    result = toy(run, "--wandb.tags a b", processes=2, env={**OFFLINE, "WANDB_PROJECT": "mine"})
    assert "offline" in result.stdout
    (path,) = run.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(path))
    started = next(record.run for record in records if record.HasField("run"))
    assert (started.project, list(started.tags), started.display_name) == ("mine", ["a", "b"], "run")
    assert items(started.config.update)["batch_size"] == 12
    assert wandb_losses(path) == series(run, "train/loss")
    final = items(entry for record in records for entry in record.summary.update)
    assert final["status"] == "finished" and final["test/loss"] == summary(run)["metrics"]["test/loss"]


def test_metrics_and_wandb_continue_as_one_run_after_a_stop_and_a_kill(run):
    flags = "--duration 20 --checkpoint.every 10"
    toy(run, flags, faults={"signal_at": 3}, env=OFFLINE)
    toy(run, flags, faults={"signal_at": 15, "signal": "SIGKILL", "sleep": 0.1}, env=OFFLINE, ok=False)
    assert max(series(run, "train/loss")) == 14
    toy(run, flags, env=OFFLINE)

    losses = series(run, "train/loss")
    assert list(losses) == list(range(1, 21)) and [event["step"] for event in events(run, "resume")] == [3, 10]
    stopped, _, resumed = files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in files}) == 1
    assert list(wandb_losses(resumed)) == list(range(4, 21))
    assert wandb_losses(stopped) | wandb_losses(resumed) == losses


def test_a_signal_that_also_ends_wandbs_process_gives_no_traceback_and_loses_no_row(run):
    command = [sys.executable, ROOT / "tests/toy.py", "--out", run, "--duration", "60"]
    environment = {key: value for key, value in (os.environ | OFFLINE).items() if value is not None}
    environment["TOY_FAULTS"] = json.dumps({"sleep": 0.1})
    job = psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    wait_until(lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size)
    signal_each([*job.children(recursive=True), job], signal.SIGTERM)
    output, _ = job.communicate(timeout=TIMEOUT)
    assert summary(run)["status"] == "preempted" and "Traceback" not in output, output
    assert "W&B failed" in output

    toy(run, "--duration 60", env=OFFLINE)
    _, resumed = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert wandb_losses(resumed) == series(run, "train/loss")


def test_wandb_online_without_a_login_goes_offline_without_a_prompt(run):
    assert "not logged in" in toy(run, "--wandb.mode online", env=OFFLINE).stdout
    assert list(run.glob("wandb/offline-run-*"))


class Refusing(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.asked = True
        self.send_error(self.server.status)

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize("status", [401, 503])
def test_a_wandb_server_that_refuses_or_is_down_does_not_fail_the_run(run, status):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        server.status = status
        threading.Thread(target=server.serve_forever, daemon=True).start()
        login = {"WANDB_API_KEY": "0" * 40, "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}"}
        result = toy(run, env={**OFFLINE, **login, "WANDB_INIT_TIMEOUT": "5"})
        server.shutdown()
    assert server.asked and "W&B (online) failed" in result.stdout and summary(run)["status"] == "finished"
    (path,) = run.glob("wandb/offline-run-*/*.wandb")
    assert wandb_losses(path) == series(run, "train/loss")


def test_tensorboard_on_request(run):
    from tensorboard.backend.event_processing import event_accumulator as accumulator

    toy(run, "--log.tensorboard")
    scalars = accumulator.EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/loss")
    assert {scalar.step: scalar.value for scalar in scalars} == pytest.approx(series(run, "train/loss"))


def test_wandbs_settings_files_decide_the_mode_and_the_project(run, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        server.status, server.asked = 401, False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (tmp_path / "home").mkdir()
        (tmp_path / "home/settings").write_text(f"[default]\nbase_url = http://127.0.0.1:{server.server_port}\n")
        (tmp_path / "netrc").write_text(f"machine 127.0.0.1:{server.server_port} login user password {'0' * 40}\n")
        env = {**OFFLINE, "WANDB_CONFIG_DIR": tmp_path / "home", "NETRC": tmp_path / "netrc", "WANDB_INIT_TIMEOUT": "5"}
        (tmp_path / "wandb").mkdir()
        (tmp_path / "wandb/settings").write_text("[default]\nmode = offline\nproject = from-the-file\n")
        toy(run, env=env)
        assert not server.asked
        toy("online", "--wandb.mode online", env=env)
        assert server.asked
        server.shutdown()
    (path,) = run.glob("wandb/offline-run-*/*.wandb")
    assert next(record.run for record in wandb_records(path) if record.HasField("run")).project == "from-the-file"


def test_wandb_is_told_that_a_preempted_run_is_not_done_and_that_the_next_start_resumes_it(run):
    toy(run, faults={"signal_at": 3}, env=OFFLINE)
    toy(run, env=OFFLINE)
    stopped, resumed = (list(wandb_records(path)) for path in sorted(run.glob("wandb/offline-run-*/*.wandb")))
    assert any(record.HasField("preempting") for record in stopped)
    assert [record.exit.exit_code for record in stopped + resumed if record.HasField("exit")] == [1, 0]
    assert next(record.run for record in resumed if record.HasField("run")).resume  # So `wandb sync` appends its rows.
