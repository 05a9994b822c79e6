"""What the model reads, each part worked out when it is first needed: corpora, tokenizer, form, context, data sets."""

import copy
import json
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from functools import cached_property, partial
from typing import Any, NamedTuple, get_args

from accel_trainer import SPLITS, RunMode, UsageError, read_json
from accel_trainer.common.splits import TrainedOn, must_keep_earlier_split
from accel_trainer.tasks.lm.config import DEFAULT_SEPARATOR, LanguageModelConfig
from accel_trainer.tasks.lm.data.corpus import Corpus, Opener
from accel_trainer.tasks.lm.data.examples import Encoder
from accel_trainer.tasks.lm.data.packing import Packer
from accel_trainer.tasks.lm.data.prompt_format import PromptFormat, StoredFormat, Style
from accel_trainer.tasks.lm.data.prompt_rows import PromptEncoder
from accel_trainer.tasks.lm.data.report import DataReport, percentiles
from accel_trainer.tasks.lm.data.splits import (
    NewEncoder,
    Part,
    Splits,
    add_to_record,
    make_splits,
    tokenise,
    without_what_is_scored,
    without_what_was_trained_on,
)
from accel_trainer.tasks.lm.models.adapter import LONG_CONTEXT, ModelAdapter
from accel_trainer.tasks.lm.readers.fields import WHOLE_ROWS, Kind
from accel_trainer.tasks.lm.readers.row_format import AskedObjective, RowFormat
from accel_trainer.tasks.lm.tokenizers.subwords import as_subwords, load_tokenizer
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer
from accel_trainer.tasks.lm.tokenizers.vocabulary import new_tokenizer, with_characters_of, with_flags

log = logging.getLogger(__name__)

TEXT_COLUMNS_FILE = "text_columns.json"
USUAL_LONGEST_CONTEXT = 4096
LONGEST_WITHOUT_A_LIMIT = 32768
CONTEXT_MULTIPLE = 256


class _Reading(NamedTuple):
    parts: list[Part]
    new_encoder: NewEncoder


