"""Sharing the cores with other work, on Linux.

Between two operations torch's threads spin, which is quickest while each has a core. When other work takes one, a
spinning thread keeps the one that it waits for from running, and a run is many times slower. Fewer threads would
change the order of sums, and so the result. So the threads stay, and sleep in place of spinning while cores are short.

GNU OpenMP reads how long to spin only as it loads. But it stops spinning whenever it has more threads than there are
cores, so a team of idle threads serves as the switch. That can go when it has a function for this.
"""

import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

CHECK_SECONDS = 0.2
#: The seconds for which this process's threads wait for a core, in each second, above which cores are short.
SHORT_ABOVE = 0.15


@functools.cache
def share_the_cores() -> None:
    """From now on, torch's threads in this process give way whenever other work wants their cores."""
    if not Path("/proc/self/schedstat").exists():
        return
    try:
        openmp = ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD)
    except OSError:  # This torch has another OpenMP, or none.
        return
    threading.Thread(target=_watch, args=(openmp,), name="sharing the cores", daemon=True).start()


def _watch(openmp: ctypes.CDLL) -> None:
    while True:
        _wait_until(lambda waiting: waiting > SHORT_ABOVE)
        giving_way = threading.Thread(target=_give_way, args=(openmp,), name="giving way", daemon=True)
        giving_way.start()
        giving_way.join()


def _give_way(openmp: ctypes.CDLL) -> None:
    """Keep an idle team while cores are short. The team belongs to the calling thread, and ends with it."""
    does_nothing = ctypes.CDLL(None).getpid
    openmp.GOMP_parallel(does_nothing, None, (os.cpu_count() or 1) + 1, 0)
    _wait_until(lambda waiting: waiting < SHORT_ABOVE / 2)


def _wait_until(is_reached: Callable[[float], bool]) -> None:
    while True:
        before = _seconds_waited()
        time.sleep(CHECK_SECONDS)
        waited = sum(seconds - before[thread] for thread, seconds in _seconds_waited().items() if thread in before)
        if is_reached(waited / CHECK_SECONDS):
            return


def _seconds_waited() -> dict[str, float]:
    """For each thread, how long it has been ready to run without a core."""
    waited = {}
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # It has just ended.
            _running, waiting, _turns = (thread / "schedstat").read_text().split()
            waited[thread.name] = int(waiting) / 1e9
    return waited
