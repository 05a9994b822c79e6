"""Making a validation split of the end of the training data."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from accel_trainer.tasks.lm.data.token_cache import Tokenised


class HoldOut(NamedTuple):
    rest: Tokenised
    end: Tokenised | None  # None if there was too little to share.


def hold_out_end(whole: Tokenised, fraction: float, most_tokens: float) -> HoldOut:
    """Set the last share aside, up to `most_tokens`: of the tokens of running text, or else of the rows."""
    size = len(whole.tokens)
    if whole.trained is None:
        cut = int(max(size * (1 - fraction), size - most_tokens))
        rest = replace(whole, tokens=whole.tokens[:cut])
        return HoldOut(rest, replace(whole, tokens=whole.tokens[cut:]) if cut < size else None)

    count = len(whole.rows)
    by_fraction = int(count * (1 - fraction))
    by_tokens = min(count - 1, int(whole.rows["start"][:, 0].searchsorted(size - most_tokens)))
    kept = max(1, by_fraction, by_tokens)
    if kept == count:
        return HoldOut(whole, None)
    if whole.rows["prompt"].any():
        return _by_prompt(whole, kept)
    return HoldOut(replace(whole, rows=whole.rows[:kept]), replace(whole, rows=whole.rows[kept:]))


def _by_prompt(whole: Tokenised, kept: int) -> HoldOut:
    """All answers to a prompt stay on one side. Those that are met last are held out, up to about the same share."""
    prompts = whole.rows["prompt"][:, 0]
    _, first_rows, groups = np.unique(prompts, return_index=True, return_inverse=True)
    first_seen = np.where(prompts == 0, np.arange(len(prompts)), first_rows[groups])  # 0 is a row that stands alone.
    boundary = np.sort(first_seen)[kept]
    held_out = first_seen >= max(boundary, 1)  # The first prompt is always trained on.
    if not held_out.any():
        return HoldOut(whole, None)
    return HoldOut(replace(whole, rows=whole.rows[~held_out]), replace(whole, rows=whole.rows[held_out]))
