"""Real processes, started quickly: a server runs warm.py once, and each process is a fork of it."""

import contextlib
import functools
import json
import multiprocessing.forkserver
import os
import re
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
TIMEOUT = 180
DRAWS_CHARTS = "TEST_DRAWS_CHARTS"  # conftest.py sets this variable for the tests that look at reports.
UNSTEADY = re.compile("second|_mib$|tflops|share_of_peak")

FORKS = multiprocessing.get_context("forkserver")


@functools.cache
def _server(preloaded):
    """One for each LD_PRELOAD, since the pretend GPU can only be had from a process's start."""
    server = multiprocessing.forkserver.ForkServer()
    server.set_forkserver_preload(["warm"])
    # Before Python 3.13 the server does not get this process's sys.path, and so would not find warm.py.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
        server.ensure_running()
    return server


def start_server():
    """The next processes of FORKS come from the server that suits this test."""
    multiprocessing.forkserver.connect_to_new_process = _server(os.environ.get("LD_PRELOAD")).connect_to_new_process


def real_data(name):
    """A test skips only if no data was offered at all."""
    folder = os.environ.get("ACCEL_TRAINER_DATA")
    if not folder:
        pytest.skip("ACCEL_TRAINER_DATA is not set")
    path = Path(folder, name)
    assert path.exists(), f"{name} is not under ACCEL_TRAINER_DATA, which is {folder}"
    return path


def free_port():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        return server.getsockname()[1]


def wait_until(condition, timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def signal_each(processes, number):
    """As a scheduler does. A process may end before its turn, as when its parent has had the signal."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _leave_charts_blank():
    """The report is still written. Drawing its curves takes longer than most of these runs do."""
    from accel_trainer.reporting.html import page

    page.as_svgs = lambda charts, size: [b"" for _ in charts]
    page.as_png = lambda chart, size: b""


def _child(program, argv, environment, folder, cwd, before):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_APPEND), descriptor)
    if not environment.get(DRAWS_CHARTS):
        _leave_charts_blank()
    if before is not None:
        before()
    if program == "toy":
        from toy import main
    else:
        from accel_trainer.cli import main
    main(argv)


@dataclass
class Result:
    codes: list
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr

    def refused(self, *words):
        """Assert that this was a user's mistake, explained in these words."""
        assert set(self.codes) == {2}, self.output
        assert "Traceback" not in self.output
        for word in words:
            assert str(word) in self.stderr
        return self


class Job:
    def __init__(self, program, argv, processes=1, faults=None, env=None, before=None, nodes=None):
        """`nodes` gives each process's working folder, and makes each a machine of its own."""
        start_server()
        self._folder = tempfile.TemporaryDirectory()
        for name in ("stdout", "stderr"):
            Path(self._folder.name, name).touch()
        shared = {**os.environ, "TOY_FAULTS": json.dumps(faults or {}), **(env or {})}
        if processes > 1:
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
            shared |= {"WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": (env or {}).get("LOCAL_WORLD_SIZE", processes)}
        self.processes = []
        for rank in range(processes):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if processes > 1 else {}
            own |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"} if nodes else {}
            cwd = Path(nodes[rank]).absolute() if nodes else Path.cwd()
            environment = {key: str(value) for key, value in (shared | own).items() if value is not None}
            arguments = program, [str(word) for word in argv], environment, self._folder.name, cwd, before
            self.processes.append(FORKS.Process(target=_child, args=arguments))
            self.processes[-1].start()

    def wait(self, timeout=TIMEOUT):
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = [process for process in self.processes if process.exitcode is None]
        for process in hung:
            process.kill()
        texts = [Path(self._folder.name, name).read_text() for name in ("stdout", "stderr")]
        self._folder.cleanup()
        assert not hung, "".join(["the job hung\n", *texts])
        return Result([process.exitcode for process in self.processes], *texts)


def _words(flags):
    return [word for flag in flags for word in (flag.split() if isinstance(flag, str) else [flag])]


def _finish(job, ok):
    result = job.wait()
    assert not ok or set(result.codes) == {0}, result.output
    return result


def start_toy(out, *flags, **options):
    return Job("toy", ["--out", out, *_words(flags)], **options)


def toy(out, *flags, ok=True, **options):
    """Run the toy task to its end. A string holds any number of words; anything else is one word."""
    return _finish(start_toy(out, *flags, **options), ok)


def cli(*argv, ok=True, **options):
    return _finish(Job("cli", _words(argv), **options), ok)


def in_a_process(function, *arguments):
    """For what must not change this one, or needs a GPU."""
    start_server()
    process = FORKS.Process(target=_call, args=(function, arguments, dict(os.environ), Path.cwd()))
    process.start()
    process.join(TIMEOUT)
    assert process.exitcode == 0, Path(".output").read_text()


def _call(function, arguments, environment, cwd):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    output = os.open(".output", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output, 1)
    os.dup2(output, 2)
    _leave_charts_blank()
    function(*arguments)


def stop_soon():
    """As `before`: the run in ./run stops after its first update."""
    Path("run").mkdir(exist_ok=True)
    Path("run/STOP").touch()


class Word:
    """One word of a command line, spaces and all."""

    def __init__(self, text):
        self.text = text

    def __str__(self):
        return self.text


def summary(run):
    return json.loads((run / "summary.json").read_text())


def rows(run):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in (run / "metrics.jsonl").read_text().splitlines()]


