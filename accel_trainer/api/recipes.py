"""The built-in recipes, by name. Their modules load only when they are asked for."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

#: For each recipe, the classes in accel_trainer.tasks.NAME.config and accel_trainer.tasks.NAME.task.
RECIPES = {
    "lm": {"config": "LanguageModelConfig", "task": "LanguageModelTask"},
    "traffic": {"config": "TrafficConfig", "task": "TrafficTask"},
    "detection": {"config": "DetectionConfig", "task": "DetectionTask"},
}


def load_recipe(recipe: str, part: Literal["config", "task"]) -> Any:
    module = importlib.import_module(f"accel_trainer.tasks.{recipe}.{part}")
    return getattr(module, RECIPES[recipe][part])


@dataclass(frozen=True)
class Recipe:
    """A task and its settings, built in or the user's own."""

    config: type[Any]
    load_task: Callable[[], Any]  # Importing a task imports torch, which mistakes in flags should not wait for.

    @classmethod
    def built_in(cls, name: str) -> Self:
        return cls(load_recipe(name, "config"), lambda: load_recipe(name, "task"))

    @property
    def task(self) -> Any:
        return self.load_task()
