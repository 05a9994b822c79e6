"""The command line."""

from accel_trainer.cli.main import RECIPES, RUN_COMMANDS, load_recipe, main, run

__all__ = ["RECIPES", "RUN_COMMANDS", "load_recipe", "main", "run"]
