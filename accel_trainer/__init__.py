"""The public API. Names load on first use, so that reading flags does not wait for torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from accel_trainer.api.fit import fit
    from accel_trainer.api.stepper import Stepper, StepResult
    from accel_trainer.api.user_model import build_user_model
    from accel_trainer.cli import run
    from accel_trainer.config.durations import Span, parse_seconds
    from accel_trainer.config.flags import parse
    from accel_trainer.config.schema import (
        BelowOne,
        CheckpointConfig,
        Config,
        Count,
        EmaConfig,
        EvalConfig,
        GuardConfig,
        LogConfig,
        Natural,
        NonNegative,
        OptimConfig,
        Positive,
        ScheduleConfig,
        Share,
        WandbConfig,
    )
    from accel_trainer.errors import DivergedError, RunError, UsageError, missing_extra, require_extra
    from accel_trainer.io.cache import built_once, stamp
    from accel_trainer.io.figures import new_figure, to_png
    from accel_trainer.io.files import read_json, replace_file, walk, writing
    from accel_trainer.io.splits import SPLITS, Split, named_split
    from accel_trainer.io.text import BinaryFileError, decode, printable, read_text, reading
    from accel_trainer.loop.trainer import train
    from accel_trainer.task import (
        Batch,
        BatchDataset,
        Dataset,
        Draw,
        Evaluator,
        Exhibits,
        Loss,
        Moment,
        ParameterGroup,
        Progress,
        Stream,
        Task,
    )

_MODULES = {
    "io.cache": "built_once stamp",
    "cli": "run",
    "config.schema": "BelowOne CheckpointConfig Config Count EmaConfig EvalConfig GuardConfig LogConfig "
    "Natural NonNegative OptimConfig Positive ScheduleConfig Share WandbConfig",
    "errors": "DivergedError RunError UsageError missing_extra require_extra",
    "api.user_model": "build_user_model",
    "io.files": "read_json replace_file walk writing",
    "api.fit": "fit",
    "io.figures": "new_figure to_png",
    "config.flags": "parse",
    "config.durations": "Span parse_seconds",
    "io.splits": "SPLITS Split named_split",
    "api.stepper": "StepResult Stepper",
    "task": "Batch BatchDataset Dataset Draw Evaluator Exhibits Loss Moment ParameterGroup Progress Stream Task",
    "io.text": "BinaryFileError decode printable read_text reading",
    "loop.trainer": "train",
}
__all__ = [name for names in _MODULES.values() for name in names.split()]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
