"""The data cache trusts nothing, and faults that may pass are tried again."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from accel_trainer import TransientError, UsageError, built_once, content_key, may_pass, reading, resumed
from accel_trainer.io import cache, retry

CONTENT = bytes(range(256)) * 16


def entry(key, builds):
    def build(folder):
        builds.append(key)
        (folder / "tokens.bin").write_bytes(CONTENT)

    return built_once("test", key, build)


def zero_half(folder):
    file = folder / "tokens.bin"
    before = file.stat()
    file.write_bytes(CONTENT[:2048] + bytes(2048))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("always_verified", [0, 2**20])
@pytest.mark.parametrize(
    "damage",
    [
        zero_half,
        lambda folder: os.truncate(folder / "tokens.bin", 100),
        lambda folder: (folder / "tokens.bin").unlink(),
        lambda folder: cache.checksums_of(folder).unlink(),
        lambda folder: cache.checksums_of(folder).write_text('{"tokens.bin": 3}'),
    ],
)
def test_a_damaged_entry_is_built_again(monkeypatch, damage, always_verified):
    monkeypatch.setattr(cache, "ALWAYS_VERIFIED_BYTES", always_verified)
    builds = []
    entry(1, builds)
    damage(entry(1, builds))
    assert (entry(1, builds) / "tokens.bin").read_bytes() == CONTENT and builds == [1, 1]


def test_a_key_follows_the_content_and_not_the_mode_or_the_times():
    file = Path("tokens.bin")
    file.write_bytes(CONTENT)
    key = content_key([file])
    file.chmod(0o400)
    os.utime(file, (1, 1))
    assert content_key([file]) == key
    file.chmod(0o600)
    zero_half(Path())
    assert content_key([file]) != key


def test_the_least_recently_used_entries_go_first_and_none_that_is_in_use(monkeypatch):
    def in_another_process(key):
        code = (
            f"import accel_trainer as a; print(a.built_once('test', {key}, lambda f: (f/'a').write_bytes(bytes(9000))))"
        )
        return Path(subprocess.check_output([sys.executable, "-c", code], text=True).strip())

    in_use = entry(0, [])
    mine = cache.cache_folder() / ("notes-" + "0" * 24)
    mine.mkdir()
    first, second = in_another_process(1), in_another_process(2)
    in_another_process(1)
    monkeypatch.setenv("ACCEL_TRAINER_CACHE_GIB", str(25_000 / 2**30))
    third = in_another_process(3)
    assert [folder.exists() for folder in (in_use, mine, first, second, third)] == [True, True, True, False, True]


def test_a_reading_that_fails_goes_on_from_its_place_and_at_last_gives_up(monkeypatch):
    monkeypatch.setattr(retry, "WAIT_SECONDS", (0, 0))
    failures = [3, 3, 5, 5]

    def read():
        with reading(Path("shard")):
            for number in range(8):
                if failures and failures[0] == number:
                    failures.pop(0)
                    raise OSError(errno.ESTALE, "Stale file handle")
                yield number

    assert list(resumed(read, skip=1)) == [1, 2, 3, 4, 5, 6, 7]
    failures += [2, 2, 2]
    with pytest.raises(TransientError, match="Stale file handle") as raised:
        list(resumed(read))
    assert raised.value.exit_status == 1


def test_only_what_may_pass_is_taken_for_that():
    import httpx

    def wrapped(cause):
        error = OSError("We could not load it.")
        error.__cause__ = cause
        return error

    def answered(status):
        return httpx.HTTPStatusError("", request=None, response=httpx.Response(status))

    assert all(may_pass(wrapped(cause)) for cause in (httpx.ConnectError(""), answered(503), answered(429)))
    assert not any(may_pass(wrapped(cause)) for cause in (answered(404), answered(403), ValueError(), None))
    with pytest.raises(UsageError), reading(Path()):
        Path().read_bytes()
