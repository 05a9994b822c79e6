"""Reading a text file or a folder of them."""

import inspect
import logging
import unicodedata
from pathlib import Path

from accel_trainer import BinaryFileError, UsageError, read_text, walk

log = logging.getLogger(__name__)

MAX_CORPUS_BYTES = 2**30


def read_corpus(path: str, flag: str, encoding: str | None) -> str:
    """A folder's files are joined in the order of their paths. Hidden and binary files are left out."""
    root = Path(path).expanduser()
    if not path or not root.exists():
        raise UsageError(f"{flag} {path} does not exist. Give a text file, or a folder of them.")
    files = sorted({file.resolve(): file for file in walk(root)}.values()) if root.is_dir() else [root]
    if sum(file.stat().st_size for file in files if file.exists()) > MAX_CORPUS_BYTES:
        raise UsageError(f"{flag} {path} is larger than 1 GiB, the limit for text held in memory. Use a part of it.")
    texts = []
    for file in files:
        try:
            text = read_text(file, encoding, encoding_flag="--data.encoding")
        except BinaryFileError:
            if file == root:
                raise
            log.warning("%s is a binary file, and is left out.", file)
            continue
        if text.strip():
            texts.append(text)
    if not texts:
        raise UsageError(f"{flag} {path} is empty: it holds no text.")
    # macOS tools write accents as separate marks; the same text must give the same tokens.
    return unicodedata.normalize("NFC", "".join(t if t.endswith("\n") else t + "\n" for t in texts[:-1]) + texts[-1])


def python_documentation() -> str:
    """The language reference behind `help()` or, where that was stripped, some of the standard library's source."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        library = Path(inspect.__file__).parent
        return "\n".join(read_text(path) for path in sorted(library.glob("[a-i]*.py")))
    # Topics quote one another at length, and a repeated paragraph would leak from training into validation.
    paragraphs = (paragraph.strip("\n") for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))
