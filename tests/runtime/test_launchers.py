"""The real launchers, as users call them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from importlib.metadata import version

import psutil
import pytest
from harness import BIN, ROOT, TIMEOUT, free_port, series, signal_each, steps_saved, summary, wait_until

from accel_trainer.runtime.launch.launcher import _cores

TOY, LM = ROOT / "tests/toy.py", ROOT / "recipes/lm.py"
SMALL_LM = ["--duration=4", "--model.layers=1", "--model.width=16", "--eval.max-examples=8", "--sample.tokens=4"]


def launcher(name):
    return {
        "accelerate": [BIN / "accelerate", "launch"],
        "torchrun": [
            BIN / "torchrun",
            "--nproc-per-node",
            "2",
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            free_port(),
        ],
        "cpu.sh": [ROOT / "launch/cpu.sh", "2"],
    }[name]


@contextlib.contextmanager
def launched(command, log, **variables):
    unset = ("OMP_NUM_THREADS", "ACCELERATE_USE_CPU")
    environment = {key: value for key, value in os.environ.items() if key not in unset}
    environment |= {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **variables}
    with log.open("w") as file:
        process = psutil.Popen(
            list(map(str, command)), env=environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            signal_each([*process.children(recursive=True), process], signal.SIGKILL)


def finish(command, log, **variables):
    with launched(command, log, **variables) as process:
        return process.wait(TIMEOUT), log.read_text()


def resolved(run):
    return json.loads((run / "config.json").read_text())["resolved"]


def test_the_language_model_gives_the_same_numbers_under_every_launcher(tmp_path):
    for name, processes in (("accelerate", 1), ("torchrun", 2), ("cpu.sh", 2)):
        run = tmp_path / name
        code, output = finish([*launcher(name), LM, *SMALL_LM, "--precision", "fp32", "--out", run], tmp_path / "log")
        assert code == 0 and output.count("Finished at update 4") == 1, output
        assert "unused parameters" not in output
        assert summary(run)["world_size"] == processes
        assert resolved(run)["threads"] == max(1, _cores() // processes)
        assert series(run, "val/loss") == pytest.approx(series(tmp_path / "accelerate", "val/loss"), abs=1e-4)


def test_threads_are_as_asked_when_torchrun_starts_one_process(run, tmp_path):
    command = [BIN / "torchrun", "--master-port", free_port(), TOY, "--out", run, "--threads", 3]
    code, output = finish(command, tmp_path / "log")
    assert code == 0 and "OMP_NUM_THREADS" not in output, output


def test_the_launchers_own_flags_are_honoured(run, tmp_path):
    flags = "--cpu --mixed_precision fp16 --gradient_accumulation_steps 3 --dynamo_backend eager"
    command = [*launcher("accelerate"), *flags.split(), "--num_cpu_threads_per_process", "1", TOY, "--out", run]
    command += ["--precision", "auto"]
    code, output = finish(command, tmp_path / "log")
    assert code == 0, output
    assert [resolved(run)[key] for key in ("precision", "accumulation", "threads", "compiled")] == ["fp16", 3, 1, True]


@pytest.mark.parametrize(
    ("name", "how", "reason"),
    [
        ("accelerate", "SIGTERM", "SIGTERM"),
        ("accelerate", "Ctrl-C", "SIGINT"),
        ("accelerate", "SIGKILL", "launcher died"),
        ("torchrun", "SIGTERM", "SIGTERM"),
        ("torchrun", "SIGKILL", "launcher died"),
        ("cpu.sh", "Ctrl-C", "SIGINT"),
    ],
)
def test_stopping_the_launcher_saves_the_run_and_leaves_no_process(run, tmp_path, name, how, reason):
    if (name, how) == ("accelerate", "SIGTERM") and version("accelerate").startswith("1.15."):
        reason = "launcher died"  # That version does not pass the signal on.
    flags = ["--out", run, "--duration", "1000000", "--eval.every", "0", "--workers", "1"]
    with launched([*launcher(name), TOY, *flags], tmp_path / "log") as process:
        wait_until(lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size)
        family = process.children(recursive=True)
        if how == "Ctrl-C":
            os.killpg(process.pid, signal.SIGINT)
        else:
            process.send_signal(getattr(signal, how))
        try:
            wait_until(lambda: not any(map(alive, [process, *family])), 90)
        finally:
            signal_each(family, signal.SIGKILL)
    assert (summary(run)["status"], summary(run)["stop_reason"]) == ("preempted", reason), (
        tmp_path / "log"
    ).read_text()
    assert steps_saved(run)[-1] == summary(run)["step"] > 0


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_an_exception_under_torchrun_is_shown_once(run, tmp_path):
    faults = json.dumps({"raise_at": 3, "rank": 1})
    code, output = finish([*launcher("torchrun"), TOY, "--out", run], tmp_path / "log", TOY_FAULTS=faults)
    assert code == 1 and output.count("the toy broke") == 1 and "Connection" not in output, output
    assert summary(run)["status"] == "failed"


NOTEBOOK = """
import sys
from accelerate import notebook_launcher
sys.path.insert(0, sys.argv[1])
from toy import main
notebook_launcher(main, (["--out", "run"],), num_processes=2, use_port=sys.argv[2])
"""


def test_notebook_launchers_forks_do_not_take_their_parent_for_dead(run):
    command = [sys.executable, "-c", NOTEBOOK, TOY.parent, str(free_port())]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert (summary(run)["status"], summary(run)["world_size"]) == ("finished", 2)
