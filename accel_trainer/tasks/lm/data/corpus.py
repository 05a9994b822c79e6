"""The run's data before it has a tokenizer: its sources by split, and the fields that are read from them."""

import json
import math
from functools import cached_property
from pathlib import Path

from accel_trainer import RunMode, Split, built_once
from accel_trainer.tasks.lm.config import TextConfig
from accel_trainer.tasks.lm.data.fields import Fields, Kind, choose_fields
from accel_trainer.tasks.lm.data.files import no_progress
from accel_trainer.tasks.lm.data.progress import show_progress
from accel_trainer.tasks.lm.data.rows import Row
from accel_trainer.tasks.lm.data.sources import Source, open_sources
from accel_trainer.tasks.lm.tokenizers.tokenizer import characters_in

VAL_FRACTION = 0.1
STREAM_HEAD_CHARACTERS = 2**23  # A stream's validation rows are a share of so much of its beginning.


class Corpus:
    def __init__(self, config: TextConfig, mode: RunMode) -> None:
        self.config = config
        self.mode = mode
        self.val_fraction = VAL_FRACTION if config.val_fraction is None else config.val_fraction
        self.sources = self._own_sources() if mode.other_data is None else self._other_sources(mode.other_data)
        self.fields = {split: self._fields_of(source) for split, source in self.sources.items()}

    @property
    def kind(self) -> Kind:
        """That of the first split, which is the training split if that is read."""
        return next(iter(self.fields.values())).kind

    @cached_property
    def stream_head(self) -> list[Row]:
        """The rows at the start of a training stream that are its validation data."""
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
        count = min(len(head) - 1, math.ceil(self.val_fraction * len(head)))
        return head[:count]

    def characters(self, split: Split) -> str:
        """Those that occur in the split, each once."""
        source = self.sources[split]
        fields = self.fields[split]

        def build(folder: Path) -> None:
            with show_progress(source, "Reading") as advance:
                found = characters_in(fields.texts(source.rows(advance)))
            (folder / "found.json").write_text(json.dumps(found))

        folder = built_once("characters", (source.key, fields), build)
        return json.loads((folder / "found.json").read_text())

    def _own_sources(self) -> dict[Split, Source]:
        config = self.config
        sources: dict[Split, Source] = {}
        if self.mode.training or config.val_path is None:
            sources = open_sources(config.path, "--data.path", config)
        paths: dict[Split, str | None] = {"val": config.val_path, "test": config.test_path}
        for split, path in paths.items():
            if path is not None:
                found = open_sources(path, f"--data.{split}-path", config)
                sources[split] = found.get(split, found["train"])
        if not self.mode.training and "val" in sources:  # Otherwise the end of the training data is scored.
            sources.pop("train", None)
        return sources

    def _other_sources(self, path: str) -> dict[Split, Source]:
        """All that is at `path` is validation, unless it has splits of its own."""
        sources = open_sources(path, "--data.path", self.config)
        if len(sources) == 1:
            return {"val": sources["train"]}
        if not self.mode.training:
            del sources["train"]
        return sources

    def _fields_of(self, source: Source) -> Fields:
        if self.mode.other_data is not None and source.is_text:
            # Any model can be scored on plain text, whichever fields it was trained on.
            return choose_fields(source, TextConfig())
        return choose_fields(source, self.config)
