"""--checkpoint.mirror, through s3fs, against moto's S3 server on loopback."""

import json
import os
import secrets
import select
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch
from harness import (
    assert_same_run,
    assert_same_tensors,
    cli,
    events,
    free_port,
    snapshot,
    start_toy,
    steps_saved,
    summary,
    toy,
    wait_until,
    weights,
)

from accel_trainer import UsageError, fit
from accel_trainer.checkpoint.storage.store import Store, steps_in

SECRET = "made-up-secret"
FLAGS = "--checkpoint.every 3 --model.dropout 0.1 --ema.decay 0.5"


def answers(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


@pytest.fixture(scope="module")
def server_port():
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        wait_until(lambda: answers(port))
        yield port
        server.kill()


class Link(socketserver.ThreadingTCPServer):
    """The way to the server, which can be `up`, `down` or `silent`."""

    daemon_threads = True
    state = "up"
    silent_from = None  # It falls silent when a request has these bytes.
    pause = 0  # For each piece that goes to the server.

    def __init__(self, server_port):
        super().__init__(("127.0.0.1", 0), None)
        self.server_port = server_port
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def finish_request(self, client, address):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server_port)) as server:
            while self.state != "down":
                if self.state == "silent":
                    time.sleep(0.05)
                    continue
                for ready in select.select([client, server], [], [], 0.05)[0]:
                    if not (data := ready.recv(2**16)):
                        return
                    if ready is client and self.silent_from and self.silent_from in data:
                        self.state, self.silent_from = "silent", None
                        break
                    time.sleep(self.pause if ready is client and len(data) > 2**13 else 0)
                    (server if ready is client else client).sendall(data)


class Bucket:
    def __init__(self, server_port):
        import s3fs

        self.link = Link(server_port)
        self.name = f"bucket-{secrets.token_hex(4)}"
        self.url = f"s3://{self.name}/a/run"
        self.flag = f"--checkpoint.mirror {self.url}"
        endpoint = f"http://127.0.0.1:{server_port}"
        self.files = s3fs.S3FileSystem(key="made-up", secret=SECRET, endpoint_url=endpoint, use_listings_cache=False)
        self.files.mkdir(self.name)

    def content(self):
        paths = self.files.find(self.url)
        return {path.partition("/a/run/")[2]: self.files.cat_file(path) for path in paths}

    def steps(self):
        return steps_in({path.partition("/a/run/")[2] for path in self.files.find(self.url)})


