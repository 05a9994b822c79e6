"""`fit` on what people bring from plain PyTorch, Trainer and Lightning."""

import json
import shutil
import subprocess
from functools import partial
from pathlib import Path

import datasets
import peft
import pytest
import tiny_models
import torch
import transformers
from harness import BIN, assert_same_tensors, free_port, summary, weights
from torch import nn
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, TensorDataset

from accel_trainer import UsageError, fit, load

QUIET = {"device": "cpu", "precision": "fp32", "threads": 1}
X = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(X, X.sum(1, keepdim=True))
RATE = 0.1


def linear():
    torch.manual_seed(0)
    return nn.Linear(3, 1)


def regress(model=None, train=DATA, val=DATA, **options):
    return fit(model or linear(), train, val, **{"loss": nn.MSELoss(), "duration": 4, **QUIET, **options})


def test_calls_that_differ_in_anything_get_their_own_folders_and_equal_ones_share():
    global RATE

    def with_rate(rate):
        return lambda weights: torch.optim.SGD(weights, lr=rate)

    def by_global(weights):
        return torch.optim.SGD(weights, lr=RATE)

    def one_row_changed(row):
        targets = DATA.tensors[1].clone()
        targets[row] += 1
        return TensorDataset(X, targets)

    def scaled_by(value):
        model = linear()
        model.register_forward_hook(lambda module, inputs, output: value * output)
        return model

    calls = [
        *({"optimizer": with_rate(rate)} for rate in (0.11, 0.2)),
        *({"optimizer": partial(torch.optim.SGD, lr=rate)} for rate in (0.3, 0.4)),
        *({"loss": nn.HuberLoss(delta=delta)} for delta in (0.1, 0.2)),
        *({"train": one_row_changed(row)} for row in (5, 6)),
        *({"model": scaled_by(value)} for value in (2, 3)),
        {"optimizer": by_global},
        {},
        {"on_evaluation": lambda step, metrics: True},
    ]
    folders = [regress(duration=1, **call)["folder"] for call in calls]
    RATE = 0.5
    folders.append(regress(duration=1, optimizer=by_global)["folder"])
    assert len(set(folders)) == len(folders)
    assert regress(duration=1, optimizer=with_rate(0.2))["folder"] == folders[1]


def test_each_loaders_sampler_and_collate_are_honoured():
    trained_on = set()

    def noting(examples):
        trained_on.update(float(x[0]) for x, _ in examples)
        return torch_data.default_collate(examples)

    def shifted(examples):
        inputs, targets = torch_data.default_collate(examples)
        return inputs, targets + 5

    train = DataLoader(DATA, 10, sampler=torch_data.SubsetRandomSampler(range(30)), collate_fn=noting)
    val = DataLoader(DATA, 4, sampler=[30, 35, 39], collate_fn=shifted)
    model = linear()
    result = regress(model, train, val, duration="2ep", out="run")
    assert result["step"] == 6 and trained_on == set(X[:30, 0].tolist())
    expected = (model(X[[30, 35, 39]]) - DATA.tensors[1][[30, 35, 39]] - 5).square().mean()
    assert result["metrics"]["val/loss"] == pytest.approx(expected.item())


class Learnt(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"val": DataLoader(DATA, 4, sampler=torch_data.WeightedRandomSampler([1] * 40, 40))}, "each example once"),
        ({"optimizer": [torch.optim.SGD(linear().parameters())] * 2}, "one torch optimizer"),
        ({"optimizer": partial(torch.optim.SGD, lr=0.1), "optim": {"lr": 0.5}}, "optim.lr 0.5 would have no effect"),
        ({"val": DataLoader(DATA, batch_sampler=[[0, 1]])}, "batch_sampler"),
        ({"loss": Learnt()}, "parameters of its own"),
        ({"learning_rate": 0.1, "max_epochs": 3}, r'(?s)optim=\{"lr".*duration="3ep"'),
        ({"compute_metrics": print}, "`metrics`"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, words):
    with pytest.raises(UsageError, match=words):
        regress(**options)


def test_a_frozen_trunk_stays_as_it_is_and_a_pretrained_part_in_evaluation_mode_trains():
    trunk = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5)).requires_grad_(False).eval()
    pretrained = nn.Sequential(transformers.pytorch_utils.Conv1D(4, 4), nn.BatchNorm1d(4)).eval()
    before = trunk(X)
    regress(nn.Sequential(trunk, pretrained, nn.Linear(4, 1)))
    assert torch.equal(trunk(X), before) and pretrained[1].num_batches_tracked > 0


def test_a_function_can_end_the_run_for_good():
    seen = []

    def enough(step, metrics):
        seen.append((step, sorted(metrics)))
        return step == 4

    for _ in range(2):
        result = regress(duration=8, eval={"every": 2}, on_evaluation=enough, out="run")
    assert seen == [(2, ["val/loss"]), (4, ["val/loss"])] and (result["status"], result["step"]) == ("early_stopped", 4)


def classifier():
    if not Path("bert").exists():
        sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "vocab_size": tiny_models.VOCABULARY}
        transformers.DistilBertModel(transformers.DistilBertConfig(**sizes)).save_pretrained("bert")
    torch.manual_seed(0)
    return transformers.AutoModelForSequenceClassification.from_pretrained("bert")


