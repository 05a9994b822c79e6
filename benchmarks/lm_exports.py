"""Whether exports give the run's answers in other programs, wherever their base models give their own.

    python benchmarks/lm_exports.py [FAMILY ...]

It needs `make readers`, and llama-server, llama-quantize and ollama on the PATH, as from conda-forge. Install those
two packages apart: in one environment, Ollama crashes in llama.cpp's libraries.
All but SmolLM2 are small models that are made on the spot, and the chats are synthetic.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from common import ROOT, timed

sys.path.insert(0, str(ROOT / "tests"))
from outside import LLAMA_CPP, answers, in_transformers_4, questions

from accel_trainer import load

FAMILIES = ("llama3", "qwen", "gemma", "mistral", "gpt2", "smollm2")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
Answers = list[dict[str, Any]]


def ask(port: int, path: str, body: Any = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
        return json.load(response)


@contextlib.contextmanager
def serving(command: list[Any], health: str) -> Iterator[int]:
    """Both servers take their port from the environment."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    os.environ |= {"LLAMA_ARG_PORT": str(port), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while True:
            with contextlib.suppress(OSError):
                ask(port, health)
                break
            if server.poll() is not None:
                raise RuntimeError(f"{command[0]} did not start")
            time.sleep(0.2)
        yield port
    finally:
        server.terminate()
        server.wait()


def as_answer(prompt_tokens: int, reply: str, tokens: list[dict[str, Any]]) -> dict[str, Any]:
    likeliest = [token["logprob"] for token in tokens]
    return {"prompt": range(prompt_tokens), "reply": reply.strip(), "log_probabilities": likeliest}


def in_llama_server(file: Path) -> Answers:
    found = []
    with serving(["llama-server", "--model", file, "--jinja", "--ctx-size", "512"], "health") as port:
        for question, _ in questions(0):
            body = {"messages": [question], "temperature": 0, "max_tokens": 12, "logprobs": True}
            reply = ask(port, "v1/chat/completions", body)
            choice = reply["choices"][0]
            tokens = choice["logprobs"]["content"]
            found.append(as_answer(reply["usage"]["prompt_tokens"], choice["message"]["content"], tokens))
    return found


def in_ollama(modelfile: Path) -> Answers:
    found = []
    with serving(["ollama", "serve"], "api/version") as port:
        subprocess.run(["ollama", "create", "tried", "--file", modelfile], capture_output=True, check=True)
        options = {"temperature": 0, "num_predict": 12, "num_ctx": 512, "repeat_penalty": 1}
        for question, _ in questions(0):
            body = {"model": "tried", "messages": [question], "stream": False, "logprobs": True, "options": options}
            reply = ask(port, "api/chat", body)
            found.append(as_answer(reply["prompt_eval_count"], reply["message"]["content"], reply["logprobs"]))
    return found


def in_transformers_5(folder: Path, adapter: str | None = None) -> Answers:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter)
    return answers(model, transformers.AutoTokenizer.from_pretrained(adapter or folder))


def converted(folder: Path) -> Path:
    command = [sys.executable, LLAMA_CPP / "convert_hf_to_gguf.py", folder, "--outfile", "converted.gguf"]
    subprocess.run(command, capture_output=True, check=True)
    return Path("converted.gguf")


def imported_as_it_is(folder: Path) -> Answers:
    Path("Modelfile").write_text(f"FROM {folder.absolute()}\n")
    return in_ollama(Path("Modelfile"))


def compared(read: Callable[[], Answers], expected: Answers) -> str:
    try:
        pairs = list(zip(read(), expected, strict=True))
    except (AssertionError, KeyError, OSError, RuntimeError, subprocess.CalledProcessError) as error:
        said = error.read() if isinstance(error, urllib.error.HTTPError) else getattr(error, "stderr", None)
        return f"fails ({(said.decode() if said else repr(error)).strip().splitlines()[-1][-100:]})"
    replies = sum(found["reply"] == right["reply"] for found, right in pairs)
    further_tokens = max((len(found["prompt"]) - len(right["prompt"]) for found, right in pairs), key=abs)
    by_token = (zip(found["log_probabilities"], right["log_probabilities"], strict=False) for found, right in pairs)
    gap = max(abs(theirs - ours) for each in by_token for theirs, ours in each)
    return f"{replies} of {len(pairs)} replies, {further_tokens:+} prompt tokens, {gap:.4f}"


def check(family: str) -> None:
    if family == "smollm2":
        from huggingface_hub import snapshot_download

        Path("base").symlink_to(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
        flags = f"--model.name {SMOLLM2} --optim.lr 0.001 --duration 20"
    else:
        in_transformers_4("make", family, "base")
        flags = "--model.name base --optim.lr 0.005 --duration 150"
    Path("rows.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in questions(1)))
    flags += " --data.path rows.jsonl --data.val-fraction 0 --model.lora-rank 8 --precision fp32 --wandb.mode disabled"
    timed("-m", "accel_trainer", "lm", "--out", "run", *flags.split())
    run = load("run")
    run.export("export")
    run.export("adapter", ["--adapter"])
    run.export("whole.gguf")
    run.export("small.gguf", ["--quantize", "Q4_K_M"])

    base, export = Path("base"), Path("export")
    of_the_base, of_the_run = in_transformers_5(base), in_transformers_5(base, "adapter")
    replies = [run.predict([question], temperature=0, max_tokens=12).strip() for question, _ in questions(0)]
    of_the_run = [answer | {"reply": reply} for answer, reply in zip(of_the_run, replies, strict=True)]
    changed = sum(old["reply"] != new["reply"] for old, new in zip(of_the_base, of_the_run, strict=True))
    print(f"{family}: training changed {changed} replies, as in {of_the_base[3]['reply']!r} to {replies[3]!r}")
    both = {
        "transformers 5": in_transformers_5,
        "transformers 4.57": lambda folder: in_transformers_4("read", folder),
        "converter and llama-server": lambda folder: in_llama_server(converted(folder)),
        "Ollama, FROM the folder": imported_as_it_is,
    }
    for name, read in both.items():
        print(f"  {name}: base: {compared(lambda: read(base), of_the_base)}", end="; ")  # noqa: B023
        print(f"export: {compared(lambda: read(export), of_the_run)}", flush=True)  # noqa: B023
    ours = {
        "peft": lambda: in_transformers_5(base, "adapter"),
        "Ollama, with our Modelfile": lambda: in_ollama(export / "Modelfile"),
        "our GGUF in llama-server": lambda: in_llama_server(Path("whole.gguf")),
        "our GGUF in Ollama": lambda: in_ollama(Path("whole.Modelfile")),
        "our Q4_K_M in llama-server": lambda: in_llama_server(Path("small.gguf")),
    }
    for name, read_it in ours.items():
        print(f"  {name}: {compared(read_it, of_the_run)}", flush=True)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    print("The last figure is the largest difference in a reply's token's log-probability.")
    for each in sys.argv[1:] or FAMILIES:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            os.environ |= {"LLAMA_CPP": str(LLAMA_CPP), "OLLAMA_MODELS": f"{scratch}/ollama", "OLLAMA_NO_CLOUD": "1"}
            check(each)
