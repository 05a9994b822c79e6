"""Tiny runs of the real recipes on synthetic data, whose results a release has pinned.

To pin a release, with its checkout at RELEASE:

    PYTHONPATH=RELEASE python tests/pinned.py tests/fixtures/COMMIT
"""

import json
import os
import re
import shutil
import signal
import sys
import tempfile
from contextlib import chdir
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from harness import ROOT, cli, in_a_process, rows, summary
from torch import nn

FIXTURES = ROOT / "tests/fixtures"
#: What 5e1b1fa stored. It also has the inputs, and the golden curves.
VERSION_1 = FIXTURES / "version-1"
RELEASES = (VERSION_1, FIXTURES / "0fe0f81")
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
#: The later release has these too, and a finished run of each.
STORED = STOPPED | {
    "dpo": Case(f"{FINE_TUNING} --data.path {HERE}/preferences.jsonl --model.lora-rank 1 --optim.lr 0.001", PROMPT),
}
MIRRORED = Case(f"{STOPPED['decoder'].flags} --checkpoint.mirror {HERE}/mirror", PROMPT)
SWEEP = f"sweep traffic {SHARED} {TRAFFIC.removeprefix('traffic')} --try optim.lr=0.01,0.02"
CASES = STOPPED | {
    name: Case(f"{TRAFFIC} --model.name {name} --data.graph {HERE}/roads.csv", "flows.csv")
    for name in ("mixer", "agcrn", "stgncde", "dcrnn")
}


#: With today's defaults. Their curves are in golden.json beside the releases' folders.
TODAY = {
    "default_forecaster": Case(f"{TRAFFIC} --data.path {HERE}/weeks.csv --model.quantiles 0.1 0.9", "weeks.csv"),
    "dpo": STORED["dpo"],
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
    from accel_trainer.api.recipes import load_recipe

    task = load_recipe(recipe, "task")
    exhibits = task.exhibits

    def signalling(self, model, moment):
        if moment == "evaluation":
            os.kill(os.getpid(), signal.SIGTERM)
        return exhibits(self, model, moment)

    task.exhibits = signalling


def fit_a_line(out, stop=False, slope=2.0):
    """As a user's script. It leaves its result in result.json."""
    from accel_trainer import fit

    torch.manual_seed(0)
    x = torch.linspace(-1, 1, 40)[:, None]
    train_data, val_data = (torch.utils.data.TensorDataset(each, slope * each) for each in (x, x[::5] + 0.01))
    model = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))

    def on_evaluation(step, metrics):
        if os.environ["STOP"] == "True":
            os.kill(os.getpid(), signal.SIGTERM)

    os.environ["STOP"] = str(stop)
    settings = {"duration": UPDATES, "batch_size": 4, "eval": {"every": STOP_AFTER}, "log": {"every": 1}, "threads": 1}
    settings |= {"precision": "fp32", "checkpoint": {"keep": 1}, "out": out, "on_evaluation": on_evaluation}
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    result = fit(model, train_data, val_data, loss=nn.MSELoss(), optimizer=optimizer, **settings)
    Path("result.json").write_text(json.dumps(result))


def copy_inputs(folder):
    shutil.copytree(VERSION_1 / "inputs", folder, dirs_exist_ok=True)
    pairs = [{"prompt": f"What is {n}?", "chosen": f"It is {n}.", "rejected": "Say."} for n in range(20)]
    Path(folder, "preferences.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    hours = [datetime(2024, 1, 1) + timedelta(hours=n) for n in range(24 * 70)]
    lines = [
        f"{time},{50 + 3 * time.hour + n * n % 11},{90 - 9 * time.weekday() + n % 5}\n" for n, time in enumerate(hours)
    ]
    Path(folder, "weeks.csv").write_text("time,a,b\n" + "".join(lines))
    return folder


def shown_in_the_manual():
    """The names, flags, presets and examples in the manual of the release that is imported."""
    import accel_trainer

    release = Path(accel_trainer.__file__).parent.parent
    pages = {page.name: page.read_text() for page in [release / "README.md", *sorted(release.glob("docs/*.md"))]}
    text = "".join(pages.values())
    headings = re.findall(r"^####? ([\w.]+)\n(?:\n```text\n(.*?)```)?", pages["api.md"], re.DOTALL | re.MULTILINE)
    tables = re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", pages["flags.md"], re.DOTALL | re.MULTILINE)
    return {
        "names": {name: re.findall(r"(?:^    |[(,] ?)(\w+)(?::| =)", code, re.MULTILINE) for name, code in headings},
        "flags": {title: re.findall(r"^\| `(--[\w.-]+)`", table, re.MULTILINE) for title, table in tables},
        "presets": sorted(path.stem for path in release.glob("recipes/configs/*.toml") if path.stem in text),
        "commands": sorted(set(re.findall(r"^accel-trainer ([a-z]+)", text, re.MULTILINE))),
        "examples": {
            f"{name} {language}": found
            for name, page in pages.items()
            for language in ("python", "py", "sh")
            if (found := re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL))
        },
    }


def pin(fixtures):
    """Each case is stopped and stored, and then finished and stored again."""

    def store(name, folder="runs"):
        rebuilt = shutil.ignore_patterns(".lock", "*.html", "*.png", "pictures")
        shutil.copytree(folder, fixtures / name / folder, ignore=rebuilt)

    def expect(name, **values):
        (fixtures / name / "expected.json").write_text(json.dumps(values, indent=1) + "\n")

    def workspace():
        return chdir(copy_inputs(tempfile.mkdtemp()))

    for name, case in (STORED | {"mirror": MIRRORED}).items():
        with workspace():
            run = train(case, before=partial(stop_in_the_middle, case.flags.split()[0]))
            assert (summary(run)["status"], summary(run)["step"]) == ("preempted", STOP_AFTER)
            folder = "mirror" if name == "mirror" else "runs"
            store(name, folder)
            expect(name, scores=scores(run), prediction=prediction(run, case))
            train(case)
            store(f"{name}-finished", folder)
            expect(f"{name}-finished", scores=scores(run), prediction=prediction(run, case), losses=losses(run))

    (fixtures / "manual.json").write_text(json.dumps(shown_in_the_manual(), indent=1) + "\n")
    with workspace():
        cli(SWEEP, before=partial(stop_in_the_middle, "traffic"))
        store("sweep")
        cli(SWEEP)
        store("sweep-finished")

    for name, out in (("fit-with-out", "runs/line"), ("fit", None)):
        with workspace():
            in_a_process(fit_a_line, out, True)
            store(name)
            in_a_process(fit_a_line, out)
            store(f"{name}-finished")
            (run,) = Path("runs").iterdir()
            expect(f"{name}-finished", losses=losses(run))


if __name__ == "__main__":
    import conftest  # noqa: F401 (the tests' environment)
    import pinned

    os.environ["ACCEL_TRAINER_CACHE"] = tempfile.mkdtemp()
    pinned.pin(Path(sys.argv[1]).absolute())
