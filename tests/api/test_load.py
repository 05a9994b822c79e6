"""`load`, and the commands on a user's own task."""

import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny_models
import torch
from harness import ROOT, Word, cli, snapshot, summary, weights
from labelled import coco_set
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import accel_trainer
from accel_trainer import Config, Loss, Task, UsageError, load
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.task import LanguageModelTask

SHORT = "--duration 2 --batch-size 2 --precision fp32 --out run"
FP32 = ["--precision", "fp32"]


@dataclass
class LineConfig(Config):
    slope: float = 1.0


class Line(Task[LineConfig]):
    name = "line"

    def build_model(self):
        return nn.Linear(1, 1)

    def dataset(self, split):
        x = torch.linspace(0, 1, 10)[:, None]
        return TensorDataset(x, self.config.slope * x)

    def loss(self, model, batch, progress):
        return Loss((model(batch[0]) - batch[1]).square().sum(), len(batch[0]))

    def predict(self, model, argv):
        return model(torch.tensor([float(argv[0])])).item()

    def export(self, model, folder, argv):
        """Write the weight as text."""
        if argv:
            raise UsageError("No flags, please.")
        (folder / "weight.txt").write_text(str(model.weight.item()))


def script(line):
    return accel_trainer.run(Line, LineConfig, line.split())


def test_a_users_script_takes_every_command(run, capsys, monkeypatch):
    script(f"{SHORT} --slope 3")
    weight, bias = (weights(run, "best")[name].item() for name in ("weight", "bias"))
    capsys.readouterr()

    script("evaluate run --precision fp32 --optim.lr 3")
    printed = capsys.readouterr()
    assert json.loads(printed.out) == summary(run)["metrics"] and "not used: --optim.lr" in printed.err
    script("predict run 2 --precision fp32")
    assert float(capsys.readouterr().out) == pytest.approx(2 * weight + bias)
    script("export run --to out")
    assert float(Path("out/weight.txt").read_text()) == weight
    script("export run --help")
    assert "Write the weight as text." in capsys.readouterr().out
    with pytest.raises(SystemExit):
        script("export run --to new/folder --fast")
    assert not Path("new").exists()
    for line in ("inspect run --json", "inspect --slope 2 --json"):
        script(line)
        assert json.loads(capsys.readouterr().out.splitlines()[-1])["sizes"]["train"] == 10

    monkeypatch.setattr(type(sys.stdout), "isatty", lambda self: True)
    script("evaluate run --precision fp32")
    assert capsys.readouterr().out.split()[:4] == [
        "metric",
        "value",
        "val/loss",
        f"{load(run, Line).metrics['val/loss']:#.4g}",
    ]
    cli("evaluate run", ok=False).refused("python my_task.py evaluate RUN")


@pytest.mark.parametrize("task", [Line, Line(LineConfig(slope=3, precision="fp32"))])
def test_load_gives_a_users_model_settings_and_metrics(run, task):
    script(f"{SHORT} --slope 3")
    loaded = load(run, task, flags=FP32 if task is Line else ())
    assert loaded.config.slope == 3 and loaded.metrics == summary(run)["metrics"] == loaded.evaluate()
    assert not loaded.model.training and torch.equal(loaded.predict(torch.zeros(1)), weights(run, "best")["bias"])


def test_text_and_messages_give_what_the_command_prints(run):
    cli("lm --model.width 16 --sample.tokens 0", SHORT)
    printed = cli("predict run The --max-tokens 9 --seed 3 --precision fp32").stdout
    assert accel_trainer.printable(load(run, flags=FP32).predict("The", max_tokens=9, seed=3)) + "\n" == printed

    for options, words in (({"temperature": -1}, "zero or more"), ({"max_new_tokens": 3}, "takes max_tokens")):
        with pytest.raises(UsageError, match=words):
            load(run).predict("The", **options)

    base = load(tiny_models.save("llama"), flags=FP32)
    printed = cli("predict llama", Word("What is 3?"), "--reply-only --max-tokens 5 --precision fp32").stdout
    for prompt in ("What is 3?", [{"role": "user", "content": "What is 3?"}]):
        assert accel_trainer.printable(base.predict(prompt, max_tokens=5)) + "\n" == printed


