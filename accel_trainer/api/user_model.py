"""Building the user's own model from `module:factory`."""

import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from accel_trainer.errors import UsageError


def build_user_model(name: str, **offered: Any) -> nn.Module:
    """Call the factory with those of the `offered` keyword arguments that it names, or all if it takes **kwargs."""
    factory = _find(name)
    parameters = inspect.signature(factory).parameters.values()
    named = {each.name: each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    required = [key for key, parameter in named.items() if parameter.default is parameter.empty]
    if unknown := [key for key in required if key not in offered]:
        raise UsageError(f"--model.name {name} needs {', '.join(unknown)}, but can be given only {', '.join(offered)}.")

    # A class without a constructor of its own shows nn.Module's **kwargs, which accepts nothing.
    inherits = inspect.isclass(factory) and factory.__init__ is nn.Module.__init__
    takes_all = not inherits and any(each.kind is each.VAR_KEYWORD for each in parameters)
    model = factory(**{key: value for key, value in offered.items() if takes_all or key in named})
    if not isinstance(model, nn.Module):
        raise UsageError(f"--model.name {name} returned a {type(model).__name__}, not a torch.nn.Module.")
    return model


def _find(name: str) -> Callable[..., Any]:
    module_name, _, attribute = name.rpartition(":")
    folder = Path.cwd()
    if module_name.endswith(".py"):
        folder = Path(module_name).resolve().parent
        module_name = Path(module_name).stem
    if not all(part.isidentifier() for part in (*module_name.split("."), attribute)):
        raise UsageError(f"--model.name {name}: expected module:factory or path/to/file.py:factory.")
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UsageError(f"--model.name {name}: {error}. Run from its folder, or set PYTHONPATH.") from None
    factory = getattr(module, attribute, None)
    if not callable(factory):
        raise UsageError(f"--model.name {name}: {module_name} has no function or class named {attribute}.")
    return factory
