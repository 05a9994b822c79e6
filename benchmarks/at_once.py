"""A plugin by which pytest prints each result, and each failure's cause, as soon as it has them."""

import os
from typing import Any


def pytest_runtest_logreport(report: Any) -> None:
    if "PYTEST_XDIST_WORKER" in os.environ or (report.passed and report.when != "call"):
        return
    print(f"\nresult: {report.nodeid.rpartition('/')[2]}: {report.outcome} in {report.duration:.0f} s", flush=True)
    if not report.passed:
        print(report.longreprtext[-4000:], flush=True)
