"""Marked strings are planted in the data, the settings and the folders' names, and sought in all that leaves."""

import gzip
import http.server
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny_models
from harness import ROOT, cli, series, summary
from labelled import coco_set

from accel_trainer.config.secrets import masked

MARK = "zq7mark"


class Wandb(http.server.BaseHTTPRequestHandler):
    """Enough of W&B's server for its client to log a run and upload its files."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.received.append(self.path.encode() + b" " + body)
        answer = json.dumps(self.answer(json.loads(body)) if self.path == "/graphql" else {}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_PUT = do_POST

    def answer(self, request):
        asked = request.get("variables") or {}
        if "upsertBucket" in request["query"]:
            project = {"id": "1", "name": "project", "entity": {"id": "1", "name": "team"}}
            bucket = {"id": "1", "name": asked.get("name") or "run", "displayName": "run", "project": project}
            return {"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}}
        if "createRunFiles" in request["query"]:
            address = f"http://127.0.0.1:{self.server.server_port}"
            files = [{"name": name, "uploadUrl": f"{address}/{name}"} for name in asked["files"]]
            return {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}}
        return {"data": {"viewer": {"id": "1", "entity": "team", "username": "user"}}}

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    (tmp_path / MARK).mkdir()
    monkeypatch.chdir(tmp_path / MARK)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Wandb) as server:
        server.received = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        yield lambda: b"\n".join(server.received)
        server.shutdown()


def assert_unmarked(content, where):
    for mark in (MARK, str(ROOT), sys.prefix, "site-packages"):
        place = content.find(mark.encode())
        assert place < 0, (where, content[max(0, place - 100) : place + 100])


def language_model():
    tiny_models.save("llama", f"{MARK}-base")
    for name in ("a", "b"):
        tiny_models.write_rows(f"{MARK}-{name}.jsonl", [{"prompt": f"{MARK} {n}", "response": MARK} for n in range(40)])
    model = f"--model.name {MARK}-base --model.lora-rank 1 --sample.tokens 2 --sample.prompts {MARK}"
    return f"lm {model} --data.mix {MARK}-a.jsonl=1 {MARK}-b.jsonl=1 --stage {MARK}"


def detector():
    coco_set(MARK, [("train", 4), ("valid", 2)])
    return f"detection --data.path {MARK} --data.size 64 --model.name pico"


def forecaster():
    times = pd.date_range("2024-10-11", periods=120, freq="h", name=f"{MARK}-time")
    pd.DataFrame({"flow": 50.0 + np.arange(120) % 24}, times).to_csv(f"{MARK}.csv")
    return f"traffic --data.path {MARK}.csv --data.time-column {MARK}-time --data.input-length 4 --data.horizon 3"


@pytest.mark.parametrize("recipe", [language_model, detector, forecaster])
def test_wandb_gets_the_numbers_and_an_export_the_model_and_neither_anything_marked(wandb, recipe):
    run = Path(f"{MARK}-runs/run")
    result = cli(recipe(), "--duration 2 --batch-size 2 --log.every 1 --out", run)
    assert "W&B: http" in result.stdout and "failed" not in result.stdout
    sent = wandb()
    assert repr(series(run, "train/loss")[2]).encode() in sent and b"batch_size" in sent
    assert_unmarked(sent, "W&B")
    assert b"PNG" not in sent and b"media/" not in sent
    assert not any(name.encode() in sent for name in summary(run)["metrics"] if name.startswith("val/ap/"))

    for form in ("", "--adapter") if recipe is language_model else ("",):
        cli("export", run, f"--to exported{form} {form}")
        for file in Path(f"exported{form}").iterdir():
            assert_unmarked(file.read_bytes(), file)


def test_examples_are_sent_when_they_are_asked_for(wandb):
    cli(language_model(), "--duration 1 --batch-size 2 --out run --wandb.examples")
    assert f"{MARK} 1".encode() in wandb() or f"{MARK} 0".encode() in wandb()


WITH_SECRETS = f"""
import sys
sys.path.insert(0, {str(ROOT / "tests")!r})
from toy import *
from accel_trainer import run

@dataclass
class Source(ToyData):
    url: str = ""

@dataclass
class Settings(ToyConfig):
    api_key: str = ""
    data: Source = field(default_factory=Source)

class Fetching(Toy):
    def dataset(self, split):
        assert self.config.api_key == os.environ["KEY"] and os.environ["KEY"] in self.config.data.url
        return super().dataset(split)

run(Fetching, Settings)
"""


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        *((name, "sesame", "***") for name in ("anthropic_key", "bot_token", "db_pass", "X-API-Key", "data.api_keys")),
        *((name, "id", "id") for name in ("pad_token", "sort_key", "data.key", "bypass")),
        ("url", "postgres://me:a/b@c@host/db", "postgres://me:***@host/db"),
        ("url", "https://host:8080/models/a@main", "https://host:8080/models/a@main"),
        ("dsn", "host=db password=sesame user=me", "host=db password=*** user=me"),
    ],
)
def test_what_is_taken_for_a_secret(name, value, shown):
    assert masked({name: value}) == {name: shown}


def test_secrets_are_stored_and_sent_nowhere_and_come_from_each_command(wandb):
    def command(key, *words, faults="{}"):
        environment = os.environ | {"KEY": key, "TOY_FAULTS": faults}
        return subprocess.run([sys.executable, "task.py", *words], env=environment, capture_output=True, text=True)

    def secrets(key):
        return ["--api-key", key, f"--data.url=https://me:{key}@example.invalid/rows"]

    Path("task.py").write_text(WITH_SECRETS)
    first = command("sesame-1", *secrets("sesame-1"), "--wandb.examples", faults='{"signal_at": 3}')
    second = command("sesame-2", *secrets("sesame-2"))
    (run,) = Path("runs").iterdir()
    assert (summary(run)["status"], summary(run)["resumed_from"]) == ("finished", 3)
    written = [file.read_bytes() for file in run.rglob("*") if file.is_file()]
    shown = (first.stdout + first.stderr + second.stdout + second.stderr).encode()
    assert not any(b"sesame" in content for content in (wandb(), shown, *written))
    lacking = command("sesame-2", "evaluate", run)
    assert lacking.returncode == 2 and "--api-key" in lacking.stderr
    assert command("sesame-2", "evaluate", run, *secrets("sesame-2")).returncode == 0
