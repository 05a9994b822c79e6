"""The command line. Users' copies of the recipes import `main` from here."""

from accel_trainer.cli.main import RUN_COMMANDS, main, run
from accel_trainer.cli.recipes import RECIPES, load_recipe

__all__ = ["RECIPES", "RUN_COMMANDS", "load_recipe", "main", "run"]
