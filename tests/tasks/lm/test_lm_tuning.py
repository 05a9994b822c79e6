"""Models that see the future, vocabularies, new tokens, LoRA's options and revisions."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny_models
import torch
import torch.nn.functional as F
import transformers
from harness import assert_same_run, assert_same_tensors, cli, stop_soon, summary, weights
from torch import nn

from accel_trainer import Draw, Progress, UsageError, parse
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.task import LanguageModelTask

NEW = ["<sum>", "</sum>"]
ROWS = [{"prompt": f"What is {n} and 1?", "response": f"<sum>{n + 1}</sum>"} for n in range(12)]
CHATS = [
    {"messages": [{"role": "user", "content": f"Say {n}."}, {"role": "assistant", "content": "Yes."}]} for n in "123"
]
ENDING_IN_DONE = tiny_models.CHATML.replace("eos_token", "'<done>'")
DATA = "--data.path rows.jsonl --data.val-path rows.jsonl --precision fp32 --sample.tokens 0"
SHORT = "--batch-size 4 --duration 4 --log.every 1 --optim.lr 0.01"
LORA = "--model.lora-rank 2"
WITH_NEW = "--data.new-tokens " + " ".join(NEW)


@pytest.fixture(autouse=True)
def _rows():
    tiny_models.write_rows("rows.jsonl", ROWS)


def save(kind, folder="base", spare=0, words=None, **settings):
    """With so many rows more than its tokenizer has tokens."""
    words = words or tiny_models.tokenizer().inner
    usual = {"vocab_size": len(words) + spare, "bos_token_id": None, "eos_token_id": 0, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(kind, **usual | tiny_models.SETTINGS.get(kind, {}) | settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return model


def built(flags, name="base"):
    task = LanguageModelTask(parse(LanguageModelConfig, f"--model.name {name} {DATA} {flags}".split()))
    task.dataset("train")
    return task, task.build_model()


def first_batch(task):
    indices = np.arange(3)
    return task.dataset("train").batch(Draw(indices, indices * 0, indices, Progress(0, 0, 1)))


def trained(model):
    return {name for name, weight in model.named_parameters() if weight.requires_grad and "lora_" not in name}


def lm(out, *flags, name="base", **options):
    return cli("lm --model.name", name, DATA, SHORT, "--out", out, *flags, **options)


def record(run):
    return json.loads((run / "last/transformers.json").read_text())


# Seeing the future

BERT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize("zero_head", [False, True])
def test_an_encoder_is_refused_until_its_attention_is_causal(zero_head):
    for is_decoder in (True, False):
        model = save("bert", **BERT, is_decoder=is_decoder, initializer_range=0.02, tie_word_embeddings=False)
        if zero_head:
            nn.init.zeros_(model.get_output_embeddings().weight)
            model.save_pretrained("base")
        if is_decoder:
            assert_same_tensors(built("")[1].state_dict(), model.state_dict())
    with pytest.raises(UsageError, match=r"sees the future.*is_decoder"):
        built("")


class Mixer(nn.Module):
    """Causal unless `flaw` says otherwise. It has dropout, a zero head and an auxiliary loss, and gives no logits."""

    flaw = None

    def __init__(self, vocab_size):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, 8)
        self.convolution = nn.Conv1d(8, 8, 3)
        self.recurrent = nn.GRU(8, 4, batch_first=True, bidirectional=True)
        self.gate = nn.Parameter(torch.zeros(1))
        self.head = nn.Linear(8, vocab_size, bias=False)
        nn.init.zeros_(self.head.weight)
        self.drawn = random.random(), np.random.rand()

    def forward(self, input_ids, labels):
        x = F.dropout(self.embedding(input_ids), 0.1)  # In evaluation mode too.
        x = x + self.convolution(F.pad(x.mT, (1, 1) if self.flaw == "centred" else (2, 0))).mT
        forwards, backwards = self.recurrent(x)[0].chunk(2, -1)
        x = x + self.gate * torch.cat([forwards, backwards if self.flaw == "backwards" else forwards], -1)
        loss = F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())
        return {"loss": loss + 0.1 * x.square().mean()}


@pytest.mark.parametrize(("flaw", "flags"), [("centred", ""), ("backwards", ""), (None, "--model.labels unshifted")])
def test_an_own_model_that_sees_the_future_is_refused(monkeypatch, flaw, flags):
    monkeypatch.setattr(Mixer, "flaw", flaw)
    with pytest.raises(UsageError, match="sees the future"):
        built(flags, name=f"{__name__}:Mixer")


def test_the_probe_passes_a_causal_model_and_changes_no_random_draw(caplog):
    task, _ = built("", name=f"{__name__}:Mixer")
    models = []
    for build in (task.build_model, lambda: Mixer(task.tokenizer.size)):
        transformers.set_seed(5)
        models.append((build(), torch.rand(1)))
    (ours, next_draw), (plain, plain_next_draw) = models
    assert_same_tensors(ours.state_dict(), plain.state_dict())
    assert (ours.drawn, next_draw) == (plain.drawn, plain_next_draw) and "future" not in caplog.text


def test_a_stored_run_that_sees_the_future_opens_with_a_warning_but_starts_no_new_stage(run, reference):
    save("bert", **BERT)
    lm(run, before=no_probe)
    assert "sees the future" in cli("evaluate", run).stderr
    lm(reference, "--init-from", run, ok=False).refused("sees the future")


def no_probe():
    from accel_trainer.tasks.lm.models import causality

    causality.require_causal = lambda *arguments: None


# Vocabularies


def test_a_tokenizer_with_an_id_that_the_model_lacks_trains_and_exports(run):
    words = tiny_models.tokenizer().inner
    words.add_tokens(["<image>"])
    save("gemma3_text", spare=-1, words=words)
    lm(run)
    cli("export", run, "--to out")
    assert transformers.AutoConfig.from_pretrained("out").vocab_size == len(words) - 1


def test_a_foreign_tokenizer_is_refused():
    save("llama", spare=-3)
    tiny_models.tokenizer().inner.save_pretrained("larger")
    with pytest.raises(UsageError, match="model's own"):
        LanguageModelTask(
            parse(LanguageModelConfig, f"--model.name base {DATA} --data.tokenizer larger".split())
        ).build_model()
    with pytest.raises(UsageError, match="numbers them otherwise"):
        built("--data.tokenizer bpe --data.vocab-size 260")


# New tokens


@pytest.mark.parametrize(("kind", "spare"), [("llama", 0), ("phi", 1), ("phi", 5)])
def test_new_tokens_take_spare_rows_first_and_start_at_the_mean(kind, spare):
    base = save(kind, spare=spare)
    known = len(base.get_input_embeddings().weight) - spare
    _, model = built(WITH_NEW)
    for name, before in base.state_dict().items():
        after = model.state_dict()[name]
        if len(before) == known + spare:
            assert len(after) == known + max(spare, 2) and torch.equal(after[:known], before[:known])
            torch.testing.assert_close(after[known : known + 2], before[:known].mean(0).expand_as(after[:2]))
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (kind == "llama")


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("llama", WITH_NEW),
        ("phi", WITH_NEW),
        ("gemma2", WITH_NEW + " --model.lora-targets embed_tokens lm_head"),
        ("phi", "--model.lora-targets lm_head --model.lora-dropout 0.5"),
        ("llama", "--model.trained-modules embed_tokens"),
    ],
)
def test_under_lora_the_fused_loss_has_the_gradients_of_the_models_own_logits(kind, flags):
    save(kind, spare=tiny_models.VOCABULARY)
    task, model = built(f"{LORA} --data.no-pack {flags}")
    learning = [weight for weight in model.train().parameters() if weight.requires_grad]
    for weight in learning:
        nn.init.normal_(weight, std=0.1)
    batch = first_batch(task)
    torch.manual_seed(0)
    expected = F.cross_entropy(model(batch["input_ids"]).logits.flatten(0, 1), batch["targets"].flatten())

    sizes = []
    model.get_output_embeddings().register_forward_hook(lambda module, inputs, output: sizes.append(output.numel()))
    torch.manual_seed(0)
    loss = task.adapter.losses(model, batch).cross_entropy
    assert sizes == [0] and loss.item() == pytest.approx(expected.item(), abs=1e-5)
    gradients = torch.autograd.grad(loss, learning)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, learning), atol=1e-5, rtol=1e-3)
    assert all(gradient.any() for gradient in gradients)


def test_under_lora_only_the_new_rows_are_stored_and_a_resume_ddp_and_fsdp_agree(run, reference):
    save("qwen3")
    flags = f"{LORA} {WITH_NEW} --optim.name sgd --optim.lr 0.1"
    lm(reference, flags)
    rows = {name: value for name, value in weights(reference).items() if "lora_" not in name}
    assert [value.shape for value in rows.values()] == [(2, 16)] * 2 and all(value.all() for value in rows.values())

    lm(run, flags, before=stop_soon)
    for parallel in ("ddp", "fsdp"):
        shutil.copytree(run, parallel)
        lm(parallel, flags, "--parallel", parallel, processes=2)
        assert_same_tensors(weights(Path(parallel)), weights(reference), tolerance=1e-5)
    lm(run, flags)
    assert_same_run(run, reference)

    save("qwen3", initializer_range=0.1)
    cli("evaluate", run, ok=False).refused("no longer has the weights")


@pytest.mark.parametrize("flags", ["", LORA + " --model.lora-targets q_proj lm_head"])
def test_a_later_stage_keeps_what_was_learnt_and_adds_its_own_tokens(run, reference, flags):
    known = save("phi", spare=1).config.vocab_size - 1
    lm(reference, flags, "--data.new-tokens <sum>")
    lm(run, flags, "--data.new-tokens </sum> <more> --optim.lr 0 --data.split-by position --init-from", reference)
    before, after = weights(reference, "best"), weights(run)
    for name, value in before.items():
        assert torch.equal(after[name][: len(value)], value)
    if flags:
        assert record(run)["learnt_tokens"] == [known, known + 1, known + 2]
        assert not after["token_rows.head.weight"][1:].any()
    else:
        torch.testing.assert_close(after["lm_head.weight"][-2:], before["lm_head.weight"].mean(0).expand(2, -1))
    assert json.loads(cli("evaluate", run).stdout) == pytest.approx(summary(run)["metrics"])


def test_a_model_from_scratch_has_rows_for_new_tokens():
    known = save("llama").config.vocab_size
    task, model = built(WITH_NEW + " --model.no-pretrained")
    task.adapter.losses(model, first_batch(task)).cross_entropy.backward()
    assert len(model.lm_head.weight) == known + 2 and model.lm_head.weight.grad[known:].all()


# Markers that the base model never learnt


def save_with_marker(row):
    words = tiny_models.tokenizer(ENDING_IN_DONE).inner
    words.add_tokens(["<done>", *(f"<reserved{n}>" for n in range(9))], special_tokens=True)
    model = save("qwen3", words=words)
    rows = model.lm_head.weight.detach()[-10:]
    if row == "shared":
        rows.copy_(rows[0] + 1e-4 * torch.randn_like(rows))
    elif row == "zero":
        rows[0] = 0
    model.save_pretrained("base")
    tiny_models.write_rows("rows.jsonl", CHATS)
    return words.convert_tokens_to_ids("<done>")


@pytest.mark.parametrize(("row", "learns"), [("zero", True), ("trained", False)])
def test_a_markers_row_trains_under_lora_only_if_the_base_never_learnt_it(row, learns):
    save_with_marker(row)
    assert bool(trained(built(LORA)[1])) == learns


def test_lora_learns_to_end_its_turn_with_an_untrained_marker_and_so_does_the_export(run):
    marker = save_with_marker("shared")
    assert "never learnt <done>" in lm(run, "--model.lora-rank 8 --duration 50 --optim.lr 0.03 --log.every 50").output
    assert record(run)["learnt_tokens"] == [marker]
    cli("export", run, "--to out")
    words = transformers.AutoTokenizer.from_pretrained("out")
    model = transformers.AutoModelForCausalLM.from_pretrained("out")
    prompt = words.apply_chat_template(CHATS[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=20)
    assert words.decode(tokens[0, prompt.input_ids.shape[1] :]) == "Yes.<done>"
    assert model(tokens[:, :-1]).logits[0, -1].softmax(0)[marker] > 0.5  # With frozen rows, at most 0.1.


# LoRA's options


def test_trained_modules_train_in_full_without_adapters_and_ties_hold():
    save("llama")
    _, model = built(LORA + " --model.trained-modules lm_head norm layers.0.mlp")
    mlp = {f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up", "down")}
    assert trained(model) == {"model.embed_tokens.weight", "model.norm.weight", *mlp}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    adapted = {name.split(".")[2] for name in model.state_dict() if "mlp" in name and "lora_" in name}
    assert adapted == {"1"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.trained-modules nrom", "nrom: the model has no such module.*input_layernorm"),
        ("--model.lora-targets q_proj w_proj", "--model.lora-targets w_proj: no such layer.*v_proj"),
        ("--model.lora-targets q_proj up_proj --model.trained-modules mlp", "up_proj: no such layer"),
        ("--model.revision v2", "is a folder"),
    ],
)
def test_a_name_that_matches_nothing_is_refused(flags, message):
    save("llama")
    with pytest.raises(UsageError, match=message):
        built(f"{LORA} {flags}")


# Revisions


def test_a_run_keeps_to_the_commit_that_it_began_with(run):
    """The hub is a cache, made here, that is read offline."""
    repository = Path("hub/models--someone--tiny")
    first, second = "a" * 40, "b" * 40
    save("llama", repository / "snapshots" / first)
    save("llama", repository / "snapshots" / second, initializer_range=0.1)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(second)
    (repository / "refs/stable").write_text(first)
    options = {"name": "someone/tiny", "before": offline_hub}
    lm(run, LORA, "--model.revision stable --duration 2", **options)
    assert record(run)["commit"] == first

    (repository / "refs/stable").write_text(second)
    lm(run, LORA, "--model.revision stable", **options)
    assert summary(run)["resumed_from"] == 2
    assert json.loads(cli("evaluate", run, before=offline_hub).stdout) == pytest.approx(summary(run)["metrics"])
    cli("export", run, "--to out --adapter", before=offline_hub)
    assert json.loads(Path("out/adapter_config.json").read_text())["revision"] == first
    assert 'base_model: "someone/tiny"' in Path("out/README.md").read_text()


def offline_hub():
    """The library has been imported by now, and has read its variables."""
    from huggingface_hub import constants

    constants.HF_HUB_OFFLINE = True
    constants.HF_HUB_CACHE = str(Path("hub").absolute())
