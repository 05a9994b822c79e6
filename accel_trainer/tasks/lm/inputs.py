"""What the model reads, each part worked out when it is first needed: corpora, tokenizer, form, context, data sets."""

import copy
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from functools import cached_property, partial
from typing import Any, NamedTuple

from accel_trainer import RunMode, UsageError, read_json
from accel_trainer.tasks.lm.config import DEFAULT_SEPARATOR, LanguageModelConfig
from accel_trainer.tasks.lm.data.corpus import Corpus, Opener
from accel_trainer.tasks.lm.data.description import Description
from accel_trainer.tasks.lm.data.examples import Encoder
from accel_trainer.tasks.lm.data.fields import WHOLE_ROWS, Kind
from accel_trainer.tasks.lm.data.form import Form, Style
from accel_trainer.tasks.lm.data.layout import Layout
from accel_trainer.tasks.lm.data.packing import Packer
from accel_trainer.tasks.lm.data.splits import NewEncoder, Part, Splits, make_splits, tokenise
from accel_trainer.tasks.lm.data.stored_format import StoredFormat
from accel_trainer.tasks.lm.data.vocabulary import new_tokenizer, with_characters_of, with_flags
from accel_trainer.tasks.lm.models.adapter import LONG_CONTEXT, ModelAdapter
from accel_trainer.tasks.lm.tokenizers.subwords import as_subwords, load_tokenizer
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

LONGEST_DEFAULT_CONTEXT = 4096
CONTEXT_MULTIPLE = 256


class _Reading(NamedTuple):
    parts: list[Part]
    new_encoder: NewEncoder


