"""The forecaster's files of earlier formats, as format 2 has them."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from accel_trainer import read_json
from accel_trainer.tasks.traffic.data.features import Features


def migrated_network(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """network.json. At first every model was as published, no number was taken for a gap, and a flag judged zeros."""
    if "zeros_are_gaps" not in stored:
        zeros_are_gaps = read_json(folder / "config.json")["data"]["zero_is_missing"]
        stored = {**stored, "zeros_are_gaps": zeros_are_gaps, "with_real_zeros": [], "trained_spans": []}
        stored["passes_on_zeros"] = not zeros_are_gaps  # Which was the default, and so nobody's choice.
    return {"design": asdict(Features()), "codes": [], **stored}