def series(run, name):
    """A metric by step. No step may have it twice."""
    pairs = [(row["step"], row[name]) for row in rows(run) if name in row]
    assert len(dict(pairs)) == len(pairs), f"{name} stands twice: {pairs}"
    return dict(pairs)


def events(run, name):
    return [row for row in rows(run) if row.get("event") == name]


def weights(run, name="last"):
    return load_file(run / name / "model.safetensors")


def steps_saved(run):
    return sorted(int(path.name[5:]) for path in run.glob("checkpoints/step-*"))


def checkpoint(run, step):
    return run / "checkpoints" / f"step-{step:08d}"


def traced(path, training=True):
    """The example ids of each update, in rank order, from the files that TOY_TRACE made."""
    ids = {}
    for file in sorted(path.parent.glob(f"{path.name}.*")):
        for in_training, step, batch, _ in map(json.loads, file.read_text().splitlines()):
            if in_training == training:
                ids.setdefault(step, []).extend(batch)
    return ids


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def assert_same_tensors(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def logged(run):
    """Every series in metrics.jsonl that does not depend on the clock or the machine."""
    names = {name for row in rows(run) for name in row if "/" in name}
    return {name: series(run, name) for name in names if not UNSTEADY.search(name)}


def assert_same_run(run, reference):
    """The final checkpoints, best weights and logged numbers are equal, with no tolerance."""
    last = steps_saved(reference)[-1]
    assert steps_saved(run)[-1] == last
    files = [*checkpoint(reference, last).glob("*.safetensors"), *reference.glob("[bl]*st/model.safetensors")]
    assert reference / "last/model.safetensors" in files
    for file in files:
        assert_same_tensors(load_file(run / file.relative_to(reference)), load_file(file))
    assert _state(run, last) == _state(reference, last)

    expected = logged(reference)
    # Two runs that both lack a metric would otherwise agree on it.
    assert {"train/loss", "train/lr", "train/grad_norm", *summary(reference)["metrics"]} <= expected.keys()
    config = json.loads((reference / "config.json").read_text())
    assert ("train/loss_scale" in expected) == (config["resolved"]["precision"] == "fp16")
    assert ("epoch/loss" in expected) == ((summary(reference)["epochs"] or 0) >= 1)
    assert logged(run) == expected
    for key in ("status", "step", "examples_seen", "metrics"):
        assert summary(run)[key] == summary(reference)[key]


def _state(run, step):
    state = json.loads((checkpoint(run, step) / "state.json").read_text())
    counters = state["counters"]
    # These depend on the clock, or on where checkpoints happened to be written.
    del state["run_id"], counters["train_seconds"], counters["epoch_began"], counters["health"]["good_step"]
    return state
