"""Making a validation split of the training data, and keeping what is scored apart from what is trained on."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from accel_trainer.common.splits import Anchors, TrainedOn, held_out, lots
from accel_trainer.tasks.lm.data.token_cache import Tokenised, only_spans

PASSAGE_TOKENS = 128  # Texts that share so many in a row are copies there.


class HoldOut(NamedTuple):
    rest: Tokenised
    held: Tokenised | None  # None if there was too little to share.


def hold_out(whole: Tokenised, fraction: float, most_tokens: float, by_content: bool) -> HoldOut:
    """Set that share aside, up to `most_tokens`. Running text gives its end."""
    size = len(whole.tokens)
    if whole.trained is None:
        cut = int(max(size * (1 - fraction), size - most_tokens))
        rest = replace(whole, tokens=whole.tokens[:cut])
        return HoldOut(rest, replace(whole, tokens=whole.tokens[cut:]) if cut < size else None)

    is_held = (_by_content if by_content else _by_position)(whole, fraction, most_tokens)
    if not is_held.any():
        return HoldOut(whole, None)
    return HoldOut(replace(whole, rows=whole.rows[~is_held]), replace(whole, rows=whole.rows[is_held]))


def _by_content(whole: Tokenised, fraction: float, most_tokens: float) -> np.ndarray:
    _, family = whole.keys
    is_held = held_out(family, fraction)
    drawn = lots(family)
    order = np.argsort(drawn[is_held])
    sizes = (whole.rows["stop"] - whole.rows["start"]).sum(1)[is_held][order]
    if sizes.sum() > most_tokens:
        is_held &= drawn <= drawn[is_held][order][sizes.cumsum().searchsorted(most_tokens)]
    return is_held


def _by_position(whole: Tokenised, fraction: float, most_tokens: float) -> np.ndarray:
    """All answers to a preference's prompt stay on one side, which is that of the first."""
    count = len(whole.rows)
    by_tokens = min(count - 1, int(whole.rows["start"][:, 0].searchsorted(len(whole.tokens) - most_tokens)))
    kept = max(1, int(count * (1 - fraction)), by_tokens)
    if kept == count:
        return np.zeros(count, bool)
    _, first_rows, groups = np.unique(whole.rows["prompt"][:, 0], return_index=True, return_inverse=True)
    first_seen = np.where(whole.rows["prompt"][:, 0], first_rows[groups], np.arange(count))
    return first_seen >= max(np.sort(first_seen)[kept], 1)  # The first prompt is always trained on.


def add_to_record(record: TrainedOn, content: Tokenised) -> TrainedOn:
    """`record`, with `content` too."""
    if content.trained is None:
        return record.with_passages(Anchors.of(content.tokens, PASSAGE_TOKENS))
    return record.with_examples(*content.keys)


def not_in_record(content: Tokenised, record: TrainedOn) -> Tokenised:
    """The very same object, if it has nothing that `record` has."""
    if content.trained is not None:
        is_shared = record.has(*content.keys)
        return replace(content, rows=content.rows[~is_shared]) if is_shared.any() else content
    if not len(record.passages):
        return content
    spans = record.unseen_spans(content.tokens, PASSAGE_TOKENS)
    return content if np.diff(spans).sum() == len(content.tokens) else only_spans(content, spans)
