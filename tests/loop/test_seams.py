"""`make_batches` and `frozen_models`, against the same loop written by hand."""

import pytest
import torch
from harness import assert_same_run, assert_same_tensors, series, stop_soon, toy, weights
from taught import Taught, in_place_of_the_toy, new_teacher, variants_of
from toy import Net, ToyConfig, ToyModel, arrays

from accel_trainer import UsageError, train

FLAGS = "--model.blocks 2 --data.train 12 --duration 4 --optim.name sgd --optim.momentum 0 --optim.weight-decay 0"
FLAGS += " --optim.clip 0 --schedule.name constant --schedule.warmup 0 --eval.every 2 --checkpoint.keep 9"


@pytest.mark.parametrize(
    ("processes", "flags"), [(1, "--micro-batch-size 4"), (2, "--micro-batch-size 2"), (2, "--parallel fsdp")]
)
def test_batches_come_from_the_current_model_and_the_teacher_is_neither_trained_nor_saved(
    run, reference, processes, flags
):
    toy(reference, FLAGS, "--optim.lr 1e-30", before=in_place_of_the_toy)
    model, teacher = Net(ToyModel(blocks=2)), new_teacher().eval()
    model.load_state_dict(weights(reference))
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    losses = []
    for _ in range(4):
        with torch.no_grad():
            x = torch.cat(variants_of(arrays("train", 12)[0], model))
        loss = (model(x) - teacher(x)).square().sum() / len(x)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    toy(run, FLAGS, flags, processes=processes, before=in_place_of_the_toy)
    assert list(series(run, "train/loss").values()) == pytest.approx(losses, rel=1e-5)
    assert_same_tensors(weights(run), model.state_dict(), 1e-5)


def stop_as_taught():
    in_place_of_the_toy()
    stop_soon()


def test_such_a_run_resumes_exactly(run, reference):
    flags = "--model.dropout 0.2 --micro-batch-size 4"
    toy(reference, flags, before=in_place_of_the_toy)
    toy(run, flags, before=stop_as_taught, ok=False)
    assert len(series(run, "train/loss")) == 1
    toy(run, flags, before=in_place_of_the_toy)
    assert_same_run(run, reference)


def test_a_teacher_that_shares_weights_with_the_model_is_refused():
    class Sharing(Taught):
        def frozen_models(self):
            return [self.net.first]

    with pytest.raises(UsageError, match="shares weights"):
        train(Sharing(ToyConfig()))
