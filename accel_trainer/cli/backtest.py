"""`accel-trainer backtest FLAGS --folds N`: the traffic recipe, refitted at rolling origins."""

import logging
from typing import Any

from accel_trainer.api.recipes import Recipe
from accel_trainer.api.sweep import COMPARISON, MAX_TRIALS, Outline, run_trials
from accel_trainer.errors import DivergedError, UsageError
from accel_trainer.io.files import replace_file, to_json
from accel_trainer.reporting.console import start_logging
from accel_trainer.runtime.launch import launcher

log = logging.getLogger(__name__)

BACKTEST = Outline("backtest", "accel-trainer backtest --folds N", "backtest.json", "backtest", numbered="fold")


def backtest(flags: list[str], folds: int) -> dict[str, Any]:
    """Returns the content of backtest.json, or nothing if it was stopped."""
    if not 1 <= folds <= MAX_TRIALS:
        raise UsageError(f"--folds {folds}: expected 1 to {MAX_TRIALS:,}.")
    tried = "data.fold=" + ",".join(f"{fold} {folds}" for fold in range(1, folds + 1))
    ended = run_trials(Recipe.built_in("traffic"), flags, [tried], BACKTEST)
    if ended is None:
        return {}
    from accel_trainer.reporting.html.page import write_comparison
    from accel_trainer.tasks.traffic.scoring.results import backtest_results, backtest_table

    folders = [trial.folder for trial in ended.trials]
    found = backtest_results(dict(zip(map(str, folders), ended.summaries, strict=True)))
    start_logging(is_main=launcher.rank() == 0)
    if launcher.rank() == 0:
        replace_file(ended.folder / BACKTEST.result, to_json(found))
        write_comparison(folders, ended.folder / COMPARISON)
    log.info("\n%s\n", backtest_table(found))
    log.info("In %s, %s has these figures and %s the curves.", ended.folder, BACKTEST.result, COMPARISON)
    if any(summary["status"] == "diverged" for summary in ended.summaries):
        raise DivergedError("A fold diverged, so there is no mean. Try a lower --optim.lr, with another --out.")
    return found
