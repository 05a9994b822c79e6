"""A new forecaster is one file, and one line in the registry."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from harness import cli, summary, weights

from accel_trainer import UsageError, parse
from accel_trainer.tasks.traffic import models
from accel_trainer.tasks.traffic.config import ForecasterConfig, TrafficConfig
from accel_trainer.tasks.traffic.task import EVAL_PAIRS, TrafficTask

SENSORS = 4
FLAGS = "--model.name heads --data.path flow.npy --data.graph graph.npy --data.start 2024-05-13"

NEW_FILE = """
from dataclasses import dataclass

from torch import nn

from accel_trainer.tasks.traffic.models.forecaster import Forecaster, MinInput


@dataclass(frozen=True, kw_only=True)
class Settings:
    width: int = 5
    heads: int = 3


class Heads(nn.Module):
    def __init__(self, settings, shape, graph):
        super().__init__()
        assert graph.shape == (shape.sensors, shape.sensors)
        self.shape = shape
        self.window = nn.Linear(shape.input_length, settings.heads * settings.width)
        self.head = nn.Linear(settings.heads * settings.width, shape.outputs)

    def forward(self, inputs, observed):
        return self.shape.as_forecast(self.head(self.window((inputs * observed)[..., 0].mT)))


FORECASTER = Forecaster(
    Heads, Settings, needs_graph=True, treats_sensors_apart=True, is_light=True, min_input=MinInput(3, "needs a trend")
)
"""


def register():
    """As if ./heads.py were in the models' folder, and its name in the registry."""
    models.__path__.append(str(Path.cwd()))
    models.FORECASTERS.append("heads")


@pytest.fixture(autouse=True)
def _new_forecaster(_isolated):
    np.save("flow.npy", np.random.RandomState(0).uniform(1, 100, (200, SENSORS)))
    np.save("graph.npy", np.eye(SENSORS))
    Path("heads.py").write_text(NEW_FILE)
    register()
    yield
    models.__path__.pop()
    models.FORECASTERS.pop()
    sys.modules.pop(f"{models.__name__}.heads", None)


def task_for(flags):
    return TrafficTask(parse(TrafficConfig, flags.split()))


def test_a_new_forecaster_trains_is_scored_and_predicts(run):
    cli("traffic", FLAGS, "--model.width 2 --duration 4 --out", run, before=register)
    assert summary(run)["status"] == "finished"
    assert weights(run)["window.weight"].shape == (3 * 2, 12)
    assert "test/mae" in cli("evaluate", run, before=register).stdout
    forecast = cli("predict", run, "flow.npy --data.start 2024-05-13", before=register).stdout
    assert len(forecast.splitlines()) == 1 + 12


def test_its_traits_decide_sampling_evaluation_batches_and_refusals():
    task = task_for(FLAGS)
    assert task.dataset("train").variation.pair_seed is not None
    assert task.eval_batch_size(2) == EVAL_PAIRS // SENSORS
    with pytest.raises(UsageError, match="at least 3 for heads, which needs a trend"):
        task_for(f"{FLAGS} --data.input-length 2")
    with pytest.raises(UsageError, match="heads needs a road graph"):
        task_for("--model.name heads --data.path flow.npy").build_model()


def test_a_setting_of_its_own_is_the_default_until_one_more_field_makes_it_a_flag():
    @dataclass
    class WithHeads(ForecasterConfig):
        heads: int | None = None

    task = task_for(FLAGS)
    assert task.build_model().window.out_features == 3 * 5
    config = TrafficConfig(data=task.config.data, model=WithHeads("heads", heads=7))
    assert TrafficTask(config).build_model().window.out_features == 7 * 5


def test_a_users_own_model_gets_pairs_only_when_asked():
    flags = "--model.name own_models:LinearForecaster --data.path flow.npy"
    assert task_for(flags).dataset("train").variation.pair_seed is None
    assert task_for(f"{flags} --data.sampling pairs").dataset("train").variation.pair_seed is not None


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [(["--help"], 0, "--model.node-dim"), (["--model.name", "lstm"], 2, "expected stid, mixer")],
)
def test_help_and_the_refusal_of_an_unknown_name_need_no_torch(flags, status, words):
    program = (
        "import atexit, sys; atexit.register(lambda: print('torch imported:', 'torch' in sys.modules)); "
        "from accel_trainer.cli import main; main()"
    )
    command = [sys.executable, "-c", program, "traffic", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stderr
    assert words in result.stdout + result.stderr
    assert "torch imported: False" in result.stdout
