"""A new kind of model and a new objective, each written here, train with no change to the rest."""

import math
import os
import subprocess
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
import tiny_models
import torch
import torch.nn.functional as F
from harness import BIN, ROOT, cli, series, summary, weights
from torch import nn

from accel_trainer import Draw, Loss, Progress, parse
from accel_trainer.tasks.lm import task as lm
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.data.packing import IGNORED
from accel_trainer.tasks.lm.generation.decoding import DecodingInStep
from accel_trainer.tasks.lm.models.adapter import ModelAdapter, ModelLosses
from accel_trainer.tasks.lm.objectives.next_token import NextTokenEvaluator
from accel_trainer.tasks.lm.objectives.objective import Objective

FLAGS = "lm --data.path a.txt --precision fp32 --log.every 1 --sample.tokens 4 --optim.name adam"


@pytest.fixture(autouse=True)
def _text():
    Path("a.txt").write_text("abcde" * 200)


class TableDecoding(DecodingInStep):
    def feed(self, input_ids):
        return {"logits": self.model(input_ids)}


class TableAdapter(ModelAdapter):
    """A bare table of logits, which takes no labels and returns no mapping."""

    def max_positions(self):
        return 8

    def default_lr(self):
        return 0.5

    def build(self):
        return nn.Embedding(self.inputs.tokenizer.size, self.inputs.tokenizer.size)

    def losses(self, model, batch):
        return ModelLosses(F.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["targets"].flatten()))

    def decoding(self, model, context, length):
        return TableDecoding(model, context)

    def assets(self):
        return {"table.txt": b"from the adapter"}

    def export(self, model, folder, argv):
        np.save(folder / "table.npy", model.weight.detach().numpy())
        (folder / "table.txt").write_bytes((self.stored / "table.txt").read_bytes())


def use_the_table():
    lm.ADAPTERS["decoder"] = TableAdapter


def test_a_new_adapter_trains_predicts_and_exports(run):
    cli(FLAGS, "--duration 30 --out", run, before=use_the_table)
    assert summary(run)["metrics"]["val/loss"] < 0.05
    assert summary(run)["tokens_seen"] == 30 * 12 * 8
    assert max(series(run, "train/lr").values()) == 0.5
    assert cli("predict", run, "b --max-tokens 6 --temperature 0", before=use_the_table).stdout == "bcdeabc\n"
    cli("export", run, "--to out", before=use_the_table)
    assert torch.equal(torch.from_numpy(np.load("out/table.npy")), weights(run, "best")["weight"])
    assert Path("out/table.txt").read_text() == "from the adapter"


class Unlearning(Objective):
    """Gradient ascent on the cross-entropy."""

    def __init__(self, adapter, tokenizer):
        self.adapter = adapter
        self.tokenizer = tokenizer

    def loss(self, model, batch):
        count = (batch["targets"] != IGNORED).sum()
        return Loss(-self.adapter.losses(model, batch).cross_entropy * count, count)

    def evaluator(self, split):
        return NextTokenEvaluator(self.loss, self.tokenizer.byte_lengths)

    def training_metrics(self, means):
        return means | {"surprise": -means["loss"]}


class UnlearningTask(lm.LanguageModelTask):
    @cached_property
    def objective(self):
        return Unlearning(self.adapter, self.tokenizer)


def use_unlearning():
    lm.LanguageModelTask = UnlearningTask


def test_a_new_objective_is_trained_on_logged_and_scored(run):
    cli(FLAGS, "--model.width 16 --duration 6 --out", run, before=use_unlearning)
    surprise = series(run, "train/surprise")
    assert surprise[1] == pytest.approx(math.log(5)) and surprise[6] > surprise[1] + 0.01
    assert summary(run)["metrics"]["val/loss"] < -surprise[1]


def test_the_manuals_own_objective_trains_on_two_processes(run):
    Path("focal.py").write_text((ROOT / "docs/lm.md").read_text().split("```py\n")[-1].partition("```")[0])
    flags = [*FLAGS.split()[1:], "--model.width", "16", "--duration", "20", "--out", run]
    subprocess.run(
        [ROOT / "launch/cpu.sh", "2", "focal.py", *flags],
        check=True,
        env=os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"},
    )
    assert series(run, "train/loss")[1] == pytest.approx((1 - 1 / 5) ** 2 * math.log(5))
    assert summary(run)["metrics"]["val/loss"] < 1
    assert cli("predict", run, "b --max-tokens 3 --temperature 0").stdout == "bcde\n"


def test_a_batch_is_not_packed_on_a_guess_before_the_model_has_been_tried():
    tiny_models.write_rows("rows.jsonl", tiny_models.pairs(8))
    flags = f"--model.name {tiny_models.save('llama')} --data.path rows.jsonl --data.val-fraction 0"
    flags += " --data.prompt-field question --data.response-field answer"
    task = lm.LanguageModelTask(parse(LanguageModelConfig, flags.split()))
    data = task.dataset("train")
    draw = Draw(np.arange(8), np.zeros(8, int), None, Progress(0, 0, 1))
    with pytest.raises(RuntimeError, match="build_model"):
        data.batch(draw)
    task.build_model()
    assert "position_ids" in data.batch(draw)
