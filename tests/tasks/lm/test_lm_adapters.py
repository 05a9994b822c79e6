"""peft's adapters as the model, rsLoRA and DoRA, and stages that change how the weights are trained."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import tiny_models
import torch
import transformers
from harness import assert_same_run, cli, stop_soon, summary, weights

from accel_trainer import UsageError, load, parse
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.task import LanguageModelTask

TOKENS = torch.arange(2, 26).view(2, 12)
DATA = "--data.path rows.jsonl --data.prompt-field question --data.response-field answer --data.val-fraction 0.3"
SHORT = f"lm {DATA} --duration 3 --batch-size 4 --optim.lr 0.01 --log.every 1 --sample.tokens 0"
ADAPTERS = {
    "plain": {},
    "rslora": {"use_rslora": True, "target_modules": ["q_proj", "down_proj"]},
    "dora": {"use_dora": True},
    "ranks by layer": {"rank_pattern": {"q_proj": 1}, "alpha_pattern": {"v_proj": 3}},
    "whole modules": {"modules_to_save": ["embed_tokens", "norm"]},
    "on the tied head": {"target_modules": ["q_proj", "lm_head"]},
    "grown": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "learnt tokens": {"trainable_token_indices": [3, 5]},
}
GO_ON_TRAINING = ("plain", "rslora", "dora")


@pytest.fixture(autouse=True)
def _base():
    tiny_models.save("llama", "base", hidden_size=64, intermediate_size=64)
    tiny_models.write_rows("rows.jsonl", tiny_models.pairs(30))


def save_adapter(kind):
    """As peft writes it, with no tokenizer. Returns its logits."""
    torch.manual_seed(1)
    base = transformers.AutoModelForCausalLM.from_pretrained(Path("base").absolute())
    if kind == "grown":
        base.resize_token_embeddings(tiny_models.VOCABULARY + 3, mean_resizing=False)
    settings = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | ADAPTERS[kind]
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **settings)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * weight.requires_grad * torch.randn_like(weight)
        model.save_pretrained("adapter")
        return model(TOKENS).logits


@torch.no_grad()
def logits_of(model):
    return model.eval()(TOKENS).logits


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_is_pefts_model_as_it_is_used_and_as_training_begins(kind):
    expected = save_adapter(kind)
    assert_near(logits_of(load("adapter").model), expected)
    for rank in (2, 3, 8):
        flags = f"--model.name adapter --model.lora-rank {rank} {DATA}" + " --model.dora" * (kind == "dora")
        task = LanguageModelTask(parse(LanguageModelConfig, flags.split()))
        assert_near(logits_of(task.build_model()), expected)
        is_merged = json.loads(task.adapter.assets()["transformers.json"])["merges_adapter"]
        assert is_merged == (rank < 3 or kind not in GO_ON_TRAINING)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("plain", "--model.lora-rank 4 --model.rslora"),
        ("dora", "--model.lora-rank 3 --model.dora"),
        ("on the tied head", "--model.lora-rank 2"),
        ("grown", ""),
    ],
)
def test_a_run_from_an_adapter_resumes_and_exports(run, reference, kind, flags):
    save_adapter(kind)
    cli(SHORT, "--model.name adapter --duration 1 --out merged")
    at_first = summary(Path("merged"))["initial_metrics"]
    cli(SHORT, "--model.name adapter", flags, "--out", reference)
    cli(SHORT, "--model.name adapter", flags, "--out", run, before=stop_soon)
    if kind != "on the tied head":  # That one is part of the frozen weights.
        Path("adapter/adapter_config.json").unlink()
    cli(SHORT, "--model.name adapter", flags, "--out", run)
    assert_same_run(run, reference)
    assert summary(run)["initial_metrics"]["val/loss"] == pytest.approx(at_first["val/loss"], abs=1e-4)

    trained = logits_of(load(run).model)
    load(run).export("whole", ["--dtype", "fp32"])
    assert_near(logits_of(transformers.AutoModelForCausalLM.from_pretrained("whole")), trained)
    if kind in GO_ON_TRAINING:
        load(run).export("again", ["--adapter", "--dtype", "fp32"])
        base = transformers.AutoModelForCausalLM.from_pretrained("base")
        assert_near(logits_of(peft.PeftModel.from_pretrained(base, "again")), trained)
        assert_near(logits_of(load("again", flags=["--model.base", "base"]).model), trained)
    elif flags:
        with pytest.raises(UsageError, match="wrong on the published model"):
            load(run).export("again", ["--adapter"])


def test_an_adapter_that_cannot_be_used_is_refused_with_the_reason():
    save_adapter("plain")
    tiny_models.save("llama", "shallow", hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    for flags in ([], ["--model.lora-rank", "3"]):
        with pytest.raises(UsageError, match="does not fit its base"):
            load("adapter", flags=["--model.base", "shallow", *flags]).predict("a")
    with pytest.raises(UsageError, match="is a whole model"):
        load("base", flags=["--model.base", "shallow"]).predict("a")
    shutil.move("base", "elsewhere")
    cli("predict adapter a", ok=False).refused("is not here", "--model.base")
    cli("generate adapter --model.base elsewhere --data.path rows.jsonl --max-tokens 2 --to out.jsonl")
    assert len(Path("out.jsonl").read_text().splitlines()) == 30
    peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2).save_pretrained("adapter")
    cli("predict adapter a", ok=False).refused("PROMPT_TUNING")


def test_dpo_refuses_to_take_a_changed_adapter_for_its_reference(run):
    save_adapter("plain")
    for name, numbers in {"train.jsonl": range(8), "other.jsonl": range(8, 12)}.items():
        tiny_models.write_rows(
            name, [{"prompt": f"What is {n}?", "chosen": "Yes.", "rejected": "No."} for n in numbers]
        )
    flags = "lm --model.name adapter --model.lora-rank 4 --data.path train.jsonl --data.val-fraction 0 --duration 1"
    cli(flags, "--optim.lr 0 --sample.tokens 0 --out", run)
    assert load(run).evaluate("other.jsonl")["val/reward_margin"] == pytest.approx(0, abs=1e-4)
    save_adapter("rslora")
    with pytest.raises(UsageError, match="no longer has those weights"):
        load(run).evaluate("other.jsonl")


def stage(number, flags, **options):
    """Train on from the stage before, and check that this begins as the very model that that ended as."""
    out = Path(f"stage{number}")
    earlier = Path(f"stage{number - 1}")
    cli(SHORT, f"--init-from {earlier}" if number else "--model.name base", flags, "--out", out, **options)
    if number:
        began = summary(out)["initial_metrics"]["val/loss"]
        expected = summary(earlier)["metrics"]["val/loss"]
        if "nf4" in flags:  # It is that model, rounded as its export would be.
            load(earlier).export("exported", ["--dtype", "fp32"])
            cli(SHORT, "--model.name exported", flags, "--out by-export")
            expected = summary(Path("by-export"))["initial_metrics"]["val/loss"]
        assert began == pytest.approx(expected, abs=1e-4)
        assert summary(out)["metrics"]["val/loss"] != pytest.approx(began, abs=0.01)  # Or the next would show nothing.
    return out


def test_stages_chain_between_full_weights_and_any_adapters_with_no_export():
    def stores_the_base(run):
        return any("base_layer" in name for name in weights(run))

    assert not stores_the_base(stage(0, "--model.lora-rank 2 --model.lora-dropout 0.1"))
    assert not stores_the_base(stage(1, "--model.lora-rank 4 --model.lora-alpha 3"))
    stage(2, "--model.lora-rank 0")
    assert stores_the_base(stage(3, "--model.lora-rank 4 --model.dora"))
    assert stores_the_base(stage(4, "--model.lora-rank 6"))
    stage(5, "--model.lora-rank 2 --model.no-dora --model.dtype nf4")
    stage(6, "--model.lora-rank 1")  # It does not inherit the rounding.
    last = stage(7, "--model.lora-rank 0")
    cli(SHORT, "--init-from", last, "--model.dora --out refused", ok=False).refused("are for LoRA")
    assert weights(last).keys() == weights(Path("stage2")).keys()


@pytest.mark.parametrize(("flags", "processes"), [("", 1), ("--parallel fsdp --model.dora", 2)])
def test_adapters_on_an_earlier_stage_need_nothing_but_their_own_folder(run, flags, processes):
    first = stage(0, "--data.new-tokens <sum>")
    flags = f"--model.lora-rank 2 {flags}"
    reference = stage(1, flags, processes=processes)
    cli(SHORT, "--init-from", first, flags, "--out", run, before=stop_soon, processes=processes)
    shutil.rmtree(first)
    cli(SHORT, "--init-from", first, flags, "--out", run, processes=processes)
    assert_same_run(run, reference)
    load(run).export("whole", ["--dtype", "fp32"])
    assert_near(logits_of(transformers.AutoModelForCausalLM.from_pretrained("whole")), logits_of(load(run).model))
