"""Encoding a text in which some special tokens are meant, as a template's are, and others are a user's words.

A user's is disguised before the template sees it: its first character moves to a plane for private use. To encode,
the disguises come off, and the tokens that are meant put on others, which a copy of the tokenizer has as tokens.
Lengths never change, so offsets hold.
"""

import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

AS_TEXT = 0x100000
AS_A_TOKEN = 0xF0000
PLANE = 0xFFFE
_DISGUISE = re.compile("[\U00100000-\U0010fffd]")


class LiteralMarkers:
    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is transformers'."""
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self._special = {
            token.content: (index, token) for index, token in added if token.special and ord(token.content[0]) < PLANE
        }
        longest_first = sorted(self._special, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def disguised(self, text: str, only: Collection[str] | None) -> str:
        return self._pattern.sub(
            lambda found: _moved(found[0], AS_TEXT) if only is None or found[0] in only else found[0], text
        )

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and the offsets of each."""
        twin, true_ids = self._twin
        text = self._pattern.sub(lambda found: _moved(found[0], AS_A_TOKEN), text)
        encoding = twin.encode(_DISGUISE.sub(self._undisguised, text), add_special_tokens=False)
        return [true_ids.get(index, index) for index in encoding.ids], encoding.offsets

    def _undisguised(self, found: re.Match[str]) -> str:
        first = chr(ord(found[0]) - AS_TEXT)
        return first if self._pattern.match(first + found.string[found.end() : found.end() + 256]) else found[0]

    @cached_property
    def _twin(self) -> tuple[Any, dict[int, int]]:
        from tokenizers import AddedToken, Tokenizer

        twin = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        twin.no_truncation()
        twin.no_padding()
        twin.encode_special_tokens = True
        true_ids: dict[Any, int] = {}
        for content, (index, token) in self._special.items():
            moved = _moved(content, AS_A_TOKEN)
            twin.add_tokens([AddedToken(moved, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)])
            true_ids[twin.token_to_id(moved)] = index
        return twin, true_ids


def has_disguises(text: str) -> bool:
    return not text.isascii() and _DISGUISE.search(text) is not None


def _moved(marker: str, plane: int) -> str:
    return chr(plane + ord(marker[0])) + marker[1:]