def test_an_image_gives_the_boxes_that_the_command_writes_and_others_results_are_safe(run):
    coco_set("images", [("train", 3)])
    cli("detection --data.path images --data.size 64", SHORT)
    image = next(path for path in Path("images").rglob("*") if path.suffix in (".png", ".jpg"))
    for _ in range(2):
        cli("predict run", image, "--min-score 0.001 --precision fp32")
    results = json.loads(Path("detections/predictions.json").read_text())
    expected = [{name: result[name] for name in ("category", "bbox", "score")} for result in results]
    loaded = load(run, flags=FP32)
    for given in (image, Image.open(image), np.asarray(Image.open(image))):
        assert expected and loaded.predict(given, min_score=0.001) == expected
    with pytest.raises(UsageError, match="from 0 to below 1"):
        loaded.predict(image, min_score=50)
    with pytest.raises(UsageError, match="height, width, 3"):
        loaded.predict(np.zeros((3, 8, 8), np.float32))

    for name, command in {"predictions.json": ["predict run", image], "model.onnx": ["export run"]}.items():
        Path("theirs").mkdir(exist_ok=True)
        Path("theirs", name).write_text("[1]")
        before = snapshot(Path("theirs"))
        cli(*command, "--to theirs", ok=False).refused(f"{name} exists")
        assert snapshot(Path("theirs")) == before


def test_a_frame_gives_the_forecast_that_the_command_prints_whatever_the_sensors_are_called(run):
    times = pd.date_range("2024-06-01", periods=200, freq="10min", name="time")
    frame = pd.DataFrame(np.random.default_rng(0).uniform(1, 9, (200, 3)).round(2), times, ["=a", "b\x1b[2J", "c"])
    frame.to_csv("speeds.csv")
    cli("traffic --data.path speeds.csv", SHORT)
    for _ in range(2):
        cli("predict run speeds.csv --to next.csv --precision fp32")
    forecast = load(run, flags=FP32).predict(frame)
    written = pd.read_csv("next.csv", index_col=0, parse_dates=True)
    assert list(forecast) == list(frame) and list(forecast.index) == list(written.index)
    np.testing.assert_allclose(forecast, written, rtol=1e-6)

    from_its_own_output = cli("predict run next.csv").stdout
    assert "\x1b" not in from_its_own_output and pd.read_csv(io.StringIO(from_its_own_output)).shape == (12, 4)
    cli("predict run next.csv --to speeds.csv", ok=False).refused("speeds.csv exists")


def test_a_task_that_has_trained_is_scored_on_the_other_data_and_not_on_what_it_remembers(run):
    Path("a.txt").write_text("one and two\n" * 99)
    Path("b.txt").write_text("wend not\n" * 99)
    flags = f"--data.path a.txt --model.width 16 --sample.tokens 0 {SHORT}"
    task = LanguageModelTask(accel_trainer.parse(LanguageModelConfig, flags.split()))
    accel_trainer.train(task)
    assert load(run, task).evaluate("b.txt") == load(run, flags=FP32).evaluate("b.txt")
    with pytest.raises(UsageError, match="its class"):
        load(run, task, flags=FP32)


def test_weights_that_were_replaced_after_loading_and_runs_that_are_not_here_are_refused(run):
    script(SHORT)
    loaded = load(run / "last", Line)
    script(f"{SHORT} --duration 4")
    with pytest.raises(UsageError, match="Load it again"):
        loaded.predict("1")
    for name, words in (("runs/book", "does not exist"), ("s3://bucket/book", "not a local folder")):
        with pytest.raises(UsageError, match=words):
            load(name)


def test_a_file_that_a_users_script_leaves_open_is_flushed():
    Path("mine.py").write_text(
        "from accel_trainer import run\nfrom toy import Toy, ToyConfig\n"
        "rows = open('rows.csv', 'w')\nrows.write('kept')\ndef refers_to_the_globals(): pass\n"
        "run(Toy, ToyConfig, ['--debug'])\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    subprocess.run([sys.executable, "mine.py"], env=environment, check=True, capture_output=True)
    assert Path("rows.csv").read_text() == "kept"


def test_a_users_scripts_help_names_its_commands_and_itself(capsys):
    for words, expected in ((["--help"], "evaluate, predict"), (["sweep", "--help"], "usage: mine.py sweep --try")):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(sys, "argv", ["mine.py", *words])
            accel_trainer.run(Line)
        assert expected in capsys.readouterr().out