@pytest.fixture
def bucket(server_port, monkeypatch):
    for name in [
        name for name in os.environ if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy")
    ]:
        monkeypatch.delenv(name)
    settings = {"ACCESS_KEY_ID": "made-up", "SECRET_ACCESS_KEY": SECRET, "EC2_METADATA_DISABLED": "true"}
    for name, value in (settings | {"DEFAULT_REGION": "us-east-1", "MAX_ATTEMPTS": "1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    bucket = Bucket(server_port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{bucket.link.server_address[1]}")
    yield bucket
    bucket.link.state = "down"
    bucket.link.shutdown()
    bucket.link.server_close()


@pytest.mark.parametrize(("processes", "layout"), [(1, ""), (2, "--parallel fsdp")])
def test_an_empty_machine_resumes_past_a_damaged_object_to_the_reference_weights(
    run, reference, bucket, processes, layout
):
    flags = f"{FLAGS} {layout}"
    toy(reference, flags, processes=processes)
    toy(run, flags, bucket.flag, processes=processes, faults={"signal_at": 7})
    assert bucket.steps() == steps_saved(run) == [6, 7]
    shutil.rmtree(run)
    name = next(name for name in bucket.content() if name.startswith("checkpoints/step-00000007/optimizer"))
    bucket.files.pipe_file(f"{bucket.url}/{name}", bucket.content()[name][:-4] + b"????")

    result = toy(run, flags, bucket.flag, processes=processes)
    assert "step-00000007 is damaged" in result.output and summary(run)["resumed_from"] == 6
    assert_same_run(run, reference)
    assert bucket.steps() == steps_saved(run) == [9, 12]
    stored = [*bucket.content().values(), *(content for content, _ in snapshot(run).values())]
    assert not any(SECRET.encode() in content for content in stored)

    shutil.rmtree(run)
    assert "already finished" in toy(run, flags, bucket.flag, processes=processes).output
    assert_same_run(run, reference)
    assert "DAMAGED" not in cli("verify", run).stdout


def die_at_operation(number):
    """Of those that change the store."""
    left = [number]

    def counted(method):
        def call(self, *arguments):
            left[0] -= 1
            if not left[0]:
                os.kill(os.getpid(), signal.SIGKILL)
            return method(self, *arguments)

        return call

    for name in ("_send", "write", "mark_incomplete"):
        setattr(Store, name, counted(getattr(Store, name)))


@pytest.mark.parametrize("store", ["s3", "folder"])
def test_a_machine_that_is_lost_in_mid_upload_loses_only_updates(run, reference, bucket, store):
    toy(reference, FLAGS)
    flag = bucket.flag if store == "s3" else "--checkpoint.mirror elsewhere"
    toy(run, FLAGS, flag, faults={"signal_at": 4})
    for number in (3, 7, 8, 14, 18, 25) if store == "s3" else range(1, 34, 3):
        shutil.rmtree(run)
        result = toy(run, FLAGS, flag, before=partial(die_at_operation, number), ok=False)
        assert "Fetched update" in result.output and "warning" not in result.output
    shutil.rmtree(run)
    toy(run, FLAGS, flag)
    assert_same_run(run, reference)


@pytest.mark.parametrize("state", ["down", "silent"])
def test_training_goes_on_without_the_store_and_the_mirror_catches_up(run, bucket, state):
    job = start_toy(run, FLAGS, bucket.flag, faults={"sleep": 0.2})
    wait_until(bucket.steps)
    bucket.link.state = state
    wait_until(lambda: summary(run)["status"] == "finished")
    assert 12 not in bucket.steps()
    if state == "down":
        wait_until(lambda: "is behind" in (run / "train.log").read_text())
    bucket.link.state = "up"
    assert job.wait().codes == [0] and bucket.steps() == [9, 12]
    assert json.loads(bucket.content()["summary.json"]) == summary(run)


def test_the_last_wait_is_bounded_and_the_same_command_sends_the_rest(run, bucket):
    job = start_toy(run, FLAGS, bucket.flag, "--checkpoint.mirror-wait 0.5s", faults={"sleep": 0.2})
    wait_until(bucket.steps)
    bucket.link.state = "silent"
    result = job.wait(30)
    assert result.codes == [1] and "is incomplete: no answer in 0.5s" in result.output
    bucket.link.state = "up"
    toy(run, FLAGS, bucket.flag)
    assert bucket.content()["last/model.safetensors"] == (run / "last/model.safetensors").read_bytes()


def test_the_last_wait_lasts_while_a_slow_upload_advances(run, bucket):
    bucket.link.pause = 0.35  # So one file takes over 4 s, while the store is heard from every second.
    flags = "--model.width 400 --duration 1 --optim.name sgd --optim.momentum 0 --checkpoint.mirror-wait 3s"
    toy(run, flags, bucket.flag)
    assert bucket.content()["last/model.safetensors"] == (run / "last/model.safetensors").read_bytes()


def test_a_fetch_that_stalls_says_so_and_is_tried_again(run, bucket):
    toy(run, FLAGS, bucket.flag, faults={"signal_at": 4})
    shutil.rmtree(run)
    bucket.link.silent_from = b"optimizer.safetensors"
    job = start_toy(run, FLAGS, bucket.flag, "--checkpoint.mirror-wait 5s")
    wait_until(lambda: bucket.link.state == "silent")
    time.sleep(5.5)
    bucket.link.state = "up"
    result = job.wait()
    assert result.codes == [0] and "no answer in 5 s" in result.output and summary(run)["resumed_from"] == 4


def test_the_parts_of_a_killed_upload_are_removed_and_those_of_others_are_not(run, bucket):
    others = ["a/run/notes.tar", "a/run-2/best/model.safetensors"]
    for key in (*others, "a/run/checkpoints/step-00000099/model.safetensors"):
        bucket.files.call_s3("create_multipart_upload", Bucket=bucket.name, Key=key)
    toy(run, bucket.flag)
    assert {upload["Key"] for upload in bucket.files.list_multipart_uploads(bucket.name)} == set(others)


@pytest.mark.parametrize("store", ["s3", "folder"])
def test_a_mirror_is_claimed_before_its_first_checkpoint(run, bucket, store):
    flag = bucket.flag if store == "s3" else "--checkpoint.mirror elsewhere"
    toy(run, flag, faults={"signal_at": 1, "signal": "SIGKILL"}, ok=False)
    toy("other", flag, "--seed 1", ok=False).refused("holds another run", "mirror.json")
    toy(run, flag, "--optim.lr 0.01")  # The same folder, with a mended command.


def test_two_calls_of_fit_that_differ_in_their_optimizer_do_not_share_a_mirror():
    def call(rate):
        torch.manual_seed(0)
        data = torch.utils.data.TensorDataset(torch.ones(4, 1), torch.ones(4, 1))
        own = {"optimizer": partial(torch.optim.SGD, lr=rate), "checkpoint": {"mirror": "elsewhere"}}
        return fit(torch.nn.Linear(1, 1), data, loss=torch.nn.MSELoss(), duration=2, **own)

    call(0.1)
    before = snapshot(Path("elsewhere"))
    with pytest.raises(UsageError, match=r"(?s)the optimizer's lr: 0.1 -> 0.2.*came from the mirror"):
        call(0.2)
    assert snapshot(Path("elsewhere")) == before


def test_a_start_that_could_not_see_the_mirror_harms_nothing_and_the_next_takes_the_later(run, reference):
    toy(reference, FLAGS)
    flags = f"{FLAGS} --checkpoint.mirror elsewhere --checkpoint.mirror-wait 0.5s"
    toy(run, flags, faults={"signal_at": 8})
    shutil.rmtree(run)
    before = {path: content for path, content in snapshot(Path("elsewhere")).items() if path.name != "mirror.json"}
    result = toy(run, flags, before=fail_the_first_listing, faults={"signal_at": 2}, ok=False)
    assert result.codes == [1] and "cannot be reached" in result.output and "it holds update 8" in result.output
    assert before.items() <= snapshot(Path("elsewhere")).items()
    toy(run, flags)
    assert summary(run)["resumed_from"] == 8
    assert_same_tensors(weights(run), weights(reference))


def fail_the_first_listing():
    names = Store.names

    def fail_once(self):
        Store.names = names
        raise ConnectionRefusedError

    Store.names = fail_once


def test_a_mirror_that_holds_anything_else_is_refused_untouched(run, reference, bucket):
    toy(reference, FLAGS, bucket.flag, faults={"signal_at": 4})
    before = bucket.content()
    toy(run, FLAGS, bucket.flag, "--optim.lr 0.5", ok=False).refused("holds another run", "optim.lr: 0.02 -> 0.5")
    toy(run, FLAGS, bucket.flag, "--data.train 41", ok=False).refused("40 -> 41", "came from the mirror")
    assert not list(run.iterdir())
    toy(run, FLAGS, "--optim.lr 0.5", faults={"signal_at": 6})
    toy(run, FLAGS, "--optim.lr 0.5", bucket.flag, ok=False).refused("holds another run")
    assert bucket.content() == before
    bucket.files.pipe_file(f"{bucket.url}/mirror.json", b"{")
    toy(run, FLAGS, "--optim.lr 0.5", bucket.flag, ok=False).refused("holds another run")
    shutil.rmtree(run / "checkpoints")
    best = snapshot(run / "best")
    toy(run, FLAGS, bucket.flag, ok=False).refused("holds another run")
    assert snapshot(run / "best") == best

    bucket.files.pipe_file(f"{bucket.name}/project/config.json", b"{}")
    toy("third", f"--checkpoint.mirror s3://{bucket.name}/project", ok=False).refused("is not a mirror's")


def test_a_rollback_takes_the_abandoned_checkpoints_out_of_the_mirror(run):
    flags = "--checkpoint.every 1 --checkpoint.keep 5 --guard.max-bad-updates 3 --checkpoint.mirror elsewhere"
    toy(run, flags, faults={"nan_loss": [4, 5, 6], "sleep": 0.1}, ok=False)
    assert events(run, "rollback") and steps_saved(Path("elsewhere")) == steps_saved(run)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        (f"s3://key:{SECRET}@bucket/run", "password"),
        (f"s3://bucket/run?token={SECRET}", "password"),
        ("nowhere://bucket/run", "cannot be used"),
        ("run/copy", "within one another"),
    ],
)
def test_a_mirror_that_cannot_serve_is_refused_without_showing_a_secret(run, url, words):
    assert SECRET not in toy(run, "--checkpoint.mirror", url, ok=False).refused(words).output


