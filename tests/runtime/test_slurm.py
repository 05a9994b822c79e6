"""launch/slurm.sbatch on a real Slurm of two nodes on loopback. Needs root, and Debian's slurmctld, slurmd,
slurm-client and munge."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from harness import ROOT, Word, assert_same_run, free_port, series, summary, toy, wait_until
from test_launchers import TOY

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))) or os.geteuid() != 0, reason="needs Slurm"
)


def slurm(*command, **variables):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | variables, check=False
    )
    return result.stdout.strip() if result.returncode == 0 else result.stderr


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with contextlib.ExitStack() as stack:
        folder, host = Path(stack.enter_context(tempfile.TemporaryDirectory())), socket.gethostname().split(".")[0]
        folder.chmod(0o755)
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        nodes = (
            f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} CPUs=1" for name in ("a", "b")
        )
        settings = f"""ClusterName=test SlurmctldHost={host}(127.0.0.1) SlurmctldPort={free_port()} SlurmUser=root
            AuthInfo=socket={folder}/munge CommunicationParameters=NoInAddrAny,NoCtldInAddrAny MpiDefault=none
            ProctrackType=proctrack/linuxproc TaskPlugin=task/none StateSaveLocation={folder} ReturnToService=2
            SlurmdSpoolDir={folder}/%n SlurmdPidFile={folder}/%n.pid SlurmctldPidFile={folder}/pid MailProg=/bin/true
            SlurmdParameters=config_overrides SchedulerParameters=batch_sched_delay=0,sched_interval=1""".split()
        (folder / "slurm.conf").write_text("\n".join([*settings, *nodes, "PartitionName=all Nodes=ALL Default=YES\n"]))
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = [
            f"--{kind}-file={folder}/{name}" for kind, name in (("key", "key"), ("pid", "m.pid"), ("seed", "seed"))
        ]
        munge = ["munged", "--foreground", "--force", f"--socket={folder}/munge", *files]
        for command in (munge, ["slurmctld", "-D"], ["slurmd", "-D", "-N", "a"], ["slurmd", "-D", "-N", "b"]):
            daemon = subprocess.Popen(command)  # pytest shows what they print when a test fails.
            stack.callback(lambda daemon=daemon: (daemon.terminate(), daemon.wait()))
            wait_until((folder / "munge").exists, 20)
        wait_until(lambda: slurm("sinfo", "--noheader", "--format", "%D %T") == "2 idle", 60)
        yield
        slurm("scancel", "--user", "root")


def submit(run, faults, nodes=1, duration=12, python=sys.executable):
    variables = {"LAUNCH": str(ROOT / "launch"), "PYTHON": str(python), "PROCESSES_PER_NODE": "1"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "TOY_FAULTS": json.dumps(faults)}
    flags = "--out", run, "--duration", duration, "--stage", "two words", "--guard.max-rollbacks", 0, "--threads", 1
    return slurm("sbatch", "--parsable", "--nodes", nodes, ROOT / "launch/slurm.sbatch", TOY, *flags, **variables)


def state(job):
    facts = dict(word.split("=", 1) for word in slurm("scontrol", "show", "job", job).split() if "=" in word)
    return facts["JobState"], int(facts["Restarts"])


def training(run):
    wait_until(lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size)


def ended(job):
    wait_until(lambda: state(job)[0] in ("COMPLETED", "FAILED", "CANCELLED") or state(job) == ("PENDING", 1))
    return state(job)


def test_a_warned_job_saves_is_requeued_and_finishes_with_the_uninterrupted_weights(reference, tmp_path):
    run = tmp_path / "my run"
    job = submit(run, {"sleep": 0.3}, nodes=2, duration=30)
    training(run)
    slurm("scancel", "--batch", "--signal", "USR1", job)
    assert ended(job) == ("PENDING", 1), Path(f"slurm-{job}.out").read_text()
    stopped = summary(run)
    assert (stopped["status"], stopped["stop_reason"], stopped["world_size"]) == ("preempted", "SIGUSR1", 2)
    # Slurm would wait two minutes. In the very second of the requeue, it refuses the job's new credential.
    slurm("scontrol", "update", f"jobid={job}", "StartTime=now+3")
    wait_until(lambda: state(job)[0] in ("COMPLETED", "FAILED"))
    assert state(job) == ("COMPLETED", 1) and summary(run)["resumed_from"] == stopped["step"]
    toy(reference, "--duration 30 --stage", Word("two words"), processes=2)
    assert_same_run(run, reference)


@pytest.mark.parametrize(
    ("faults", "status"), [({"raise_at": 2}, "failed"), ({"nan_loss": list(range(2, 13))}, "diverged")]
)
def test_a_run_that_failed_or_diverged_is_not_requeued(run, faults, status):
    assert (ended(submit(run, faults)), summary(run)["status"]) == (("FAILED", 0), status)


@pytest.mark.parametrize("broken", [0, 1])
def test_a_node_that_dies_before_joining_ends_the_job(run, tmp_path, broken):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\n[ "$SLURM_NODEID" = {broken} ] && exit 1\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    assert ended(submit(run, {}, nodes=2, python=python)) == ("FAILED", 0)


@pytest.mark.parametrize(("how", "ending"), [("STOP", "COMPLETED"), ("scancel", "CANCELLED")])
def test_a_run_that_its_user_stopped_is_saved_and_not_requeued(run, how, ending):
    job = submit(run, {"sleep": 0.1}, duration=10**6)
    training(run)
    (run / "STOP").touch() if how == "STOP" else slurm("scancel", job)
    assert (ended(job), summary(run)["status"]) == ((ending, 0), "preempted")
    assert summary(run)["step"] == max(series(run, "train/loss"))


def test_the_last_task_of_an_array_is_warned_and_requeued_alone(tmp_path):
    """It has the whole array's id as its own."""
    script = tmp_path / "task.py"
    script.write_text(
        f"import os, sys; sys.path.insert(0, {str(TOY.parent)!r}); from toy import main\n"
        "main(['--out', os.environ['SLURM_ARRAY_TASK_ID'], '--duration', '1000000', '--threads', '1'])\n"
    )
    variables = {"LAUNCH": str(ROOT / "launch"), "PYTHON": sys.executable, "PROCESSES_PER_NODE": "1"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "TOY_FAULTS": '{"sleep": 0.1}'}
    array = slurm("sbatch", "--parsable", "--array", "0-1", ROOT / "launch/slurm.sbatch", script, **variables)
    for task in "01":
        training(Path(task))
    slurm("scancel", "--batch", "--signal", "USR1", f"{array}_1")
    assert ended(f"{array}_1") == ("PENDING", 1) and summary(Path("1"))["status"] == "preempted"
    assert state(f"{array}_0") == ("RUNNING", 0) and summary(Path("0"))["status"] == "running"
    slurm("scancel", array)
