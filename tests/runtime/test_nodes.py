"""Several machines on loopback, restarts, the files in launch/, and memory."""

import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from harness import BIN, ROOT, TIMEOUT, assert_same_run, cli, free_port, series, start_toy, summary, toy, wait_until
from labelled import coco_set
from test_launchers import TOY, finish, launched, resolved

from accel_trainer import built_once

HERE = [".", "."]


@pytest.mark.parametrize(
    "recipe",
    [
        "lm --model.width 16 --eval.max-examples 8 --sample.tokens 5",
        "detection --data.path set --model.name pico --data.size 64",
        "traffic --data.path a.csv --model.width 8",
    ],
    ids=lambda recipe: recipe.split()[0],
)
def test_each_recipe_runs_on_two_nodes_and_one_process_reports(run, recipe):
    coco_set("set", [("train", 4), ("val", 3)])
    Path("a.csv").write_text("a,b\n" + "".join(f"{n % 7 + 1},{n % 5 + 1}\n" for n in range(60)))
    flags = "--batch-size 4 --duration 3 --log.every 1 --eval.every 0 --precision fp32 --wandb.mode offline"
    result = cli(recipe, flags, "--out", run, processes=2, nodes=HERE)
    assert (summary(run)["status"], summary(run)["world_size"], result.stdout.count("Finished")) == ("finished", 2, 1)
    assert len(list(run.glob("wandb/offline-run-*"))) == 1
    assert all(min(series(run, f"train/{kind}_wait_seconds").values()) > 0 for kind in ("data", "process"))


@pytest.mark.parametrize(("how", "victim"), [("SIGKILL", 0), ("SIGKILL", 1), ("SIGSTOP", 0), ("SIGSTOP", 1)])
def test_when_a_node_dies_or_freezes_the_other_ends_and_one_node_resumes(run, reference, how, victim):
    flags = "--checkpoint.every 2 --timeout 4s"
    job = start_toy(run, flags, processes=2, nodes=HERE, faults={"signal_at": 7, "signal": how, "rank": victim})
    survivor = job.processes[1 - victim]
    survivor.join(60)
    job.processes[victim].kill()
    result = job.wait(5)
    assert result.codes[1 - victim] == 1 and "lost contact" in result.stderr and "Traceback" not in result.stderr
    toy(run, flags)
    toy(reference, flags)
    assert summary(run)["resumed_from"] in (4, 6)
    assert series(run, "train/loss") == pytest.approx(series(reference, "train/loss"), abs=1e-5)


def test_slow_data_does_not_trip_the_timeout_but_a_node_frozen_meanwhile_does(run, reference):
    toy(run, "--timeout 3s", processes=2, nodes=HERE, faults={"slow_data": 6})
    job = start_toy(reference, "--timeout 3s", processes=2, faults={"slow_data": 600}, env={"TOY_READY": "ready"})
    wait_until(Path("ready").exists)
    job.processes[0].join(1)
    os.kill(job.processes[0].pid, signal.SIGSTOP)
    job.processes[1].join(60)
    job.processes[0].kill()
    assert "no answer for 3s" in job.wait(5).stderr


def test_a_run_folder_that_the_nodes_do_not_share_is_refused():
    for node in "ab":
        Path(node).mkdir()
    toy("runs/mine", "--timeout 3s", processes=2, nodes="ab", ok=False).refused("do not share", "b/runs/mine")
    assert not list(Path("a").iterdir())


def test_a_cache_is_built_once_by_processes_that_race_and_again_after_a_kill():
    code = (
        "import os, sys, time\nfrom accel_trainer import built_once\n"
        "def build(folder):\n    print('built', flush=True)\n    (folder / 'a').touch()\n    time.sleep(1)\n"
        "    sys.argv[1:] and os._exit(1)\nbuilt_once('x', 1, build)"
    )
    subprocess.run([sys.executable, "-c", code, "die"], check=False, capture_output=True)
    racing = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert "".join(process.communicate()[0] for process in racing) == "built\n"
    assert [path.name for path in built_once("x", 1, None).iterdir()] == ["a"]
    assert not list(Path(".cache").glob("*.partial"))


