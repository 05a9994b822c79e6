"""Peak memory and start-up time as a corpus grows from 50 MB to 500 MB of repeated, numbered text.

python lm_corpus.py [FLAGS]     flags go to the recipe, such as --data.tokenizer bpe or --data.stream
"""

import os
import sys
import tempfile
from pathlib import Path

from common import ROOT, measured, real_data


def main() -> None:
    text = real_data("text/tinyshakespeare.txt").read_text()
    for megabytes in (50, 500):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            os.environ["ACCEL_TRAINER_CACHE"] = str(folder / "cache")
            with (folder / "corpus.txt").open("w") as file:
                file.writelines(f"Copy {n}\n{text}" for n in range(megabytes * 10**6 // len(text)))
            flags = [
                "--data.path",
                folder / "corpus.txt",
                "--duration",
                50,
                "--eval.every",
                0,
                "--eval.max-examples",
                24,
            ]
            for start in ("first", "second"):
                _, seconds, memory = measured(ROOT / "recipes/lm.py", *flags, "--out", folder / start, *sys.argv[1:])
                print(f"{megabytes} MB, {start} run: {seconds:.0f} s, {memory:.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
