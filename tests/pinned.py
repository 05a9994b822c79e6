"""Tiny runs of the real recipes on synthetic data, whose results a release has pinned.

To pin a release, with its checkout at RELEASE and a format version N that has no fixtures yet:

    PYTHONPATH=RELEASE python tests/pinned.py tests/fixtures/version-N
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import ROOT, cli, rows, summary
from labelled import coco_set

VERSION_1 = ROOT / "tests/fixtures/version-1"
# A run stores absolute paths, and is named after them. This one means the working folder, wherever that is.
HERE = "/proc/self/cwd"
UPDATES, STOP_AFTER = 8, 4
SHARED = f"--duration {UPDATES} --eval.every {STOP_AFTER} --log.every 1 --checkpoint.keep 1 --precision fp32"
SHARED += " --device cpu --threads 1 --wandb.mode disabled"


class Case(NamedTuple):
    flags: str
    predict: str  # What follows `accel-trainer predict RUN`.
    processes: int = 1


DECODER = "lm --model.width 16 --model.heads 2 --model.bigrams 31 --data.context 16 --batch-size 4 --sample.tokens 8"
FINE_TUNING = f"lm --model.name {HERE}/llama --batch-size 4 --optim.lr 0.01 --sample.tokens 4"
TRAFFIC = f"traffic --data.path {HERE}/flows.csv --data.input-length 4 --data.horizon 3 --model.width 4 --batch-size 4"
DETECTION = f"detection --data.path {HERE}/shapes --data.size 64 --model.name pico --batch-size 2"
PROMPT = "What --max-tokens 12 --temperature 0"

#: Each of these also has a stopped run among the fixtures.
STOPPED = {
    "decoder": Case(f"{DECODER} --data.path {HERE}/sums.txt --model.dropout 0.1 --ema.decay 0.9", PROMPT),
    "stream": Case(f"{DECODER} --data.path {HERE}/documents.jsonl --data.stream --data.shuffle-tokens 150", PROMPT),
    "lora_chats": Case(f"{FINE_TUNING} --data.path {HERE}/chats.jsonl --model.lora-rank 2", PROMPT),
    "fsdp": Case(f"{DECODER} --data.path {HERE}/sums.txt --parallel fsdp --ema.decay 0.9", PROMPT, processes=2),
    "detection": Case(f"{DETECTION} --optim.lr 0.003", "shapes/test --min-score 0.001"),
    "traffic": Case(f"{TRAFFIC} --data.gain-jitter 0.05", "flows.csv"),
}
CASES = STOPPED | {
    name: Case(f"{TRAFFIC} --model.name {name} --data.graph {HERE}/roads.csv", "flows.csv")
    for name in ("mixer", "agcrn", "stgncde", "dcrnn")
}


def train(case, **options):
    """Run the case's command in the working folder, with no --out. Returns the run folder."""
    recipe, _, flags = case.flags.partition(" ")
    cli(recipe, SHARED, flags, processes=case.processes, **options)
    (run,) = Path("runs").iterdir()
    return run


def losses(run):
    """Training losses in the order of updates, and the validation losses after updates likewise."""
    trained = [row for row in rows(run) if row["step"] > 0]
    return {name: [row[name] for row in trained if name in row] for name in ("train/loss", "val/loss")}


def scores(run):
    return json.loads(cli("evaluate", run, "--device cpu --precision fp32").stdout)


def prediction(run, case):
    """What `predict` prints or, for a detector, the first rows of what it writes."""
    printed = cli("predict", run, case.predict, "--device cpu --precision fp32").stdout
    written = Path("detections/predictions.json")
    return json.loads(written.read_text())[:3] if written.exists() else printed


def stop_in_the_middle(recipe):
    """As `before`: the run is sent SIGTERM once it has validated for the first time."""
    from accel_trainer.cli import load_recipe

    task = load_recipe(recipe, "task")
    exhibits = task.exhibits

    def signalling(self, model, moment):
        if moment == "evaluation":
            os.kill(os.getpid(), signal.SIGTERM)
        return exhibits(self, model, moment)

    task.exhibits = signalling


def write_inputs():
    import tiny_models

    pairs = tiny_models.pairs(40)
    lines = [f"{pair['question']} {pair['answer']}" for pair in pairs]
    Path("sums.txt").write_text("\n".join(lines))
    tiny_models.write_rows("documents.jsonl", [{"text": line} for line in lines])
    turns = [[("user", pair["question"]), ("assistant", pair["answer"])] for pair in pairs]
    chats = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    tiny_models.write_rows("chats.jsonl", chats)
    tiny_models.save("llama")
    coco_set("shapes", [("train", 6), ("val", 3), ("test", 2)])

    noise = np.random.RandomState(0).rand(120, 3)
    flows = (60 + 40 * np.sin(np.arange(120)[:, None] / 4 + np.arange(3)) + 10 * noise).round() * (noise > 0.04)
    times = np.datetime64("2024-03-04T00:00") + np.arange(120) * np.timedelta64(1, "h")
    table = [f"{time},{a:g},{b:g},{c:g}\n" for time, (a, b, c) in zip(times, flows, strict=True)]
    Path("flows.csv").write_text("time,north,east,south\n" + "".join(table))
    Path("roads.csv").write_text("from,to,weight\nnorth,east,0.5\neast,south,0.8\n")


def pin(fixtures):
    def workspace():
        return shutil.copytree(fixtures / "inputs", Path(tempfile.mkdtemp(), "work"))

    (fixtures / "inputs").mkdir(parents=True)
    with chdir(fixtures / "inputs"):
        write_inputs()

    golden = {}
    for name, case in CASES.items():
        with chdir(workspace()):
            run = train(case)
            golden[name] = {"losses": losses(run), "metrics": summary(run)["metrics"]}
    (fixtures / "golden.json").write_text(json.dumps(golden, indent=1) + "\n")

    for name, case in STOPPED.items():
        with chdir(workspace()):
            run = train(case, before=partial(stop_in_the_middle, case.flags.split()[0]))
            assert (summary(run)["status"], summary(run)["step"]) == ("preempted", STOP_AFTER)
            rebuilt = shutil.ignore_patterns(".lock", "report.html", "*.png", "pictures")
            shutil.copytree("runs", fixtures / name / "runs", ignore=rebuilt)
            expected = {"scores": scores(run), "prediction": prediction(run, case)}
            (fixtures / name / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    import conftest  # noqa: F401 (the tests' environment)
    import pinned

    os.environ["ACCEL_TRAINER_CACHE"] = tempfile.mkdtemp()
    pinned.pin(Path(sys.argv[1]).absolute())
