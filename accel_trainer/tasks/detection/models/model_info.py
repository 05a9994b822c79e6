"""What must be known of a detector, beside its weights, to use it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from accel_trainer import UsageError, read_json
from accel_trainer.tasks.detection.migrate import migrated_classes

CLASSES_FILE = "classes.json"


@dataclass(frozen=True)
class ModelInfo:
    category_ids: dict[str, int]  # The model's classes in order, each with its id in the data's own files.
    image_size: int  # Pixels along the longer side.
    split_by: Literal["content", "count"] = "content"  # As the run began.
    crop: int | None = None  # The side of the training crops.

    @property
    def classes(self) -> list[str]:
        return list(self.category_ids)

    @classmethod
    def read(cls, folder: Path) -> "ModelInfo":
        match migrated_classes(read_json(folder / CLASSES_FILE), folder):
            case {
                "classes": list(names),
                "category_ids": list(ids),
                "size": int(size),
                "split_by": "content" | "count" as split_by,
                "crop": int() | None as crop,
            }:
                return cls(dict(zip(names, ids, strict=True)), size, split_by, crop)
            case _:
                raise UsageError(f"{folder / CLASSES_FILE} is not a detector's list of classes.")

    def as_dict(self) -> dict[str, Any]:
        return {"classes": self.classes, "category_ids": list(self.category_ids.values()), "size": self.image_size}

    def files(self) -> dict[str, bytes]:
        stored = self.as_dict() | {"split_by": self.split_by, "crop": self.crop}
        return {CLASSES_FILE: json.dumps(stored, indent=2).encode()}
