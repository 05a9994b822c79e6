"""What a test sees of a run's updates, from within its processes: which weights get gradients, and the waits."""

import importlib.util
import json
import os
import re
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from harness import series

PLUMBING = re.compile(r"/torch/|pretend_gpu|watching\.py|warnings\.py")


@contextmanager
def noting_waits():
    """Gives a list, which gets the place in the code of each wait for the device."""
    places = []
    synchronize = torch.cuda.synchronize

    def note(message, *unused, **options):
        if "called a synchronizing" in str(message):
            frames = [frame for frame in traceback.extract_stack() if not PLUMBING.search(frame.filename)]
            places.append(f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else "backward")

    def noted_synchronize(*device):  # set_sync_debug_mode does not report this one.
        note("called a synchronizing function")
        synchronize(*device)

    if not torch.cuda.is_initialized():
        yield places
        return
    with warnings.catch_warnings(action="always"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(warnings, "showwarning", note)
        patch.setattr(torch.cuda, "synchronize", noted_synchronize)
        torch.cuda.set_sync_debug_mode("warn")
        yield places
        torch.cuda.set_sync_debug_mode("default")


def watch():
    """As `before`. Process 0 adds a line for each update to the file that WATCHED names."""
    from accel_trainer.loop.trainer import Trainer

    update = Trainer._update

    def watched(trainer, *arguments, **options):
        step = trainer.setup.step
        apply = step.apply
        learning = []

        def noted_apply(*arguments):
            learning.extend(name for name, weight in step.model.named_parameters() if weight.grad is not None)
            apply(*arguments)

        with noting_waits() as waits, pytest.MonkeyPatch.context() as patch:
            patch.setattr(step, "apply", noted_apply)
            fault = update(trainer, *arguments, **options)
        if trainer.runtime.is_main:
            places = sorted({weight.device.type for weight in step.model.parameters()})
            with Path(os.environ["WATCHED"]).open("a") as file:
                print(json.dumps({"learning": learning, "waits": waits, "weights_on": places}), file=file)
        return fault

    Trainer._update = watched


def watching(run, **variables):
    """The options of `cli` or `toy` for that."""
    return {"before": watch, "env": {"WATCHED": f"{run}.watched", **variables}}


def skip_without_bitsandbytes(*flags):
    if re.search("nf4|adamw8bit", " ".join(flags)) and not importlib.util.find_spec("bitsandbytes"):
        pytest.skip("needs bitsandbytes")


def updates(run):
    return [json.loads(line) for line in Path(f"{run}.watched").read_text().splitlines()]


def resolved(run):
    return json.loads((run / "config.json").read_text())["resolved"]


def assert_as_on_the_cpu(run, reference, tolerance, most_waits=1):
    """`run` was on a GPU. Its last update counts for the waits, since the first ones set things up."""
    assert (resolved(run)["device"], resolved(reference)["device"]) == ("cuda", "cpu")
    for name in ("train/loss", "val/loss"):
        assert series(run, name) == pytest.approx(series(reference, name), rel=tolerance), name
    last = updates(run)[-1]
    assert last["learning"] == updates(reference)[-1]["learning"] != []
    assert 1 <= len(last["waits"]) <= most_waits, " ".join(last["waits"])
