"""The detector's files of earlier formats, as format 2 has them."""

from typing import Any


def migrated_classes(stored: dict[str, Any]) -> dict[str, Any]:
    """Bring classes.json up to date. At first there was one way to split, and no crop was chosen."""
    return {"split_by": "count", "crop": None, **stored}