def test_max_restarts_goes_on_from_the_last_checkpoint(run, reference, tmp_path):
    command = [BIN / "torchrun", "--nproc-per-node", 2, "--max_restarts", 1, "--master-port", free_port(), TOY]
    faults = json.dumps({"signal_at": 7, "signal": "SIGKILL", "rank": 1})
    code, output = finish(
        [*command, "--out", run, "--checkpoint.every", 2, "--threads", 1], tmp_path / "log", TOY_FAULTS=faults
    )
    assert code == 0 and summary(run)["resumed_from"] in (4, 6), output
    toy(reference, processes=2)
    assert_same_run(run, reference)


@pytest.mark.parametrize(
    ("name", "kind"), [("gpu", "NO"), ("ddp", "MULTI_GPU"), ("fsdp", "FSDP"), ("nodes", "MULTI_GPU")]
)
def test_accelerate_loads_each_config(name, kind):
    from accelerate.commands.config.config_args import load_config_from_file

    assert load_config_from_file(str(ROOT / "launch" / f"{name}.yaml")).distributed_type == kind


def accelerate(name, *options):
    return [
        BIN / "accelerate",
        "launch",
        "--config_file",
        ROOT / "launch" / f"{name}.yaml",
        "--num_processes",
        2,
        *options,
    ]


def test_the_fsdp_config_shards(run, tmp_path):
    code, output = finish(
        [*accelerate("fsdp", "--main_process_port", free_port()), TOY, "--out", run], tmp_path / "log"
    )
    assert code == 0 and resolved(run)["sharded"] and summary(run)["local_parameters"] < summary(run)["parameters"], (
        output
    )


def test_the_nodes_config_joins_two_launchers(run, tmp_path):
    port = free_port()
    first, second = (
        [*accelerate("nodes", "--machine_rank", rank, "--main_process_port", port), TOY, "--out", run]
        for rank in (0, 1)
    )
    with launched(second, tmp_path / "second") as other:
        code, output = finish(first, tmp_path / "first")
        assert (code, other.wait(TIMEOUT), summary(run)["world_size"]) == (0, 0, 2), output


def test_when_one_pod_is_evicted_all_save_and_ask_to_be_started_again(run, tmp_path):
    command = [
        ROOT / "launch/node.sh",
        TOY,
        "--out",
        run,
        "--duration",
        10**6,
        "--eval.every",
        0,
        "--stage",
        "two words",
    ]
    shared = {"NODES": "2", "MASTER_PORT": str(free_port()), "PROCESSES_PER_NODE": "1", "PYTHON": sys.executable}
    with (
        launched(command, tmp_path / "first", NODE_RANK="0", **shared) as first,
        launched(command, tmp_path / "second", NODE_RANK="1", **shared) as second,
    ):
        wait_until(lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size)
        second.terminate()
        began = time.monotonic()
        assert (first.wait(TIMEOUT), second.wait(TIMEOUT)) == (75, 75) and time.monotonic() - began < 120
    assert [summary(run)[key] for key in ("status", "stop_reason", "stage")] == ["preempted", "SIGTERM", "two words"]


def test_the_kubernetes_job_fits_its_schema_and_itself():
    import kubernetes_validate

    volume, service, job = documents = list(yaml.safe_load_all((ROOT / "launch/kubernetes.yaml").read_text()))
    for document in documents:
        kubernetes_validate.validate(document, "1.31", strict=True)
    pod, name = job["spec"]["template"]["spec"], job["metadata"]["name"]
    variables = {item["name"]: item.get("value") for item in pod["containers"][0]["env"]}
    assert job["spec"]["completions"] == job["spec"]["parallelism"] == int(variables["NODES"])
    assert variables["MASTER_ADDR"] == f"{name}-0.{service['metadata']['name']}" == f"{name}-0.{pod['subdomain']}"
    assert int(variables["SAVE_SECONDS"]) < pod["terminationGracePeriodSeconds"]
    assert {"cpu", "memory"} <= pod["containers"][0]["resources"]["requests"].keys()
    assert volume["spec"]["accessModes"] == ["ReadWriteMany"]
    assert all(f"${{{key}:-" in (ROOT / "launch/node.sh").read_text() for key in ("NODES", "NODE_RANK", "SAVE_SECONDS"))


