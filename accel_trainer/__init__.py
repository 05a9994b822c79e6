"""The public API. Names load on first use, so that reading flags does not wait for torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from accel_trainer.cache import built_once, stamp
    from accel_trainer.cli import run
    from accel_trainer.config import (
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
    from accel_trainer.factories import build_user_model
    from accel_trainer.files import read_json, replace_file, walk, writing
    from accel_trainer.fitting import fit
    from accel_trainer.plots import new_figure, to_png
    from accel_trainer.settings.flags import parse
    from accel_trainer.spans import Span, parse_seconds
    from accel_trainer.splits import SPLITS, Split, named_split
    from accel_trainer.stepper import Stepper, StepResult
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
    from accel_trainer.text import BinaryFileError, decode, printable, read_text, reading
    from accel_trainer.trainer import train

_MODULES = {
    "cache": "built_once stamp",
    "cli": "run",
    "config": "BelowOne CheckpointConfig Config Count EmaConfig EvalConfig GuardConfig LogConfig Natural NonNegative "
    "OptimConfig Positive ScheduleConfig Share WandbConfig",
    "errors": "DivergedError RunError UsageError missing_extra require_extra",
    "factories": "build_user_model",
    "files": "read_json replace_file walk writing",
    "fitting": "fit",
    "plots": "new_figure to_png",
    "settings.flags": "parse",
    "spans": "Span parse_seconds",
    "splits": "SPLITS Split named_split",
    "stepper": "StepResult Stepper",
    "task": "Batch BatchDataset Dataset Draw Evaluator Exhibits Loss Moment ParameterGroup Progress Stream Task",
    "text": "BinaryFileError decode printable read_text reading",
    "trainer": "train",
}
__all__ = [name for names in _MODULES.values() for name in names.split()]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
