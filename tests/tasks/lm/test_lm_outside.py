"""An export in transformers 4.57 and llama.cpp's converter. benchmarks/lm_exports.py has more models and programs."""

import subprocess
import sys
from pathlib import Path

import outside
import pytest
import tiny_models
from harness import cli, stop_soon
from outside import in_transformers_4, questions

from accel_trainer import UsageError, load

FLAGS = "lm --model.name base --data.path rows.jsonl --data.val-fraction 0 --model.lora-rank 8 --precision fp32"


@pytest.fixture(autouse=True)
def _rows():
    tiny_models.write_rows("rows.jsonl", [{"messages": chat} for chat in questions(1)])


@pytest.mark.skipif(outside.MISSING is not None, reason=str(outside.MISSING))
def test_older_and_other_readers_get_the_runs_model(run, monkeypatch):
    in_transformers_4("make", "mistral", "base")
    cli(FLAGS, "--optim.lr 0.005 --duration 150 --out", run)
    Path("base/args.json").write_text("{}")
    trained = load(run)
    trained.export("export")
    trained.export("adapter", ["--adapter"])  # Its check fails if the tokenizer loads as another.
    replies = [trained.predict([question], temperature=0, max_tokens=12).strip() for question, _ in questions(1)]
    assert replies == [answer["content"] for _, answer in questions(1)]
    assert [answer["reply"] for answer in in_transformers_4("read", "export")] == replies
    assert Path("export/tokenizer.model").exists() and not Path("export/args.json").exists()
    assert 'PARAMETER stop "</s>"' in Path("export/Modelfile").read_text()

    monkeypatch.setenv("LLAMA_CPP", str(outside.LLAMA_CPP))
    for _ in range(2):  # The second replaces the first.
        trained.export("files/model.gguf", ["--quantize", "q8_0"])
    assert sorted(path.name for path in Path("files").iterdir()) == ["model.Modelfile", "model.gguf"]
    converter = [sys.executable, outside.LLAMA_CPP / "convert_hf_to_gguf.py"]
    subprocess.run([*converter, "base", "--outfile", "base.gguf"], check=True, capture_output=True)
    of_the_base, ours = in_transformers_4("fields", "base.gguf", "files/model.gguf")
    assert ours["llama.rope.freq_base"] == 1e6 and ours["general.file_type"] == 7
    assert all(ours[name] == value for name, value in of_the_base.items() if name.startswith(("llama", "tokenizer")))
    with pytest.raises(UsageError, match="is not an earlier result"):
        trained.export("base.gguf")


def test_a_missing_converter_is_named_and_so_is_an_unfinished_run(run, monkeypatch):
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    tiny_models.save("llama", "base")
    cli(FLAGS, "--duration 9 --out", run, before=stop_soon, ok=False)
    cli("export", run, "--to model.gguf", ok=False).refused("git clone", "LLAMA_CPP")
    assert not Path("model.gguf").exists()
    assert "has not finished" in cli("export", run, "--to export").stderr
    assert "had not finished: it was to take 9 updates" in Path("export/README.md").read_text()