def test_the_dockerfile_copies_what_exists():
    lines = [line.split() for line in (ROOT / "launch/Dockerfile").read_text().splitlines()]
    copied = [name for words in lines if words[:1] == ["COPY"] for name in words[1:-1]]
    assert "accel_trainer" in copied and all((ROOT / name).exists() for name in copied)
    (install,) = [words for words in lines if words[:2] == ["RUN", "pip"]]
    assert install[install.index("--constraint") + 1] in copied
    assert "Python 3.11" in (ROOT / "constraints.txt").read_text() and ["FROM", "python:3.11-slim"] in lines


@pytest.fixture
def two_machines():
    """Network namespaces, joined by a cable of their own."""
    names = [f"at{os.getpid()}{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], check=False).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    steps = [f"netns add {names[1]}", f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}"]
    for number, name in enumerate(names, 1):
        steps += [f"-n {name} address add 10.77.0.{number}/24 dev cable"]
        steps += [f"-n {name} link set {link} up" for link in ("lo", "cable")]
    try:
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def move_to_a_machine_whose_name_is_loopback():
    """As Debian sets one up. The first machine then takes MASTER_ADDR for loopback too."""
    network, host_name = 0x40000000, 0x04000000
    libc = ctypes.CDLL(None)
    rank = int(os.environ["RANK"])
    assert libc.setns(os.open(f"/run/netns/{os.environ['MACHINES'].split()[rank]}", os.O_RDONLY), network) == 0
    assert libc.unshare(host_name) == 0
    socket.sethostname("localhost")
    os.environ["MASTER_ADDR"] = ("127.0.0.1", "10.77.0.1")[rank]


def test_machines_find_each_other_although_their_names_are_loopback(run, two_machines):
    variables = {"MACHINES": " ".join(two_machines), "GLOO_SOCKET_IFNAME": None}
    toy(run, "--timeout 20s", processes=2, nodes=HERE, env=variables, before=move_to_a_machine_whose_name_is_loopback)
    assert (summary(run)["status"], summary(run)["world_size"]) == ("finished", 2)


def pretend_a_gpu():
    """Memory that grows with the examples of a pass. The second process has room for 3, and the first for 5."""
    import toy

    from accel_trainer.loop.auto_batch import USABLE, GpuMemory

    sizes, loss = [0], toy.Toy.loss
    toy.Toy.loss = lambda self, model, batch, progress: (
        sizes.append(len(batch["x"])) or loss(self, model, batch, progress)
    )
    GpuMemory.capacity = lambda self: (3.5 if os.environ["RANK"] == "1" else 5.5) * 1e9 / USABLE

    def peak(self, work):
        work()
        assert sizes[-1] <= 3
        return sizes[-1] * 1e9

    GpuMemory.peak = peak


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_auto_takes_the_largest_micro_batch_that_fits_every_process_and_changes_nothing_else(run, reference, parallel):
    flags = f"--batch-size 24 --duration 4 --model.batch-norm --precision fp16 --parallel {parallel}"
    toy(run, flags, "--micro-batch-size auto", processes=2, before=pretend_a_gpu)
    toy(reference, flags, "--micro-batch-size 3", processes=2)
    assert (resolved(run)["micro_batch_size"], resolved(run)["accumulation"]) == (3, 4)
    assert_same_run(run, reference)


def test_running_out_of_memory_names_the_flag(run):
    result = toy(run, "--micro-batch-size auto", faults={"allocate_at": 2}, ok=False)
    assert "smaller --micro-batch-size than 12" in result.stderr and "Traceback" not in result.stderr


def test_a_node_waits_for_the_others_no_longer_than_join_seconds(run, tmp_path):
    variables = {"NODES": "2", "MASTER_PORT": str(free_port()), "PROCESSES_PER_NODE": "1", "PYTHON": sys.executable}
    code, output = finish([ROOT / "launch/node.sh", TOY, "--out", run], tmp_path / "log", JOIN_SECONDS="1", **variables)
    assert code == 1 and "1/2 clients joined" in output and not run.exists(), output