class Inputs:
    def __init__(self, config: LanguageModelConfig, mode: RunMode, adapter: Callable[["Inputs"], ModelAdapter]) -> None:
        """The adapter is made here, since each needs the other: it knows the model's limits, and is built to suit."""
        self.config = config
        self.mode = mode
        if mode.training:
            config.check_for_training()
        self.adapter = adapter(self)
        #: The adapters of all models that are given the batches. A teacher's joins when it is built.
        self.adapters = [self.adapter]

    # What is stored

    @cached_property
    def earlier_tokenizer(self) -> Tokenizer | None:
        """The tokenizer of the weights that the task starts from."""
        return None if self.mode.stored is None else load_tokenizer(self.mode.stored, self.config.trust_code)

    @cached_property
    def _earlier(self) -> StoredFormat | None:
        return None if self.mode.stored is None else StoredFormat.read(self.mode.stored)

    @property
    def _settled(self) -> StoredFormat | None:
        """The format that this very run began with. A new stage decides for itself."""
        return None if self.mode.is_a_new_run else self._earlier

    def stored_format(self) -> StoredFormat:
        sources = [source for corpus in self.corpora for source in corpus.sources.values()]
        commits = {source.name.partition(" [")[0]: source.commit for source in sources if source.commit}
        opener = self._opener
        return StoredFormat(
            self._style, self.context, self._cut_at, commits, opener.config.split_by, opener.needs_all_named
        )

    @cached_property
    def records(self) -> dict[str, bytes]:
        """The files that say what the weights were trained on. Of a stream, nothing is known."""
        record = before = TrainedOn.before(self.mode)
        for part in self._parts:
            if part.split == "train" and not part.is_sample:
                record = add_to_record(record, part.content)
        text_columns = {TEXT_COLUMNS_FILE: json.dumps({"names": self._text_columns}).encode()}
        return record.files_after(before) | (text_columns if self._text_columns else {})

    @cached_property
    def _text_columns(self) -> list[str]:
        """The CSV columns of prompts that are not all numbers in some file. Rewards then get texts from every file."""
        stored = None if self.mode.stored is None or self.mode.is_a_new_run else self.mode.stored / TEXT_COLUMNS_FILE
        names = set(read_json(stored)["names"] if stored is not None and stored.exists() else ())
        for part in self._reading.parts:
            names |= {name for name, is_numeric in part.content.facts.is_numeric.items() if is_numeric is False}
        return sorted(names)

    def _with_agreed_columns(self, part: Part) -> Part:
        facts = part.content.facts
        is_numeric = {name: found and name not in self._text_columns for name, found in facts.is_numeric.items()}
        if (numeric := [name for name in is_numeric if is_numeric[name]]) and not part.is_held_out:
            log.info("%s: rewards get these columns as numbers: %s.", part.source.name, ", ".join(numeric))
        return replace(part, content=replace(part.content, facts=replace(facts, is_numeric=is_numeric)))

    # The rows

    @cached_property
    def corpora(self) -> list[Corpus]:
        corpora = self._opener.corpora()
        kinds = {row_format.fields.kind for corpus in corpora for row_format in corpus.row_formats.values()}
        if "preferences" in kinds or self._opener.objective == "dpo":
            for corpus in corpora:
                _require_preferences(corpus)
        if "preferences" in kinds and self.config.data.stream:
            raise UsageError("DPO scores every pair before it begins, so it cannot go with --data.stream.")
        if "prompts" in kinds:
            self._check_prompts(corpora)
        return corpora

    def _check_prompts(self, corpora: list[Corpus]) -> None:
        if self.config.data.stream:
            raise UsageError("Prompts are not read as a stream. Leave out --data.stream.")
        for split in SPLITS:
            kinds = {corpus.row_formats[split].fields.kind for corpus in corpora if split in corpus.row_formats}
            if "prompts" in kinds and len(kinds) > 1:
                raise UsageError("--data.mix has prompts alone and rows with replies. Give them to separate stages.")

    @cached_property
    def _opener(self) -> Opener:
        config = self.config
        settled = self._settled
        # An objective of the user's own reads rows as SFT does.
        objective: AskedObjective = config.objective if config.objective in get_args(AskedObjective) else "sft"
        if must_keep_earlier_split(self.mode, config.data.path, config.data.mix):
            return Opener(replace(config.data, split_by="position"), self.mode, objective, needs_all_named=True)
        if settled is None or self.mode.other_data is not None:
            return Opener(config.data, self.mode, objective)
        settled_on_sft = config.objective == "auto" and settled.style.kind != "preferences"
        return Opener(
            replace(config.data, split_by=settled.split_by),
            self.mode,
            objective="sft" if settled_on_sft else objective,
            commits=settled.commits,
            has_documents=settled.style.kind == "documents",
            needs_all_named=settled.needs_all_named,
        )

    @cached_property
    def data_kind(self) -> Kind:
        """The kind of the data that is read. Where none is, as in `predict`, that of the run."""
        if self._settled is not None and self.mode.other_data is None:
            return self._settled.style.kind
        kinds = [corpus.kind for corpus in self.corpora]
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
        if self.mode.is_a_new_run:
            tokenizer = with_characters_of(self.corpora, tokenizer, config.data)
        return tokenizer

    @cached_property
    def form(self) -> PromptFormat:
        return PromptFormat(self._style, self.tokenizer, self.config.data.separator)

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
        whole = [part for part in self._reading.parts if part.row_format.fields.keeps_rows_whole]
        inputs = max(length - 1 for part in whole for length, _ in part.content.facts.lengths)
        return min(self._cut_at, max(LONG_CONTEXT, math.ceil(inputs / CONTEXT_MULTIPLE) * CONTEXT_MULTIPLE))

    @cached_property
    def _fixed_context(self) -> int | None:
        """The context, or None if it follows from the lengths of the examples."""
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
            return self._length_for_most_examples()
        if self._settled is not None and self.config.data.context is None and self.mode.other_data is None:
            return self._settled.cut_at  # So that the cache is found again.
        return None

    def _length_for_most_examples(self) -> int:
        """A few outliers are cut, since the longest example decides how much memory a run needs."""
        limit = self.adapter.max_positions() or LONGEST_WITHOUT_A_LIMIT
        usual = min(USUAL_LONGEST_CONTEXT, limit)
        if self.config.data.stream or usual == limit:
            return usual
        parts = [part for part in self._read(limit).parts if part.row_format.fields.keeps_rows_whole]
        lengths = [percentiles(part) for part in parts if part.content.facts.lengths]
        most, longest = (max((each[share] - 1 for each in lengths), default=0) for share in (99, 100))
        enough = max(usual, math.ceil(most / CONTEXT_MULTIPLE) * CONTEXT_MULTIPLE)
        return limit if longest <= enough else min(limit, enough)  # With the limit, the rows need not be read again.

    # The data sets

    @cached_property
    def splits(self) -> Splits:
        splits = make_splits(self._parts, self._reading.new_encoder, self.packer, self.config)
        self.description.log()
        if self.mode.is_a_new_run:
            self.description.refuse_if_much_is_lost(context_was_given=self.config.data.context is not None)
        return splits

    @cached_property
    def description(self) -> DataReport:
        return DataReport(self._parts, self.tokenizer, self.packer, self.adapter.max_positions())

    @property
    def trained_markers(self) -> set[int]:
        training = [part for part in self._reading.parts if part.split == "train"]
        return {marker for part in training for marker in part.content.facts.trained_markers}

    @cached_property
    def packer(self) -> Packer:
        fixed_shapes = self.mode.machine.wants_fixed_shapes
        return Packer(self.adapter.row_length(), self._may_pack, self.tokenizer.filler, fixed_shapes)

    def _may_pack(self) -> bool:
        return all(adapter.may_pack() for adapter in self.adapters)

    @cached_property
    def _parts(self) -> list[Part]:
        """The parts that are used. None that is scored has anything that is trained on, now or in an earlier stage."""
        parts = [part for part in self._reading.parts if part.split != "train" or self.mode.training]
        if self.config.objective == "grpo":
            parts = list(map(self._with_agreed_columns, parts))
        if self.mode.other_data is not None:
            parts = without_what_was_trained_on(parts, TrainedOn.of_weights(self.mode.stored))
            if not parts:
                raise UsageError(
                    f"The weights were trained on all of {self.mode.other_data}. Give other data to score."
                )
        elif self._opener.config.split_by == "content":
            parts = without_what_was_trained_on(without_what_is_scored(parts), TrainedOn.before(self.mode))
        return parts

    @cached_property
    def _reading(self) -> _Reading:
        self.adapter.max_positions()  # First, so that a wrong model's name is not reported as a missing tokenizer.
        return self._read(self._cut_at or self.adapter.row_length())

    def _read(self, length: int) -> _Reading:
        new_encoder = partial(self._new_encoder, length=length)
        return _Reading(tokenise(self.corpora, new_encoder, self.config.data), new_encoder)

    def _new_encoder(self, row_format: RowFormat, length: int) -> Encoder:
        if row_format.fields.kind == "prompts":
            return PromptEncoder(row_format, self.form, length, self.adapter.token_limit(), self.config)
        return Encoder(row_format, self.form, length, self.adapter.token_limit())


def _require_preferences(corpus: Corpus) -> None:
    for split, row_format in corpus.row_formats.items():
        if row_format.fields.kind != "preferences":
            raise UsageError(
                f"DPO needs chosen and rejected answers in all its data, and {corpus.sources[split].name} has none. "
                "To train on responses and chosen answers alike, give --objective sft."
            )
