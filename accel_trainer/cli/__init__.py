"""The command line. The recipes import `main` from here."""

from accel_trainer.cli.main import main

__all__ = ["main"]
