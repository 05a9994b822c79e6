"""The manual's command for a cluster, through the real launcher."""

import json
import signal
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers
from harness import BIN, ROOT, cli, free_port, real_data, series, signal_each, steps_saved, summary, wait_until
from test_launchers import alive, finish, launched
from watching import resolved

pytestmark = pytest.mark.gpu(2)


def test_fsdp_fine_tunes_on_chats_is_killed_resumes_and_exports(run, reference, tmp_path):
    lines = real_data("text/gsm8k_2000.jsonl").read_text().splitlines()
    problems = [row for row in map(json.loads, lines) if len(row["question"] + row["answer"]) < 220][:72]
    chats = [
        {"messages": [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]}
        for row in problems
    ]
    tiny_models.write_rows("chats.jsonl", chats)
    tiny_models.save("llama", max_position_embeddings=512)
    flags = ["--model.name", "llama", "--data.path", "chats.jsonl", "--checkpoint.every", "2", "--log.every", "1"]
    flags += ["--sample.tokens", "2"]
    cli("lm", *flags, "--device cpu --precision fp32 --out", reference)

    def command():
        launch = [BIN / "accelerate", "launch", "--config_file", ROOT / "launch/fsdp.yaml", "--num_processes", 2]
        return [*launch, "--main_process_port", free_port(), ROOT / "recipes/lm.py", *flags, "--out", run]

    with launched(command(), tmp_path / "log") as launcher:
        wait_until(lambda: 2 in steps_saved(run) or launcher.poll() is not None)
        family = [*launcher.children(recursive=True), launcher]
        signal_each(family, signal.SIGKILL)
        wait_until(lambda: not any(map(alive, family)))
    assert summary(run)["status"] == "running", (tmp_path / "log").read_text()
    code, output = finish(command(), tmp_path / "log")
    assert code == 0 and summary(run)["resumed_from"] >= 2, output
    assert [resolved(run)[key] for key in ("device", "shards")] == ["cuda", 2] and resolved(run)["precision"] != "fp32"
    for name in ("train/loss", "val/loss"):
        assert series(run, name) == pytest.approx(series(reference, name), rel=0.003)

    tokens = torch.arange(8)[None]
    logits = []
    for folder in (run, reference):
        cli("export", folder, "--dtype fp32 --to", Path(f"{folder}-exported"))
        model = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}-exported", use_kernels=False)
        logits.append(model(tokens).logits)
    torch.testing.assert_close(*logits, atol=0.01, rtol=0)
