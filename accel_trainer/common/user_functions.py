"""Calling a user's function, plain or async, so that one which never returns does not hang the run."""

import asyncio
import functools
import importlib
import importlib.util
import inspect
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from accel_trainer.config.durations import parse_seconds
from accel_trainer.errors import UsageError
from accel_trainer.runtime.seeding import derive_seed, own_randomness

#: Not SIGALRM, which checkers of mathematics set and cancel for limits of their own.
ALARM = signal.SIGVTALRM
REPEAT_SECONDS = 1.0


class Overdue(BaseException):
    """A call took too long. It is no Exception, so that the function's own `except Exception` lets it pass."""


def function_named(place: str, name: str, flag: str) -> Callable[..., Any]:
    """`place` is a file that ends in .py, or a module."""
    try:
        module = _run_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except (Exception, SystemExit) as error:  # The user's code may raise anything.
        raise UsageError(f"{flag} {place} cannot be loaded: {type(error).__name__}: {error}") from None
    function = getattr(module, name, None)
    if not callable(function):
        own = [key for key, value in vars(module).items() if inspect.isfunction(value) and not key.startswith("_")]
        raise UsageError(f"{flag} {place} has no function named {name}. It has: {', '.join(own) or 'none'}.")
    return function


@functools.cache
def _run_file(path: Path) -> ModuleType:
    """It can import its neighbours, as a script can. Its name shadows no other module's."""
    name = f"{path.stem}_{derive_seed(str(path)):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.path.append(str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Caller:
    """A plain function runs here and now, in the main thread. Async ones run side by side, on one lasting loop."""

    def __init__(self, time_limit: str, flag: str) -> None:
        try:
            self.seconds = parse_seconds(time_limit)
        except ValueError as error:
            raise UsageError(f"{flag} {time_limit}: {error}.") from None

    def begin(self, call: Callable[[], Any], seed: tuple[int, str]) -> Future[Any]:
        """Whatever a plain function draws from the global generators follows from `seed`."""
        with own_randomness(derive_seed(*seed)), _interrupted_after(self.seconds):
            result = call()
        if inspect.isawaitable(result):
            return asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop())
        future: Future[Any] = Future()
        future.set_result(result)
        return future

    def result_of(self, future: Future[Any]) -> Any:
        if not wait([future], self.seconds).done:
            raise Overdue
        return future.result()


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async functions", daemon=True).start()
    return loop


@contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    """A thread raises the alarm if the call waits. The kernel does if it computes, and may hold the GIL meanwhile."""
    if threading.current_thread() is not threading.main_thread():  # Only that one has signals.
        yield
        return
    deadline = time.monotonic() + seconds
    has_ended = threading.Event()

    def interrupt(number: int, frame: object) -> None:
        if time.monotonic() >= deadline and not has_ended.is_set():
            raise Overdue

    def watch(thread: int) -> None:
        while not has_ended.wait(max(deadline - time.monotonic(), REPEAT_SECONDS)):
            signal.pthread_kill(thread, ALARM)

    handler_before = signal.signal(ALARM, interrupt)
    watcher = threading.Thread(target=watch, args=(threading.get_ident(),), daemon=True)
    watcher.start()
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, REPEAT_SECONDS)
    try:
        yield
    finally:
        has_ended.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        watcher.join()
        signal.signal(ALARM, handler_before)
    if time.monotonic() >= deadline:  # A bare `except` has taken the interruption for an answer.
        raise Overdue
