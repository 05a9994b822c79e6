"""The three splits, and the names that people give them."""

import re
from functools import cache
from typing import Literal

Split = Literal["train", "val", "test"]

SPLITS: tuple[Split, ...] = ("train", "val", "test")
_SPELLINGS: dict[Split, str] = {
    "train": "train|training|trainval",
    "val": "val|valid|validation|dev",
    "test": "test|testing",
}


@cache
def named_split(name: str) -> Split | None:
    """The split that a name like `valid`, `Train` or `instances_val2017` means, if it means just one."""
    words = re.findall(r"[a-z]+", name.lower().replace("test-dev", "test"))
    found = [split for split, spellings in _SPELLINGS.items() if any(re.fullmatch(spellings, word) for word in words)]
    return found[0] if len(found) == 1 else None
