"""The groups of a run's statuses, as summary.json has them."""

#: It has its result.
CONCLUDED = ("finished", "early_stopped")
#: The same command has nothing more to gain.
ENDED = (*CONCLUDED, "diverged")
