"""The forecaster's files of earlier formats, as format 2 has them."""

from typing import Any

from accel_trainer.tasks.traffic.design import Design


def migrated_network(stored: dict[str, Any]) -> dict[str, Any]:
    """network.json. At first every model was as published, and no number was taken for a gap."""
    return {"design": Design().as_json(), "codes": [], **stored}