def reviews():
    words = tiny_models.tokenizer().inner
    words.pad_token = tiny_models.END
    rows = [{"text": "Yes." * (n % 5 + 1) if n % 2 else "What is 3?", "label": n % 2, "id": n} for n in range(14)]
    table = datasets.Dataset.from_list(rows).map(lambda row: words(row["text"]))
    return table, transformers.DataCollatorWithPadding(words)


def accuracy(logits, labels):
    return {"accuracy": (logits.argmax(1) == labels).float().mean()}


def test_a_table_with_unused_columns_fine_tunes_and_its_metric_chooses_the_weights(capsys):
    table, collate = reviews()
    model = classifier()
    settings = {"duration": 4, "batch_size": 4, "eval": {"metric": "accuracy", "mode": "max"}, **QUIET}
    result = fit(model, table, table, collate=collate, metrics=accuracy, out="run", **settings)
    assert "does not take these columns of the train data: text, id" in capsys.readouterr().out
    assert json.loads(Path("run/config.json").read_text())["resolved"]["lr"] == 5e-5

    load("run", classifier()).model.save_pretrained("tuned")
    tuned = transformers.AutoModelForSequenceClassification.from_pretrained("tuned")
    logits = torch.cat([tuned(torch.tensor([row["input_ids"]])).logits for row in table])
    labels = torch.tensor(list(table["label"]))
    plain = {"val/loss": nn.functional.cross_entropy(logits, labels).item()}
    assert result["metrics"] == pytest.approx(plain | {"val/accuracy": float(accuracy(logits, labels)["accuracy"])})

    with pytest.raises(UsageError, match="does not stack"):
        fit(classifier(), table, **QUIET)


def test_a_peft_model_stores_only_what_trains_and_resumes_exactly():
    table, collate = reviews()

    def adapted():
        return peft.get_peft_model(classifier(), peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_lin"]))

    tune = partial(fit, train_data=table, val_data=table, collate=collate, duration=3, batch_size=4, **QUIET)
    whole = adapted()
    tune(whole, out="reference")
    trained = {name for name, weight in whole.named_parameters() if weight.requires_grad}
    assert weights(Path("reference")).keys() == trained < whole.state_dict().keys()
    assert tune(adapted(), out="run", time_limit="0.001s")["step"] == 1
    tune(adapted(), out="run")
    assert_same_tensors(weights(Path("run")), weights(Path("reference")))
    assert_same_tensors(load("run", adapted()).model.state_dict(), whole.state_dict())

    shutil.rmtree("bert")
    with pytest.raises(UsageError, match="frozen_weights"):
        tune(adapted(), out="run")
    with pytest.raises(UsageError, match="other frozen weights"):
        _ = load("run", adapted()).model


ON_TWO_PROCESSES = """
import os, torch
from accel_trainer import fit

def in_order(outputs, targets):
    is_sorted = (targets.diff(dim=0) > 0).all()
    return {"count": len(targets), "sorted": is_sorted, "worst": (outputs - targets).abs().max()}

x = torch.arange(11.0)[:, None]
data = torch.utils.data.TensorDataset(x, x)
rank = int(os.environ["RANK"])
for _ in range(2):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    result = fit(model, data, data, loss=lambda a, b: (a - b).square().mean() + 0 * rank, metrics=in_order, duration=6,
        batch_size=4, optim={"lr": 0.4}, eval={"every": 1, "metric": "worst", "mode": "max"},
        parallel="fsdp", precision="fp32")
    worst = (model(x) - x).abs().max().item()
    assert abs(worst - result["metrics"]["val/worst"]) < 1e-5 and result["best_step"] < 6, result
"""


def test_metrics_see_each_example_once_in_order_and_a_finished_sharded_run_gives_its_best_weights():
    Path("script.py").write_text(ON_TWO_PROCESSES)
    command = [BIN / "torchrun", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    result = subprocess.run([*command, "--master-port", str(free_port()), "script.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (run,) = Path("runs").iterdir()
    assert (summary(run)["metrics"]["val/count"], summary(run)["metrics"]["val/sorted"]) == (11, 1)


def test_habits_from_trainer_are_refused_early_or_can_be_mended():
    def score(predictions, targets):
        return {"score": -(predictions - targets).abs().mean()}

    with pytest.raises(UsageError, match="which way score improves"):
        regress(metrics=score, eval={"metric": "score"})
    with pytest.raises(UsageError, match="two tensors"):
        regress(metrics=lambda both: {})

    settings = {"metrics": score, "out": "run", "log": {"every": 1}, "checkpoint": {"every": 1}}
    with pytest.raises(UsageError, match="not one of the task's"):
        regress(eval={"metric": "eval_score", "mode": "max", "every": 3}, **settings)
    mended = {"metric": "score", "mode": "max", "every": 3}
    assert regress(eval=mended, **settings)["resumed_from"] is None

    with pytest.raises(UsageError, match=r"--optim\.lr"):
        regress(eval=mended, optim={"lr": 0.5}, **settings)
