"""Example rewards for GRPO, as TRL would take them. `python recipes/sums.py FILE` writes synthetic prompts for them."""

import json
import random
import re
import sys
from pathlib import Path
from typing import Any

Chat = list[dict[str, str]]


def correct(completions: list[Chat], answer: list[int], **others: Any) -> list[float]:
    """1 if the last number in the reply is the row's `answer`."""
    numbers = [re.findall(r"\d+", chat[-1]["content"]) for chat in completions]
    return [float(found[-1:] == [str(right)]) for found, right in zip(numbers, answer, strict=True)]


def number_only(completions: list[Chat], **others: Any) -> list[float]:
    """1 if the reply is a number and nothing else. Unlike a reward for brevity, saying nothing does not earn it."""
    return [float(chat[-1]["content"].strip().isdecimal()) for chat in completions]


def write_prompts(path: Path) -> None:
    pairs = [(a, b) for a in range(10, 100) for b in range(a, 100)]  # So 12 + 34 is never scored after 34 + 12.
    generator = random.Random(0)
    generator.shuffle(pairs)
    with path.open("x") as file:
        for pair in pairs:
            a, b = generator.sample(pair, 2)
            question = f"What is {a} + {b}? Reply with the number only."
            print(json.dumps({"prompt": [{"role": "user", "content": question}], "answer": a + b}), file=file)


if __name__ == "__main__":
    write_prompts(Path(sys.argv[1]))
