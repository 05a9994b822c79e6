"""The run's data before it has a tokenizer: each corpus's sources by split, and how their rows are read."""

import itertools
import json
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from accel_trainer import RunMode, Split, UsageError, built_once, read_json
from accel_trainer.common.splits import as_keys, families, held_out
from accel_trainer.tasks.lm.config import TextConfig
from accel_trainer.tasks.lm.data.token_cache import CACHE_VERSION
from accel_trainer.tasks.lm.readers.fields import DOCUMENTS, Kind, RowNotes, can_be_read, find_key, named_by_flags
from accel_trainer.tasks.lm.readers.prompts import as_prompts
from accel_trainer.tasks.lm.readers.records import LARGEST_FAMILY, RowKeys, keys_of
from accel_trainer.tasks.lm.readers.row_format import AskedObjective, RowFormat, first_row
from accel_trainer.tasks.lm.readers.rows import Row, Selection, Source, no_progress, show_progress
from accel_trainer.tasks.lm.readers.sources import open_sources
from accel_trainer.tasks.lm.tokenizers.tokenizer import characters_in

log = logging.getLogger(__name__)

VAL_FRACTION = 0.1
FIELD_FLAGS = ("text_field", "prompt_field", "response_field", "messages_field")
FILES_TRIED = 64  # Of a stream, for a chat in their first row.
STREAM_HEAD_CHARACTERS = 2**23  # A stream's validation rows are a share of so much of its beginning.

Sources = dict[Split, Source]


@dataclass
class Corpus:
    name: str  # Empty unless it is one of a mix.
    sources: Sources
    row_formats: dict[Split, RowFormat]
    val_fraction: float
    splits_by_content: bool
    weight: float = 1.0

    @property
    def kind(self) -> Kind:
        """The kind of the first split's rows."""
        return next(iter(self.row_formats.values())).fields.kind

    @cached_property
    def stream_head(self) -> list[Row]:
        """The rows near the start of a training stream that are its validation data."""
        if "val" in self.sources:
            return []
        read_first_shard = self.sources["train"].shards[0]
        head: list[Row] = []
        characters = 0
        for where, row in read_first_shard(no_progress):
            head.append((where, row))
            characters += len(str(row))
            if characters >= STREAM_HEAD_CHARACTERS:
                break
        if self._holds_out_by_content and self.val_fraction:
            own, family = map(as_keys, zip(*map(self.keys_of, head), strict=True))
            return list(itertools.compress(head, held_out(families(own, family, LARGEST_FAMILY), self.val_fraction)))
        count = min(len(head) - 1, math.ceil(self.val_fraction * len(head)))
        return head[:count]

    @property
    def _holds_out_by_content(self) -> bool:
        return self.splits_by_content and not self.sources["train"].is_text

    @property
    def rows_skipped(self) -> int:
        """How many rows at the start of a training stream are skipped, for being its validation data."""
        return 0 if self._holds_out_by_content else len(self.stream_head)

    def rows_after_the_head(self) -> Iterator[Row]:
        """The rows of a training stream that are not its validation data."""
        places = {where for where, _ in self.stream_head} if self._holds_out_by_content else set()
        rows = itertools.islice(self.sources["train"].rows(), self.rows_skipped, None)
        return (row for row in rows if row[0] not in places)

    def keys_of(self, row: Row) -> RowKeys:
        """The keys of a row of the training data."""
        return keys_of(self.row_formats["train"].read(*row, RowNotes()))

    def has_chats(self, split: Split, stream: bool) -> bool:
        """Whether any row of the split is a chat. A stream is judged by the first row of each file."""
        row_format = self.row_formats[split]
        if not row_format.fields.keeps_rows_whole:
            return False
        if stream:
            return row_format.has_chats(self.sources[split].first_rows(FILES_TRIED))
        return self._found_once("has-chats", split, row_format.has_chats)

    def characters(self, split: Split) -> str:
        """The characters that occur in the split, each once."""
        return self._found_once("characters", split, lambda rows: characters_in(self.row_formats[split].texts(rows)))

    def _found_once(self, name: str, split: Split, find: Callable[[Iterator[Row]], Any]) -> Any:
        """What `find` makes of the split's rows, which is kept in the cache as JSON."""
        source = self.sources[split]

        def build(folder: Path) -> None:
            with show_progress(source, "Reading") as advance:
                (folder / "found.json").write_text(json.dumps(find(source.rows(advance))))

        folder = built_once(name, (CACHE_VERSION, source.key, self.row_formats[split]), build)
        return json.loads((folder / "found.json").read_text())


