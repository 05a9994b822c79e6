"""What a run does by default with long rows, markers in texts, and bases that are not what they seem."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers
from harness import assert_same_run, cli, stop_soon, summary
from safetensors.torch import load_file, save_file

from accel_trainer import UsageError, load, parse
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.task import LanguageModelTask

SHORT = "--batch-size 4 --duration 4 --log.every 1 --precision fp32 --sample.tokens 0"


def inputs_for(rows, flags=""):
    tiny_models.write_rows("rows.jsonl", rows)
    words = f"--model.name base --data.path rows.jsonl --data.val-fraction 0 {flags}".split()
    return LanguageModelTask(parse(LanguageModelConfig, words)).inputs


def tokens_of(inputs):
    content = inputs.description.parts[0].content
    return [content.examples_of(row)[0].tokens.tolist() for row in range(len(content.rows))]


def test_the_context_is_what_the_rows_need_and_a_run_that_would_lose_most_stops():
    rows = [{"prompt": f"{n} " + "~" * 5000, "response": "Yes."} for n in range(6)]
    tiny_models.save("llama", "base", max_position_embeddings=8192)
    inputs = inputs_for(rows)
    assert inputs.context == 5120 and len(tokens_of(inputs)) == 6

    tiny_models.save("llama", "base", max_position_embeddings=4096)
    with pytest.raises(UsageError, match="6 of 8 rows are too long"):
        assert inputs_for([*rows, *({"prompt": text, "response": "No."} for text in "ab")]).splits


def test_a_pair_that_is_cut_before_its_answers_differ_is_dropped():
    tiny_models.save("llama", "base")
    rows = [{"prompt": f"{n}", "chosen": "~" * n + "a", "rejected": "~" * n + "b"} for n in (1, 2, 3, 90)]
    assert len(tokens_of(inputs_for(rows, "--data.context 64"))) == 3


def test_a_marker_in_a_message_is_text_and_ends_no_turn():
    tiny_models.save("llama", "base")
    words = tiny_models.tokenizer().inner
    question = f"Is {words.eos_token} a word?"
    chat = [{"role": "user", "content": question}, {"role": "assistant", "content": "Yes."}]
    inputs = inputs_for([{"messages": chat}])
    (tokens,) = tokens_of(inputs)
    assert tokens.count(words.eos_token_id) == 2
    assert words.apply_chat_template(chat, tokenize=False).startswith(words.decode(tokens))


def test_a_text_with_its_own_markers_has_the_tokenizers_own_ids():
    """SentencePiece puts a space before the first word, but not after a marker."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    words = transformers.LlamaTokenizer(vocabulary, [("▁", "a")], add_bos_token=True)
    tiny_models.save("llama", "base", bos_token_id=1, eos_token_id=2)
    for file in Path("base").glob("*token*"):
        file.unlink()
    words.save_pretrained("base")
    texts = ["<s>a b</s>", "<s> a a b</s>"]
    found = tokens_of(inputs_for([{"text": text} for text in texts], "--data.context 4"))
    assert found == words(texts, add_special_tokens=False).input_ids


def test_an_empty_prompt_is_a_prompt():
    tiny_models.save("llama", "base")
    assert len(tokens_of(inputs_for([{"prompt": "", "response": "Yes."}, {"prompt": "a", "response": "No."}]))) == 2


def test_a_base_whose_weights_would_not_all_be_loaded_is_refused():
    tiny_models.write_rows("rows.jsonl", [{"prompt": f"{n}", "response": "Yes."} for n in range(9)])
    tiny_models.save("qwen2", "base")
    shutil.copytree("base", "classifier")
    transformers.AutoModelForSequenceClassification.from_pretrained("base").save_pretrained("classifier")
    renamed = {f"_orig_mod.{name}": tensor for name, tensor in load_file("base/model.safetensors").items()}
    save_file(renamed, "base/model.safetensors", {"format": "pt"})
    cli("lm --data.path rows.jsonl --model.name base", ok=False).refused("would be random", "_orig_mod.")
    cli("lm --data.path rows.jsonl --model.name classifier", ok=False).refused("score.weight")


def test_the_loss_decides_between_weights_whose_scores_tie(run, reference):
    tiny_models.save("llama", "base")
    tiny_models.write_rows("rows.jsonl", [{"prompt": f"{n}", "response": "It is 7. Yes."} for n in range(40)])
    scoring = "--score.answers 2 --score.max-tokens 2 --eval.metric exact_match --eval.every 1"
    cli("lm --model.name base --data.path rows.jsonl", SHORT, scoring, "--out", run)
    assert summary(run)["metrics"]["val/exact_match"] == 0
    assert json.loads((run / "best/weights.json").read_text())["step"] == 4

    cli("lm --model.name base --data.path rows.jsonl", SHORT, scoring, "--optim.lr 0 --out", reference)
    assert json.loads((reference / "best/weights.json").read_text())["step"] == 1  # Being later is not enough.


def test_a_base_in_4_bits_trains_resumes_predicts_and_exports(run, reference):
    tiny_models.save("llama", "whole", hidden_size=64, intermediate_size=64, head_dim=32)
    in_4_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    loader = transformers.AutoModelForCausalLM
    loader.from_pretrained("whole", quantization_config=in_4_bits, dtype=torch.bfloat16).save_pretrained("base")
    tiny_models.tokenizer().inner.save_pretrained("base")
    rows = tiny_models.pairs(8)
    tiny_models.write_rows("rows.jsonl", rows)
    flags = f"lm --model.name base --data.path rows.jsonl --data.val-path rows.jsonl --model.lora-rank 2 {SHORT}"
    flags += " --data.prompt-field question --data.response-field answer --data.chat-template none --optim.lr 0.01"
    cli(flags, "--out", reference)
    cli(flags, "--out", run, before=stop_soon, ok=False)
    cli(flags, "--out", run)
    assert_same_run(run, reference)
    trained = load(run)
    trained.export("export")
    assert isinstance(trained.predict("What is 1 and 1?", max_tokens=2), str)
    with torch.no_grad():
        before, after = (tiny_models.plain_loss(folder, rows)[1].item() for folder in ("base", "export"))
    assert summary(run)["initial_metrics"]["val/loss"] == pytest.approx(before, rel=0.005)
    assert summary(run)["metrics"]["val/loss"] == pytest.approx(after, abs=1e-3) and after < before - 0.1


def test_a_stages_own_file_counts_unless_the_earlier_stage_overrode_it(run):
    Path("book.txt").write_text("Once upon a time. " * 90)
    Path("a.toml").write_text("[data]\ncontext = 16\nval_fraction = 0.2\nencoding = 'latin-1'")
    flags = "--config a.toml --data.path book.txt"
    command = [sys.executable, "-m", "accel_trainer", "lm", *f"{flags} {SHORT} --model.width 16".split()]
    subprocess.run([*command, "--data.context", "8", "--out", run], check=True, capture_output=True)
    Path("a.toml").write_text("[data]\ncontext = 16\nval_fraction = 0.3")
    data = parse(LanguageModelConfig, [*flags.split(), "--init-from", str(run)]).data
    assert (data.context, data.val_fraction, data.encoding) == (8, 0.3, "latin-1")