def send_slowly():
    send = Store._send

    def slowly(self, *arguments):
        time.sleep(0.1)
        return send(self, *arguments)

    Store._send = slowly


def test_a_store_that_is_slower_than_retention_still_gets_checkpoints(run):
    flags = "--duration 100000 --checkpoint.every 1 --eval.every 1 --optim.lr 1e-5 --schedule.name constant"
    job = start_toy(run, flags, "--checkpoint.mirror elsewhere", before=send_slowly)
    try:
        wait_until(lambda: any(int(path.parent.name[5:]) for path in Path().glob("elsewhere/c*/*/manifest.json")), 30)
    finally:
        job.processes[0].kill()
    assert job.wait().codes == [-signal.SIGKILL]


def test_an_objects_name_never_leads_out_of_the_run_folder(monkeypatch):
    store = Store("memory://mirror")
    listed = [{"name": f"/mirror/{name}", "type": "file"} for name in ("../a", "/b", "c/../../d", "e/", "train.log")]
    monkeypatch.setattr(store._files, "ls", lambda path, detail: listed)
    assert store.names() == {"train.log"}


@pytest.mark.parametrize("url", [f"s3://key:{SECRET}@bucket/run", f"az://box/run?sig={SECRET}"])
def test_a_url_with_credentials_is_refused_and_not_repeated(run, url):
    refusal = toy(run, "--checkpoint.mirror", url, ok=False).refused("password or a query")
    assert SECRET not in refusal.output and not run.exists()


def test_a_bucket_that_does_not_exist_is_refused(run, bucket):
    toy(run, "--checkpoint.mirror s3://no-such-bucket/run", ok=False).refused("bucket does not exist")
