"""What is not imported, and so not waited for. benchmarks/start_up.py has the seconds."""

import subprocess
import sys

import pytest
from harness import cli


def command(*words, watched):
    """Its exit status and errors, and whether the module `watched` was imported."""
    code = f"import atexit, sys; atexit.register(lambda: print({watched!r} in sys.modules)); "
    code += "from accel_trainer.cli import main; main()"
    ended = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, check=False)
    return ended.returncode, ended.stderr, ended.stdout.endswith("True\n")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("lm --optim.rl 1", "Unknown flag"),
        ("lm --data.path dta/book.txt", "--data.path dta/book.txt does not exist"),
        ("lm --data.val-path *.jsonl", "--data.val-path *.jsonl does not exist"),
        ("lm --data.path ~no-such-user/book.txt", "does not exist"),
        ("traffic --data.path speeds.csv", "--data.path speeds.csv does not exist"),
        ("detection --data.path images", "--data.path images does not exist"),
    ],
)
def test_a_mistake_in_a_flag_or_path_does_not_wait_for_torch(words, complaint):
    status, errors, imported = command(*words.split(), watched="torch")
    assert (status, imported) == (2, False) and complaint in errors


def test_a_run_that_compiles_nothing_does_not_import_the_compiler():
    flags = "lm --model.width 16 --duration 2 --eval.max-examples 4 --sample.tokens 2 --out run"
    status, errors, imported = command(*flags.split(), watched="torch._dynamo")
    assert (status, imported) == (0, False), errors


@pytest.mark.parametrize("words", ["evaluate", "verify", "report", "lm --config", "lm --init-from"])
def test_the_home_of_a_user_who_does_not_exist_is_a_path_like_any_other(words):
    cli(words, "~no-such-user/run", ok=False).refused("~no-such-user/run")
