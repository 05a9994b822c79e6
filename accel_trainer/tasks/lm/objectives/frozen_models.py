"""The models that are compared with the one in training: a teacher, and the model that the run began as."""

from functools import partial
from typing import Any, NamedTuple

from torch import nn

from accel_trainer import UsageError, sampled_digest
from accel_trainer.common.stored_models import task_at_the_start, task_of, with_its_weights
from accel_trainer.tasks.lm.inputs import Inputs
from accel_trainer.tasks.lm.models.adapter import ModelAdapter
from accel_trainer.tasks.lm.models.pretrained.adapter import TransformersAdapter
from accel_trainer.tasks.lm.models.pretrained.frozen import hold_frozen


class Frozen(NamedTuple):
    adapter: ModelAdapter
    model: nn.Module
    digest: str  # Of its weights, which are not stored, and so are checked on a resume.


def starting_model(task: Any) -> Frozen:
    """`task` is the language-modelling task that is being trained."""
    try:
        at_the_start = task_at_the_start(task)
        model = with_its_weights(at_the_start, at_the_start.adapter.build)
    except UsageError as error:
        raise UsageError(f"--grpo.beta needs the model that the run began as, but {error}") from None
    return Frozen(at_the_start.adapter, model, _digest(model, task.inputs))


def open_teacher(student: Inputs) -> Frozen:
    name = str(student.config.teacher)
    try:
        return _teacher(name, student)
    except UsageError as error:
        reason = str(error).replace(f"--model.name {name}", "it").replace("--model.dtype", "--distill.dtype")
        raise UsageError(f"--teacher {name} cannot be used: {reason}") from None


def _teacher(name: str, student: Inputs) -> Frozen:
    config = student.config
    machine = student.mode.machine
    task: Any = task_of(name, ["--data.context", str(student.context), *["--trust-code"] * config.trust_code], machine)
    if task.name != "lm" or task.config.model.kind == "own":
        raise UsageError("it is neither a transformers language model nor the built-in decoder.")
    if task.tokenizer.vocabulary() != student.tokenizer.vocabulary():
        raise UsageError(
            f"it has another tokenizer ({task.tokenizer.size:,} tokens, and the student's has "
            f"{student.tokenizer.size:,}), so their probabilities are of different things. Name a teacher of the "
            "student's family. A student that starts from scratch takes the teacher's with --data.tokenizer FOLDER, "
            "which for a run is its export."
        )

    adapter = task.adapter
    asked = config.distill.dtype
    if not isinstance(adapter, TransformersAdapter) or task.config.model.lora_rank:
        if asked not in ("auto", adapter.settled_flags().get("dtype", "fp32")):
            raise UsageError(f"only a whole transformers model can be held in {asked}. Export it, and name the export.")
        model = with_its_weights(task, adapter.build)
        return Frozen(adapter, model, _digest(model, student))

    held = adapter.lossless_form() if asked == "auto" else asked
    model = with_its_weights(task, partial(adapter.build, held))
    digest = _digest(model, student)
    hold_frozen(model.requires_grad_(False), held, machine.precision)
    return Frozen(adapter, model, digest)


def _digest(model: nn.Module, inputs: Inputs) -> str:
    return "" if inputs.mode.machine.is_planned else sampled_digest(model.parameters())
