"""`export --to model.gguf`: an export in a temporary folder, put through llama.cpp's own converter and quantiser."""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from accel_trainer import RunError, UsageError, replace_file
from accel_trainer.tasks.lm.export.modelfile import MODELFILE

log = logging.getLogger(__name__)

CONVERTER = "convert_hf_to_gguf.py"
QUANTISER = "llama-quantize"
VARIABLE = "LLAMA_CPP"
#: What the converter writes by itself.
CONVERTED_TYPES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16", "q8_0": "q8_0"}
#: The file's general.name, by which a later export knows it. The converter would take the temporary folder's.
NAME = "accel-trainer export"
HEADER_BYTES = 2**16
SHOWN_LINES = 6


class GgufFile:
    def __init__(self, path: Path, quantisation: str | None) -> None:
        """Refuses at once if a program is missing, or the file is someone else's."""
        self.path = path
        self._quantisation = quantisation and quantisation.lower()
        self._converter = _program(
            CONVERTER,
            f"`git clone https://github.com/ggml-org/llama.cpp`, set {VARIABLE}=llama.cpp, `pip install sentencepiece`",
        )
        self._quantiser = None
        if self._quantisation and self._quantisation not in CONVERTED_TYPES:
            self._quantiser = _program(
                QUANTISER, "`conda install -c conda-forge llama.cpp`, or `brew install llama.cpp`"
            )
        self._modelfile = path.with_suffix(f".{MODELFILE}")
        for file, mark in ((path, NAME), (self._modelfile, f"# {NAME}")):
            if file.exists() and (file.is_dir() or mark.encode() not in _start_of(file)):
                raise UsageError(f"{file} exists, and is not an earlier export. Remove it, or give another --to.")

    @contextmanager
    def scratch_folder(self) -> Iterator[Path]:
        """Beside the file, since the system's own may be too small."""
        with tempfile.TemporaryDirectory(prefix=".accel-trainer-partial-", dir=self.path.parent) as folder:
            yield Path(folder, "model")

    def convert(self, exported: Path, dtype: str) -> None:
        """`exported` is the scratch folder, with a whole model in `dtype`."""
        kind = CONVERTED_TYPES.get(self._quantisation or dtype, CONVERTED_TYPES[dtype])
        result = exported.with_name("converted.gguf")
        (exported / "README.md").unlink()  # The converter would read it for metadata.
        _run(sys.executable, self._converter, exported, "--outfile", result, "--outtype", kind, "--model-name", NAME)
        if self._quantiser is not None:
            converted, result = result, exported.with_name("quantised.gguf")
            _run(self._quantiser, converted, result, str(self._quantisation).upper())
        result.replace(self.path)
        log.info("Wrote %s in %s.", self.path, self._quantisation or dtype)

    def write_modelfile(self, text: str) -> None:
        replace_file(self._modelfile, f"# {NAME}\n{text}".encode())
        log.info("For Ollama: ollama create NAME --file %s", self._modelfile)


def _program(name: str, installing: str) -> Path:
    folders = [
        Path(folder, below) for folder in filter(None, [os.environ.get(VARIABLE)]) for below in (".", "build/bin")
    ]
    found = [folder / name for folder in folders if (folder / name).is_file()]
    if path := next(iter(found), None) or shutil.which(name):
        return Path(path)
    raise UsageError(
        f"A GGUF file needs llama.cpp's {name}, which is not on the PATH or in ${VARIABLE}. To get it: {installing}."
    )


def _start_of(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(HEADER_BYTES)


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        last_lines = "\n".join(done.stderr.strip().splitlines()[-SHOWN_LINES:])
        raise RunError(f"Nothing was exported, as llama.cpp failed:\n{last_lines}")
