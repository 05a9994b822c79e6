"""The built-in recipes, by name. Their modules load only when they are asked for."""

import importlib
from typing import Any, Literal

#: For each recipe, the classes in accel_trainer.tasks.NAME.config and accel_trainer.tasks.NAME.task.
RECIPES = {
    "lm": {"config": "LanguageModelConfig", "task": "LanguageModelTask"},
    "traffic": {"config": "TrafficConfig", "task": "TrafficTask"},
    "detection": {"config": "DetectionConfig", "task": "DetectionTask"},
}


def load_recipe(recipe: str, part: Literal["config", "task"]) -> Any:
    module = importlib.import_module(f"accel_trainer.tasks.{recipe}.{part}")
    return getattr(module, RECIPES[recipe][part])
