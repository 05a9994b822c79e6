"""The command line. Users' copies of the recipes import `main` from here."""

from accel_trainer.api.recipes import RECIPES, load_recipe
from accel_trainer.cli.main import RUN_COMMANDS, main, run

__all__ = ["RECIPES", "RUN_COMMANDS", "load_recipe", "main", "run"]
