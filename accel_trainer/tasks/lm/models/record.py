"""transformers.json: what a run decided about its transformers model, so that later commands decide the same."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from accel_trainer import read_json
from accel_trainer.tasks.lm.models.frozen import Held

RECORD_FILE = "transformers.json"


@dataclass(frozen=True)
class Record:
    """A run that was stored before a field existed gets its default, which leaves that run's model as it was."""

    #: Under LoRA it is the base model's, without the rows for new tokens.
    config: dict[str, Any] = field(default_factory=dict)
    #: Its makers' settings for generating.
    generation: dict[str, Any] = field(default_factory=dict)
    #: Under LoRA, the digest of the frozen weights.
    base: str | None = None
    #: --model.name and --model.revision, and the hub commit that they stood for.
    name: str | None = None
    revision: str | None = None
    commit: str | None = None
    #: Whether the first stage began from that model's weights.
    pretrained: bool | None = None
    #: The type in which the pretrained weights came, as torch names it.
    dtype: str | None = None
    #: The rows of the embedding, in a pretrained model.
    token_limit: int | None = None
    #: The tokens from this one on are not the pretrained model's.
    first_new_token: int | None = None
    #: Under LoRA, the tokens whose rows train.
    learnt_tokens: list[int] = field(default_factory=list)
    #: Under LoRA, how the frozen weights are held.
    held: Held = "fp32"

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored = read_json(folder / RECORD_FILE)
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})

    @property
    def end_tokens(self) -> list[int]:
        """Those at which the model's makers end generation."""
        ends = self.generation.get("eos_token_id")
        if ends is None:
            return []
        return ends if isinstance(ends, list) else [ends]

    def files(self) -> dict[str, bytes]:
        return {RECORD_FILE: json.dumps(asdict(self), indent=2).encode()}
