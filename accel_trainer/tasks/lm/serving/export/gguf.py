"""Files for llama.cpp and Ollama: a GGUF file through llama.cpp's own converter, and a Modelfile."""

import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accel_trainer import RunError, UsageError, refuse_overwriting, replace_file
from accel_trainer.tasks.lm.serving.export.folder import ASIDE_PREFIX, CARD

log = logging.getLogger(__name__)


MODELFILE = "Modelfile"
MESSAGE_SLOT = "@@slot@@"

CONVERTER = "convert_hf_to_gguf.py"
QUANTISER = "llama-quantize"
FOLDER_VARIABLE = "LLAMA_CPP"
#: What the converter writes by itself.
CONVERTED_TYPES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16", "q8_0": "q8_0"}
#: The file's general.name, by which a later export knows it. The converter would take the temporary folder's.
GGUF_NAME = "accel-trainer export"
ERROR_LINES_SHOWN = 6


def modelfile(source: str, tokenizer: Any, stops: Iterable[str], adds_start: bool) -> str | None:
    """A Modelfile, which gives Ollama the chat template and the markers that end a reply, for the model at `source`.

    None if it has no template, or one that does not set each message in fixed text.
    The Go template is made of what the tokenizer's own writes between messages. It has no tools.
    `adds_start` says that Ollama will put the start marker first by itself.
    """
    chat = _between_messages(tokenizer, ["user", "assistant", "user"])
    if chat is None:
        return None
    opening, before_a_reply, after_a_reply, closing = chat
    to_system, after_system, _ = _between_messages(tokenizer, ["system", "user"]) or (opening, "\n\n", closing)
    if adds_start and tokenizer.bos_token:
        opening, to_system = (text.removeprefix(tokenizer.bos_token) for text in (opening, to_system))
    template = (
        "{{ range $i, $m := .Messages }}"
        f'{{{{ if and (eq $i 0) (eq .Role "system") }}}}{_literal(to_system)}'
        f"{{{{ else if eq $i 0 }}}}{_literal(opening)}"
        f'{{{{ else if eq .Role "assistant" }}}}{_literal(before_a_reply)}'
        f"{{{{ else if eq $i 1 }}}}{_literal(after_system)}"
        f"{{{{ else }}}}{_literal(after_a_reply)}{{{{ end }}}}"
        f"{{{{ .Content }}}}{{{{ end }}}}{_literal(closing)}"
    )
    lines = [f"FROM {source}", f'TEMPLATE """{template}"""', *(f'PARAMETER stop "{stop}"' for stop in sorted(stops))]
    return "\n".join(lines) + "\n"


def _between_messages(tokenizer: Any, roles: list[str]) -> list[str] | None:
    messages = [{"role": role, "content": MESSAGE_SLOT} for role in roles]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except Exception:  # A template raises what it likes, and there may be none.
        return None
    pieces = text.split(MESSAGE_SLOT)
    return pieces if len(pieces) == len(roles) + 1 else None


def _literal(text: str) -> str:
    """The text as a Go string, in which nothing can end the template or act in it."""
    return "{{ " + json.dumps(text, ensure_ascii=False).replace('\\"', "\\u0022") + " }}" if text else ""


class GgufFile:
    """An export in a temporary folder, put through llama.cpp's own converter and quantiser."""

    def __init__(self, path: Path, quantisation: str | None) -> None:
        """Refuses at once if a program is missing, or the file is someone else's."""
        self.path = path
        self._quantisation = quantisation and quantisation.lower()
        self._converter = _program(
            CONVERTER,
            f"`git clone https://github.com/ggml-org/llama.cpp`, set {FOLDER_VARIABLE}=llama.cpp, "
            "`pip install sentencepiece`",
        )
        self._quantiser = None
        if self._quantisation and self._quantisation not in CONVERTED_TYPES:
            self._quantiser = _program(
                QUANTISER, "`conda install -c conda-forge llama.cpp`, or `brew install llama.cpp`"
            )
        self._modelfile = path.with_suffix(f".{MODELFILE}")
        for file in (path, self._modelfile):
            refuse_overwriting(file, "--to", lambda start: GGUF_NAME.encode() in start)

    @contextmanager
    def scratch_folder(self) -> Iterator[Path]:
        """A folder beside the file, since the system's own may be too small."""
        with tempfile.TemporaryDirectory(prefix=ASIDE_PREFIX, dir=self.path.parent) as folder:
            yield Path(folder, "model")

    def convert(self, exported: Path, dtype: str) -> None:
        """`exported` is the scratch folder, with a whole model in `dtype`."""
        kind = CONVERTED_TYPES.get(self._quantisation or dtype, CONVERTED_TYPES[dtype])
        result = exported.with_name("converted.gguf")
        (exported / CARD).unlink()  # The converter would read it for metadata.
        _run(
            sys.executable, self._converter, exported, "--outfile", result, "--outtype", kind, "--model-name", GGUF_NAME
        )
        if self._quantiser is not None:
            converted, result = result, exported.with_name("quantised.gguf")
            _run(self._quantiser, converted, result, str(self._quantisation).upper())
        result.replace(self.path)
        log.info("Wrote %s in %s.", self.path, self._quantisation or dtype)

    def write_modelfile(self, text: str) -> None:
        replace_file(self._modelfile, f"# {GGUF_NAME}\n{text}".encode())
        log.info("For Ollama: ollama create NAME --file %s", self._modelfile)


def _program(name: str, installing: str) -> Path:
    if folder := os.environ.get(FOLDER_VARIABLE):
        for path in (Path(folder, name), Path(folder, "build/bin", name)):
            if path.is_file():
                return path
    if on_the_path := shutil.which(name):
        return Path(on_the_path)
    raise UsageError(
        f"A GGUF file needs llama.cpp's {name}, which is not on the PATH or in ${FOLDER_VARIABLE}. "
        f"To get it: {installing}."
    )


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        last_lines = "\n".join(done.stderr.strip().splitlines()[-ERROR_LINES_SHOWN:])
        raise RunError(f"Nothing was exported, as llama.cpp failed:\n{last_lines}")