class Inputs:
    def __init__(self, config: LanguageModelConfig, mode: RunMode, adapter: Callable[["Inputs"], ModelAdapter]) -> None:
        """The adapter is made here, since each needs the other: it knows the model's limits, and is built to suit."""
        self.config = config
        self.mode = mode
        self.adapter = adapter(self)

    # What is stored

    @property
    def resuming(self) -> bool:
        return self.mode.resuming

    @cached_property
    def earlier_tokenizer(self) -> Tokenizer | None:
        """That of the weights that the task starts from."""
        return None if self.mode.stored is None else load_tokenizer(self.mode.stored, self.config.trust_code)

    @cached_property
    def _earlier(self) -> StoredFormat | None:
        return None if self.mode.stored is None else StoredFormat.read(self.mode.stored)

    @property
    def _settled(self) -> StoredFormat | None:
        """What this very run began with. A new stage decides for itself."""
        return self._earlier if self.mode.resuming or not self.mode.training else None

    def stored_format(self) -> StoredFormat:
        sources = [source for corpus in self.corpora for source in corpus.sources.values()]
        commits = {source.name.partition(" [")[0]: source.commit for source in sources if source.commit}
        return StoredFormat(self._style, self.context, self._cut_at, commits)

    # The rows

    @cached_property
    def corpora(self) -> list[Corpus]:
        corpora = self._opener.corpora()
        kinds = {layout.fields.kind for corpus in corpora for layout in corpus.layouts.values()}
        if kinds - {"preferences"} and ("preferences" in kinds or self._opener.objective == "dpo"):
            others = [corpus.sources[split].name for corpus in corpora for split in _without_preferences(corpus)]
            raise UsageError(
                f"DPO needs chosen and rejected answers in all its data, and {others[0]} has none. "
                "To train on responses and chosen answers alike, give --objective sft."
            )
        if "preferences" in kinds and self.config.data.stream:
            raise UsageError("DPO scores every pair before it begins, so it cannot go with --data.stream.")
        return corpora

    @cached_property
    def _opener(self) -> Opener:
        config = self.config
        opener = Opener(config.data, self.mode, config.objective)
        settled = self._settled
        if settled is None or self.mode.other_data is not None:
            return opener
        opener = replace(opener, commits=settled.commits, has_documents=settled.style.kind == "documents")
        if config.objective == "auto" and settled.style.kind != "preferences":
            opener = replace(opener, objective="sft")
        return opener

    @cached_property
    def data_kind(self) -> Kind:
        """That of the data that is read. Where none is, as in `predict`, that of the run."""
        if self._settled is not None and self.mode.other_data is None:
            return self._settled.style.kind
        kinds = [next(iter(corpus.layouts.values())).fields.kind for corpus in self.corpora]
        if not kinds:
            return "chats" if self._bare_tokenizer.has_template else "text"
        return next((kind for kind in kinds if kind in WHOLE_ROWS), kinds[0])

    # Tokens, and the form of an example

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self._bare_tokenizer
        if self._style.takes_chats:
            tokenizer.prepare_for_chats(self._style.day)
        return tokenizer

    @cached_property
    def _bare_tokenizer(self) -> Tokenizer:
        config = self.config
        stored = self.mode.stored
        tokenizer = self.earlier_tokenizer or new_tokenizer(config, self.corpora, self.adapter.tokenizer_name())
        stored_template = None if stored is None else read_json(stored / "config.json")["data"].get("chat_template")
        tokenizer = with_flags(tokenizer, config, keep_template=stored_template == config.data.chat_template)
        if self.mode.training and not self.mode.resuming:
            tokenizer = with_characters_of(self.corpora, tokenizer, config.data)
        return tokenizer

    @cached_property
    def form(self) -> Form:
        return Form(self._style, self.tokenizer, self.config.data.separator)

    @cached_property
    def _style(self) -> Style:
        settled = self._settled
        if settled is not None and self.mode.other_data is None:
            return settled.style
        # Finding out means reading the rows, so it is done only where it decides something.
        has_chats = not self._pairs_are_chats(has_chats=False) and any(
            corpus.has_chats(split, self.config.data.stream) for corpus in self.corpora for split in corpus.sources
        )
        pairs_as_chats = self._pairs_are_chats(has_chats)
        takes_chats = self.data_kind in WHOLE_ROWS and (has_chats or pairs_as_chats)
        return Style(self.data_kind, takes_chats, pairs_as_chats, settled.style.day if settled else date.today())

    def _pairs_are_chats(self, has_chats: bool) -> bool:
        data = self.config.data
        if data.chat_template != "auto":
            return data.chat_template != "none"
        if data.separator != DEFAULT_SEPARATOR:
            return False
        if self._earlier is not None and self._earlier.style.kind in WHOLE_ROWS and not has_chats:
            return self._earlier.style.pairs_as_chats  # The form that these weights know.
        return has_chats or self._bare_tokenizer.has_template

    def exported_tokenizer(self) -> Any:
        exported = as_subwords(self.tokenizer).inner
        if self.data_kind in WHOLE_ROWS and not self._style.takes_chats:
            exported = copy.deepcopy(exported)
            exported.chat_template = self.form.template_of_pairs()
        return exported

    # The context

    @cached_property
    def context(self) -> int:
        if self._fixed_context is not None:
            return self._fixed_context
        assert self._cut_at is not None
        if self.config.data.stream or not self.corpora:  # The longest example is not known.
            return self._cut_at
        whole = [part for part in self._reading.parts if part.layout.fields.keeps_rows_whole]
        inputs = max(length - 1 for part in whole for length, _ in part.content.facts.lengths)
        return min(self._cut_at, max(LONG_CONTEXT, math.ceil(inputs / CONTEXT_MULTIPLE) * CONTEXT_MULTIPLE))

    @cached_property
    def _fixed_context(self) -> int | None:
        """None if it follows from the lengths of the examples."""
        model = self.config.model
        asked = self.config.data.context
        limit = self.adapter.max_positions()
        if asked is not None and limit is not None and asked > limit:
            raise UsageError(f"--data.context {asked} is more than the {limit} positions of {model.name}.")
        if asked is not None:
            return asked
        suits_any_length = model.kind == "transformers" and self.data_kind in WHOLE_ROWS
        if self._settled is not None and (self.mode.other_data is None or not suits_any_length):
            return self._settled.context
        if self.data_kind not in WHOLE_ROWS:
            return min(self.adapter.text_context, limit or self.adapter.text_context)
        return LONG_CONTEXT if model.kind == "own" else None  # Its weights may have that shape, in a later stage too.

    @cached_property
    def _cut_at(self) -> int | None:
        """The longest that the context could have become, if it follows from the examples or once did."""
        if self._fixed_context is None:
            return min(LONGEST_DEFAULT_CONTEXT, self.adapter.max_positions() or LONGEST_DEFAULT_CONTEXT)
        if self._settled is not None and self.config.data.context is None and self.mode.other_data is None:
            return self._settled.cut_at  # So that the cache is found again.
        return None

    # The data sets

    @cached_property
    def splits(self) -> Splits:
        splits = make_splits(self._used(self._reading.parts), self._reading.new_encoder, self._packer, self.config)
        self.description.log()
        self._warn_of_another_separator()
        return splits

    def _warn_of_another_separator(self) -> None:
        is_a_new_stage = self.mode.stored is not None and self._settled is None
        if not is_a_new_stage or self.data_kind not in WHOLE_ROWS:
            return
        assert self.mode.stored is not None
        before = read_json(self.mode.stored / "config.json")["data"]["separator"]
        if before not in (self.config.data.separator, DEFAULT_SEPARATOR):
            log.warning("The earlier stage had --data.separator %r. Give it again to keep that form.", before)

    @cached_property
    def description(self) -> Description:
        return Description(self._used(self._reading.parts), self.tokenizer, self._packer, self.adapter.max_positions())

    @property
    def trained_markers(self) -> set[int]:
        training = [part for part in self._reading.parts if part.split == "train"]
        return {marker for part in training for marker in part.content.facts.trained_markers}

    @cached_property
    def _packer(self) -> Packer:
        fixed_shapes = self.mode.machine.wants_fixed_shapes
        return Packer(self.adapter.row_length(), self.adapter.may_pack, self.tokenizer.filler, fixed_shapes)

    def _used(self, parts: list[Part]) -> list[Part]:
        return [part for part in parts if part.split != "train" or self.mode.training]

    @cached_property
    def _reading(self) -> _Reading:
        self.adapter.max_positions()  # First, so that a wrong model's name is not reported as a missing tokenizer.
        length = self._cut_at or self.adapter.row_length()
        new_encoder: Callable[[Layout], Encoder] = partial(
            Encoder, form=self.form, length=length, token_limit=self.adapter.token_limit()
        )
        return _Reading(tokenise(self.corpora, new_encoder, self.config.data), new_encoder)


def _without_preferences(corpus: Corpus) -> list[Any]:
    return [split for split, layout in corpus.layouts.items() if layout.fields.kind != "preferences"]