@dataclass(frozen=True)
class Opener:
    """Finds the corpora that the flags and the run's mode ask for."""

    config: TextConfig
    mode: RunMode
    objective: AskedObjective
    commits: Mapping[str, str] = field(default_factory=dict)  # Those that a stored run began with, by the set's name.
    has_documents: bool = False  # Whether a stored run settled on its rows' text, whatever else they have.
    needs_all_named: bool = False  # See `Selection`.

    def corpora(self) -> list[Corpus]:
        config = self.config
        if self.mode.other_data is not None:
            return [self._corpus("", self._other_sources(self.mode.other_data))]
        if config.mix:
            return self._mix()
        sources = self._own_sources() | self._held_out_sources
        return [self._corpus("", sources)] if sources else []

    def _mix(self) -> list[Corpus]:
        """--data.val-path and --data.test-path are scored beside the corpora's own splits."""
        corpora: list[Corpus] = []
        for path, weight in self.config.weights.items():
            sources = self._training_sources(path, "--data.mix", replace(self._selection(), required=False))
            corpora.append(self._corpus(_short_name(path, corpora), sources, weight))
        for split, source in self._held_out_sources.items():
            corpora.append(self._corpus(_short_name(source.name, corpora), {split: source}))
        return corpora

    def _own_sources(self) -> Sources:
        config = self.config
        is_pretrained_alone = self.mode.stored is None and config.path is None
        if not self.mode.training and (is_pretrained_alone or (config.val_path and config.test_path)):
            return {}
        try:
            return self._training_sources(config.path, "--data.path", self._selection())
        except UsageError as error:
            if self.mode.training or config.val_path is None:
                raise
            log.warning("If the training data had a test split, it is not scored: %s", error)
            return {}

    def _training_sources(self, path: str | None, flag: str, selection: Selection) -> Sources:
        held_out_files = frozenset(file for source in self._held_out_sources.values() for file in source.files)
        sources = self._open(path, flag, replace(selection, held_out_files=held_out_files))
        if "train" not in sources:
            raise UsageError(f"{flag} {path} has no training split. Choose one with --data.split.")
        return sources

    @cached_property
    def _held_out_sources(self) -> Sources:
        config = self.config
        sources: Sources = {}
        asked: dict[Split, tuple[str | None, str | None]] = {
            "val": (config.val_path, config.val_split),
            "test": (config.test_path, config.test_split),
        }
        for split, (path, part) in asked.items():
            if path is None:
                continue
            flag = f"--data.{split}-path"
            revision = config.revision if path == config.path else None
            found = self._open(path, flag, Selection({split: part} if part else {}, revision=revision))
            if len(found) == 1 and not part:  # Whatever that is named.
                found = {split: next(iter(found.values()))}
            if split not in found and "train" not in found:
                raise UsageError(f"{flag} {path} has no such split. Choose one with --data.{split}-split.")
            sources[split] = found.get(split) or found["train"]
        return sources

    def _other_sources(self, path: str) -> Sources:
        """All that is at `path` is validation, unless it has splits of its own. The run's flags were for other data."""
        selection = replace(self._selection(), required=False)
        if self.mode.stored is not None and path != self.config.path:
            selection = replace(selection, revision=None)
        sources = self._open(path, "--data.path", selection)
        if list(sources) == ["train"]:
            return {"val": sources["train"]}
        return {split: source for split, source in sources.items() if split != "train"}

    def _selection(self) -> Selection:
        """A split that has a path of its own is not looked for in --data.path."""
        config = self.config
        parts: dict[Split, str | None] = {
            "train": config.split,
            "val": None if config.val_path else config.val_split,
            "test": None if config.test_path else config.test_split,
        }
        return Selection({split: part for split, part in parts.items() if part}, revision=config.revision)

    def _open(self, path: str | None, flag: str, selection: Selection) -> Sources:
        revision = self.commits.get(path or "", selection.revision)
        selection = replace(selection, revision=revision, needs_all_named=self.needs_all_named)
        return open_sources(path, flag, self.config, selection)

    def _corpus(self, name: str, sources: Sources, weight: float = 1.0) -> Corpus:
        if not self.mode.training and "val" in sources:  # Otherwise the end of the training data is scored.
            sources.pop("train", None)
        if self.objective == "grpo":
            sources = {split: as_prompts(source) for split, source in sources.items()}
        row_formats = {split: self._row_format_of(source) for split, source in sources.items()}
        fraction = VAL_FRACTION if self.config.val_fraction is None else self.config.val_fraction
        return Corpus(name, sources, row_formats, fraction, self.config.split_by == "content", weight)

    def _row_format_of(self, source: Source) -> RowFormat:
        """Other data, a later stage's, and the corpora of a mix need not have the fields that the flags name."""
        config = self.config
        may_have_other_fields = bool(config.mix) or self.mode.stored is not None or self.mode.other_data is not None
        if may_have_other_fields and self.objective in ("grpo", "distill"):
            config = self._without_absent_fields(first_row(source)[1])
        named = named_by_flags(config)
        if self.has_documents and named is None:
            _, row = first_row(source)
            if isinstance(row, Mapping) and DOCUMENTS.are_in(row):
                return RowFormat(DOCUMENTS, objective="sft" if self.objective == "distill" else self.objective)
        if named is not None and may_have_other_fields:
            _, row = first_row(source)
            if not isinstance(row, Mapping) or (not named.are_in(row) and can_be_read(config, row)):
                config = TextConfig()
        return RowFormat.of(source, config, self.objective)

    def _without_absent_fields(self, row: Any) -> TextConfig:
        """The settings without the fields that the row lacks, but for those that a new stage has named itself."""
        names = {flag: getattr(self.config, flag) for flag in FIELD_FLAGS}
        if self.mode.stored is not None and self.mode.is_a_new_run and not self.config.mix:
            earlier = read_json(self.mode.stored / "config.json")["data"]
            names = {flag: name for flag, name in names.items() if name == earlier.get(flag)}
        absent = [
            flag for flag, name in names.items() if name and not (isinstance(row, Mapping) and find_key(row, name))
        ]
        return replace(self.config, **dict.fromkeys(absent))  # type: ignore[arg-type]


def _short_name(path: str, earlier: list[Corpus]) -> str:
    """A corpus's name in metrics: the file's, without suffixes, and numbered if another corpus has it."""
    words = [re.sub(r"\W+", "_", part.partition(".")[0]).strip("_") for part in Path(path).parts]
    name = next((word for word in reversed(words) if word), "data")
    return f"{name}_{len(earlier) + 1}" if any(corpus.name == name for corpus in earlier) else name
