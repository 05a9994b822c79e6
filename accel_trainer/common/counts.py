"""What is agreed on counts.csv, which the detection recipe writes and the traffic recipe reads."""

import re

#: Beside counts.csv: for each row that has video for only a part of its time, that share. Forecasts take it as a gap.
PARTIAL_ROWS_FILE = "partial_rows.json"
DIRECTIONS = ("rightward", "leftward", "downward", "upward")

_NAME = re.compile(rf"[^/]+/({'|'.join(DIRECTIONS)})/.+")


def count_column(line: str, direction: str, class_name: str) -> str:
    return f"{line}/{direction}/{class_name}"


def is_a_count_column(name: str) -> bool:
    """Such a column is a sensor whatever its words, and each of its zeros is real. A gap in it is an empty cell."""
    return _NAME.search(name) is not None
