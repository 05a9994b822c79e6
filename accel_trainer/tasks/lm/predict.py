"""`accel-trainer predict RUN PROMPT`."""

from dataclasses import dataclass, fields

from torch import nn
from tyro.conf import Positional

from accel_trainer import UsageError, parse_arguments, printable
from accel_trainer.tasks.lm.generate import SEED_LIMIT, Sampling
from accel_trainer.tasks.lm.prompts import Prompter


@dataclass(kw_only=True)
class PredictArguments(Sampling):
    """Continue a prompt."""

    prompt: Positional[str]
    """It is put into the form that the model was trained on."""


def print_continuation(model: nn.Module, prompter: Prompter, argv: list[str]) -> None:
    arguments = parse_arguments(PredictArguments, argv, "accel-trainer predict RUN")
    _check(arguments)
    text = prompter.continued(model, prompter.encode(arguments.prompt), arguments)
    print(printable(text))


def _check(sampling: Sampling) -> None:
    for field in fields(Sampling):
        value = getattr(sampling, field.name)
        if not 0 <= value < SEED_LIMIT:
            flag = "--" + field.name.replace("_", "-")
            raise UsageError(f"{flag} {value}: expected a finite number, zero or more.")
