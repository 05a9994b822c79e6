"""Loading from transformers: quietly, and with its errors as messages."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accel_trainer.errors import RunError, UsageError, require_extra
from accel_trainer.io.retry import read_error


def import_transformers(needed_for: str, extra: str = "lm") -> Any:
    require_extra(needed_for, extra, "transformers")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers


@contextmanager
def from_transformers(flag: str, name: object, extra: str = "lm") -> Iterator[Any]:
    """Gives the transformers module, and turns what goes wrong into a message about `flag` and its value."""
    transformers = import_transformers(f"{flag} {name}", extra)
    try:
        yield transformers
    except RunError:
        raise
    except Exception as error:  # Each loader and the hub's client have errors of their own.
        if "trust_remote_code" in str(error):
            raise UsageError(f"{flag} {name} comes with code of its own. If you trust it, add --trust-code.") from None
        reason = " ".join(str(error).split())[:300]
        is_local = Path(str(name)).exists()
        problem = "cannot be loaded" if is_local else "does not exist here, and cannot be loaded from the hub"
        raise read_error(error, f"{flag} {name} {problem}: {reason}") from None
