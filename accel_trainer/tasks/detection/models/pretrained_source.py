"""What is known of a transformers detector apart from its weights. A run stores it, and then needs no download."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from accel_trainer import UsageError, from_transformers, read_json, user_path
from accel_trainer.tasks.detection.config import MODEL_SIZES, names_a_detector
from accel_trainer.tasks.detection.readers.entries import class_name, numbered_classes

SOURCE_FILE = "transformers.json"
FLAG = "--model.name"
#: For fine-tuning a model that keeps an image's shape. DETR's own 800 by 1333 would take three times as long.
FINE_TUNING_SIZE = 640


@dataclass(frozen=True)
class PretrainedSource:
    config: dict[str, Any]
    #: What is taken from RGB between 0 and 1, and what that is divided by.
    mean: list[float]
    std: list[float]
    #: The most that the sides of an image may be. Without a shorter one, images are stretched to a square.
    longer_side: int
    shorter_side: int | None

    @property
    def classes(self) -> list[str]:
        by_id = {int(number): class_name(name) for number, name in self.config["id2label"].items()}
        return numbered_classes(len(by_id), by_id, FLAG)

    @property
    def fine_tuning_size(self) -> int:
        return self.longer_side if self.shorter_side is None else FINE_TUNING_SIZE

    @classmethod
    def fetch(cls, name: str) -> Self:
        """Read a model's config and processor. Its code is never run, so only transformers' own families are taken."""
        location = locate(name)
        if not Path(location).exists() and "/" not in name:
            raise UsageError(
                f"{FLAG} {name}: expected {', '.join(MODEL_SIZES)}, a transformers detector's hub name or folder, or "
                "module:factory. A timm model goes in --model.backbone."
            )
        with from_transformers(FLAG, name, "detection") as transformers:
            config, _ = transformers.PreTrainedConfig.get_config_dict(location)
            if config.get("model_type") not in transformers.CONFIG_MAPPING or not names_a_detector(config):
                raise UsageError(
                    f"{FLAG} {name} is none of transformers' own object detectors. "
                    "A timm model goes in --model.backbone."
                )
            whole = transformers.AutoConfig.from_pretrained(location, trust_remote_code=False)
            processor = transformers.AutoImageProcessor.from_pretrained(location, trust_remote_code=False)
        size = processor.size
        longer_side = size.get("longest_edge") or size.get("max_height") or size.get("height")
        shorter_side = size.get("shortest_edge") or size.get("max_width")
        if size.get("height") != size.get("width") or not (longer_side or shorter_side):
            raise UsageError(f"{FLAG} {name}: its processor's size is neither a square nor a limit on the sides.")
        return cls(
            config=json.loads(whole.to_json_string(use_diff=False)),
            mean=list(processor.image_mean) if processor.do_normalize else [0.0] * 3,
            std=list(processor.image_std) if processor.do_normalize else [1.0] * 3,
            longer_side=longer_side or 2 * shorter_side,
            shorter_side=shorter_side,
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / SOURCE_FILE).exists():
            raise UsageError(f"{folder} does not hold a transformers detector. Leave out {FLAG}, to use its own model.")
        return cls(**read_json(folder / SOURCE_FILE))

    def files(self) -> dict[str, bytes]:
        return {SOURCE_FILE: json.dumps(asdict(self), indent=2).encode()}


def locate(name: str) -> str:
    folder = user_path(name)
    return str(folder) if folder.exists() else name
