"""Exports, loaded as their users would load them."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import tiny_models
import torch
import transformers
from harness import Word, cli, snapshot, summary
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from safetensors.torch import load_file

from accel_trainer import RunError, UsageError, parse
from accel_trainer.checkpoint.weights import StoredWeights
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.serving.export import formats
from accel_trainer.tasks.lm.serving.export.folder import ExportFolder
from accel_trainer.tasks.lm.task import LanguageModelTask

ROWS = [{"prompt": f"What is {n} and 1?", "response": f"<sum>{n + 1}"} for n in range(8)]
FLAGS = "--data.path rows.jsonl --data.val-path rows.jsonl --data.chat-template none --precision fp32"
FLAGS += " --sample.tokens 0 --batch-size 4 --duration 3 --optim.lr 0.03 --out run"
LORA = "--model.lora-rank 2"
NEW = "--data.new-tokens <sum>"
RUN = Path("run")


@pytest.fixture(autouse=True)
def _rows():
    tiny_models.write_rows("rows.jsonl", ROWS)


def save(kind="llama", dtype=torch.float32):
    """With no spare rows."""
    words = tiny_models.tokenizer().inner
    settings = {"vocab_size": len(words), "bos_token_id": None, "eos_token_id": 0, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings | tiny_models.SETTINGS[kind])
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained("base")
    words.save_pretrained("base")


def lm(*flags):
    cli("lm --model.name base", FLAGS, *flags)


def export(folder, flags=""):
    """In this process, which is quicker than the command."""
    stored = StoredWeights.open(RUN)
    task = LanguageModelTask(parse(LanguageModelConfig, [], "export", stored.folder / "config.json"))
    task.load_assets(stored.folder, training=False)
    model = task.build_model()
    task.load_weights(model, stored.tensors())
    task.export(model.eval(), Path(folder), flags.split())


class AsItsCardSays:
    @staticmethod
    def from_pretrained(folder):
        code = Path(folder, "README.md").read_text().partition("```python")[2].partition("```")[0]
        with contextlib.chdir(folder):
            exec(code, names := {})
        return names["model"]


def validation_loss(folder, loader=transformers.AutoModelForCausalLM):
    model = loader.from_pretrained(folder)
    words = transformers.AutoTokenizer.from_pretrained(folder)
    total = count = 0
    for row in ROWS:
        prompt = words(row["prompt"] + "\n").input_ids
        answer = [*words(row["response"]).input_ids, words.eos_token_id]
        output = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer]))
        total, count = total + output.loss.item() * len(answer), count + len(answer)
    return total / count


def dtypes(folder):
    return {value.dtype for file in Path(folder).glob("*.safetensors") for value in load_file(file).values()}


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("llama", "--model.lora-targets q_proj lm_head"),
        ("gemma2", "--model.lora-targets embed_tokens"),
        ("gemma2", NEW),
        ("phi", NEW + " --model.trained-modules embed_tokens final_layernorm mlp"),
        ("llama", "--model.trained-modules embed_tokens --model.lora-dropout 0.2"),
    ],
)
def test_both_forms_of_a_lora_run_have_its_validation_loss(kind, flags):
    save(kind)
    lm(LORA, flags)
    export("merged")
    export("adapter", "--adapter")
    expected = pytest.approx(summary(RUN)["metrics"]["val/loss"], abs=1e-4)
    assert summary(RUN)["initial_metrics"]["val/loss"] != expected
    assert validation_loss("merged") == expected
    assert validation_loss("adapter", AsItsCardSays) == expected
    tiny_models.name_the_base("adapter", "base")
    assert validation_loss("adapter", peft.AutoPeftModelForCausalLM) == expected
    if NEW not in flags:
        assert validation_loss("adapter") == expected


def test_the_type_is_the_base_models_only_if_that_keeps_what_was_learnt(caplog):
    save(dtype=torch.bfloat16)
    lm("--optim.lr 1e-4")
    export("short")
    export("rounded", "--dtype bf16")
    assert "bf16 may round away" in caplog.text
    assert (dtypes("short"), dtypes("rounded")) == ({torch.float32}, {torch.bfloat16})
    assert validation_loss("short") == pytest.approx(summary(RUN)["metrics"]["val/loss"], abs=1e-5)
    assert "val/loss" in Path("short/README.md").read_text() and "val/loss" not in Path("rounded/README.md").read_text()

    shutil.rmtree(RUN)
    lm("--optim.lr 0.03")
    export("long")
    assert transformers.AutoModelForCausalLM.from_pretrained("long").dtype == torch.bfloat16
    assert validation_loss("long") == pytest.approx(summary(RUN)["metrics"]["val/loss"], rel=0.01)
    shutil.rmtree("base")
    export("later")
    assert dtypes("later") == {torch.float32}


def test_16_bits_that_keep_the_training_are_no_cause_for_a_warning(caplog):
    save()
    lm(LORA)
    export("merged", "--dtype fp16")
    export("adapter", "--dtype bf16 --adapter")
    assert (dtypes("merged"), dtypes("adapter")) == ({torch.float16}, {torch.bfloat16})
    assert "round away" not in caplog.text
    with pytest.raises(UsageError, match="does not name its base"):
        LanguageModelTask(parse(LanguageModelConfig, ["--model.name", "adapter"])).build_model()


def test_the_card_has_the_facts_and_no_paths_and_users_text_stays_text():
    save()
    Path("base/generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 5}')
    name = "a|b`<img src=x>\n# c.jsonl"
    flags = FLAGS.replace("--data.path rows.jsonl", "")
    cli("lm --model.name base", flags, LORA, "--data.path rows.jsonl --data.new-tokens </script>", Word(name))
    result = cli("export run --to out", before=private_to_the_group)
    assert "logits differ from the run's by at most" in result.stderr
    assert {file.stat().st_mode & 0o777 for file in Path("out").iterdir()} == {0o640}
    generation = transformers.GenerationConfig.from_pretrained("out")
    assert (generation.temperature, generation.eos_token_id) == (0.6, [5, 0])

    card = ModelCard.load("out/README.md")
    assert (card.data.library_name, card.data.base_model, card.data.datasets) == ("transformers", None, None)
    page = MarkdownIt().enable("table").render(card.text)
    assert "<code>a|b`&lt;img src=x&gt;\\n# c.jsonl</code>" in page and "<code>&lt;/script&gt;</code>" in page
    assert str(Path.cwd().parent) not in card.content and "| `--data.path` | (local) |" in card.text
    before, after = (summary(RUN)[key]["val/loss"] for key in ("initial_metrics", "metrics"))
    assert f"| `val/loss` | {before:.4f} | {after:.4f} |" in card.text and "| `--optim.lr` | `0.03` |" in card.text


def private_to_the_group():
    os.umask(0o027)


def test_only_a_checked_export_is_written_and_only_over_an_export(monkeypatch):
    save()
    lm(LORA, NEW, "--model.lora-targets q_proj lm_head")
    Path("project").mkdir()
    Path("project/README.md").write_text("Mine.")
    Path("link").symlink_to("base")
    export("out")
    Path("out/notes.txt").write_text("Mine too.")
    export("out", "--dtype bf16")
    assert dtypes("out") == {torch.bfloat16} and Path("out/notes.txt").exists()
    shutil.copytree("out", "edited")
    Path("edited/README.md").write_text("My own card.")
    before = snapshot(Path())

    for folder, flags, message in [
        ("link", "", "base model"),
        ("project", "", "README.md"),
        ("edited", "", "has been edited"),
        ("out", "--adapter", "another form"),
        ("new", "--adapter", "peft cannot store"),
    ]:
        with pytest.raises(UsageError, match=message):
            export(folder, flags)

    save_rightly = formats.WholeModel.save

    def save_a_little_wrongly(self, converted, folder):
        converted.model.norm.weight.data *= 1.02  # Less than bf16 is allowed.
        save_rightly(self, converted, folder)

    monkeypatch.setattr(formats.WholeModel, "save", save_a_little_wrongly)
    for folder in ("out", "new"):
        with pytest.raises(RunError, match="reloaded model disagrees"):
            export(folder, "--dtype bf16")
    assert snapshot(Path()) == before and not list(Path("new").iterdir())


WITHOUT_THE_PACKAGE = """
import json, sys
sys.modules["accel_trainer"] = None
from transformers import AutoModelForCausalLM, AutoTokenizer
texts = {}
for folder in sys.argv[1:]:
    words = AutoTokenizer.from_pretrained(folder, trust_remote_code=True, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    words.pad_token = words.convert_ids_to_tokens(1)
    batch = words(["the café", "one cat saw the café and"], padding=True, return_tensors="pt")
    texts[folder] = words.decode(model.generate(**batch, max_new_tokens=12)[0][batch.attention_mask[0].argmax() :])
    assert model.generate(**batch, max_new_tokens=40).shape[1] > 40
print(json.dumps(texts))
"""


def test_the_decoder_generates_the_same_text_without_this_package():
    Path("a.txt").write_text("one cat saw the café and ran; two dogs did not.\n" * 30, "utf-8")
    flags = "--data.path a.txt --data.context 40 --model.width 16 --duration 30 --sample.tokens 0 --data.vocab-size 265"
    env = {"HF_MODULES_CACHE": str(Path("modules").absolute())}
    expected = {}
    for kind in ("char", "byte", "bpe"):
        cli("lm", flags, f"--data.tokenizer {kind} --out runs/{kind}")
        cli(f"export runs/{kind} --to {kind}", before=own_modules_cache)
        expected[kind] = cli(f"predict runs/{kind}", Word("the café"), "--temperature 0 --max-tokens 12").stdout[:-1]
    command = [sys.executable, "-c", WITHOUT_THE_PACKAGE, *expected]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == expected and expected["char"].startswith("the café and")


def own_modules_cache():
    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(Path("own_modules").absolute())


def test_the_card_of_a_later_stage_names_the_data_of_the_earlier():
    save()
    shutil.copy("rows.jsonl", "first.jsonl")
    lm("--data.path first.jsonl --duration 3 --out first")
    lm("--init-from first")
    export("out")
    assert "| `--duration` | `3` |" in Path("out/README.md").read_text().partition("An earlier stage")[2]
    shutil.rmtree("first")
    export("out")
    assert "its data is not known" in Path("out/README.md").read_text()


def killed_before_moving_in():
    ExportFolder._move_in = lambda self, aside: os.kill(os.getpid(), signal.SIGKILL)


def test_the_next_export_removes_what_a_killed_one_left():
    save()
    lm(LORA)
    cli("export run --to out", before=killed_before_moving_in, ok=False)
    (left,) = Path("out").iterdir()
    Path("out/.partial-mine").mkdir()
    export("out")
    assert not left.exists() and Path("out/.partial-mine").exists() and Path("out/config.json").exists()
