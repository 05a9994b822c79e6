"""`accel-trainer generate`: a task's answers to a file of rows, on any number of processes, going on where it stopped.

The output is its own record of progress. A hidden file beside it has the settings that it was begun with.
"""

import itertools
import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from accel_trainer.checkpoint.storage.run_folder import try_lock
from accel_trainer.config.durations import format_seconds
from accel_trainer.config.tree import differences, flag
from accel_trainer.errors import TransientError, UsageError, out_of_memory
from accel_trainer.io.display import counted
from accel_trainer.io.files import finite, read_json, replace_file, to_json, writing
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.runtime.sharding.fsdp import inference
from accel_trainer.task.serving import Generation

log = logging.getLogger(__name__)

FIELD = "generated"
PROGRESS_SECONDS = 10.0


class _Round(NamedTuple):
    """The rows that all processes answer between two writes."""

    rows: list[dict[str, Any]]  # As they are written.
    prepared: list[Any]
    fault: UsageError | None  # In the row after these.


class OutputFile:
    """Only process 0 has one."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        """`settings` are all that the answers depend on, besides the rows."""
        self.path = path
        record = path.with_name(f".{path.name}.json")
        has_content = path.exists() and (not path.is_file() or path.stat().st_size > 0)
        if has_content and not (path.is_file() and record.is_file()):
            raise UsageError(f"{path} exists, and is not an earlier result of this command. Give another --to.")
        if has_content and (changes := differences(read_json(record), settings)):
            listed = "; ".join(
                f"{'the model' if key == 'model' else flag(key)}: {change}" for key, change in changes.items()
            )
            raise UsageError(f"{path} was begun with other settings ({listed}). Remove it, or give another --to.")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b")
        if not try_lock(self._file.fileno(), path):
            raise TransientError(f"Another job is writing {path}. Stop it first, or choose another --to.")
        replace_file(record, to_json(settings))

    def rows_done(self, generation: Generation) -> int:
        """How many rows it has. They must be the input's first. A last line that a kill cut short is dropped."""
        rows = generation.rows()
        done = whole_bytes = 0
        self._file.seek(0)
        for line in self._file:
            where, row = next(rows, ("the input's end", None))
            beginning = b"" if row is None else _line(generation.as_written(where, row), [])[: -len(b"]}\n")]
            is_whole = line.endswith(b"\n")
            if row is None or not (line.startswith(beginning) or (not is_whole and beginning.startswith(line))):
                raise UsageError(
                    f"Line {done + 1:,} of {self.path} does not answer {where}, so one of the two has changed. "
                    "Put it back, or give another --to."
                )
            if not is_whole:
                break
            done += 1
            whole_bytes += len(line)
        with writing(self.path):
            self._file.truncate(whole_bytes)
        return done

    def add(self, rows: list[dict[str, Any]], answers: list[Any]) -> None:
        with writing(self.path):
            self._file.writelines(_line(row, answer) for row, answer in zip(rows, answers, strict=True))
            self._file.flush()
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _line(row: dict[str, Any], answer: Any) -> bytes:
    text = json.dumps(finite({**row, FIELD: answer}), ensure_ascii=False, default=str)
    return text.encode(errors="backslashreplace") + b"\n"  # Half of a surrogate pair becomes JSON's escape for it.


def write_answers(generation: Generation, model: nn.Module, digest: str, path: Path, runtime: Runtime) -> None:
    """All processes call this together. `digest` stands for the weights of `model`, which is prepared."""
    with ExitStack() as stack:
        output = None
        if runtime.is_main:
            output = OutputFile(path, generation.settings | {"model": digest, "precision": runtime.precision})
            stack.callback(output.close)
        at_the_start = done = runtime.on_main(lambda: output.rows_done(generation) if output else 0)
        total = runtime.on_main(lambda: _count_rows(generation))
        log.info("%s to answer%s.", counted(total - done, "row"), f", after the {done:,} in {path}" if done else "")

        began = logged = time.monotonic()
        stack.enter_context(out_of_memory("generating", "Give a smaller --max-tokens, or --parallel fsdp"))
        stack.enter_context(inference(model))
        for rows, prepared, fault in _rounds(generation, done, generation.rows_at_a_time * runtime.world_size):
            shares = runtime.gather(generation.generate(model, prepared[runtime.rank :: runtime.world_size]))
            if output is not None:
                output.add(rows, [shares[n % len(shares)][n // len(shares)] for n in range(len(rows))])
            done += len(rows)
            if fault is not None:
                runtime.wait_for_all()  # A process that fails ends the others, and process 0 may still be writing.
                raise UsageError(f"{fault}\n{path} has the {done:,} before it. The same command goes on from there.")
            if time.monotonic() - logged > PROGRESS_SECONDS and done < total:
                logged = time.monotonic()
                seconds_left = (logged - began) * (total - done) / (done - at_the_start)
                log.info(f"{done:,}/{total:,} rows  {format_seconds(seconds_left)} left")
    if not done:
        raise UsageError("--data.path has no rows.")
    log.info("%s has all %s.", path, counted(done, "row"))


def _count_rows(generation: Generation) -> int:
    """Up to any that cannot be read, which is named in its turn."""
    count = 0
    with suppress(UsageError):
        for _ in generation.rows():
            count += 1
    return count


def _rounds(generation: Generation, first: int, size: int) -> Iterator[_Round]:
    """They end at multiples of `size`, so that a job that was stopped makes the batches of one that was not."""
    rows: list[dict[str, Any]] = []
    prepared: list[Any] = []
    try:
        for number, (where, row) in itertools.islice(enumerate(generation.rows()), first, None):
            if FIELD in row:
                raise UsageError(f"{where} has a field named {FIELD} already. Rename it.")
            written = generation.as_written(where, row)
            prepared.append(generation.prepare(number, where, row))
            rows.append(written)
            if (number + 1) % size == 0:
                yield _Round(rows, prepared, None)
                rows, prepared = [], []
    except UsageError as fault:
        yield _Round(rows, prepared, fault)
    else:
        yield _Round(rows, prepared, None)
