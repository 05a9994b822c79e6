"""Distillation on synthetic rows, against TRL's divergence and plain transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny_models
import torch
import torch.nn.functional as F
import transformers
from harness import assert_same_run, assert_same_tensors, cli, series, stop_soon, summary, weights

from accel_trainer import Draw, Progress, parse
from accel_trainer.planning.gpus import Gpus
from accel_trainer.planning.rehearsal import rehearse
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.models.fused_head import divergence
from accel_trainer.tasks.lm.task import LanguageModelTask

COMMON = "--batch-size 4 --duration 4 --log.every 1 --eval.every 2 --sample.tokens 0 --precision fp32 --optim.lr 3e-3"
DISTILL = f"lm --objective distill --model.name llama --teacher teacher {COMMON}"
GIVEN = "--data.path pairs.jsonl"
OWN = "--data.path prompts.jsonl --rollout.max-tokens 6 --rollout.samples 2"
START = Progress(0, 0, 1)


@pytest.fixture(autouse=True)
def _models_and_rows(_isolated):
    tiny_models.save("llama")
    tiny_models.save("phi", "teacher", seed=1, hidden_size=64, intermediate_size=64)
    rows = [{"prompt": row["question"], "response": row["answer"]} for row in tiny_models.pairs(24)]
    tiny_models.write_rows("pairs.jsonl", rows)
    tiny_models.write_rows(
        "prompts.jsonl", [{"messages": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    )


def backward(flags):
    """The model with its gradients, the loss, and each prompt with the reply that it was trained on."""
    task = LanguageModelTask(parse(LanguageModelConfig, f"{DISTILL} {flags} --data.val-fraction 0".split()[1:]))
    model = task.build_model()
    task.frozen_models()
    indices = np.arange(4)
    drawn = task.dataset("train").batch(Draw(indices, 0 * indices, indices.astype(np.uint64), START))
    with torch.no_grad():
        (batch,) = task.make_batches(model, [drawn], START)
        if task.makes_batches:
            groups = task.objective.rollouts.sample(model, drawn.rows, 2)
            texts = [(group.row.tokens, list(reply)) for group in groups for reply in group.replies]
        else:
            examples = [task.dataset("train").examples(index)[0] for index in indices]
            texts = [(tokens[: trained.argmax()].tolist(), tokens[trained].tolist()) for tokens, trained in examples]
    loss = task.loss(model.train(), batch, START)
    (loss.total / loss.count).backward()
    return model, (loss.total / loss.count).item(), texts


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize(
    ("flags", "beta", "temperature"),
    [(GIVEN, 0, 1), (OWN, 1, 1), (f"{OWN} --distill.beta 0.2 --distill.temperature 2", 0.2, 2)],
)
def test_the_loss_and_gradients_equal_trls_on_the_same_replies(monkeypatch, flags, beta, temperature):
    """An uneven beta shows weights that are swapped, as in TRL's 3043."""
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    monkeypatch.setattr(divergence, "CPU_LOGITS", 1)
    monkeypatch.setattr(divergence, "FEWEST_ROWS", 7)
    model, loss, texts = backward(flags)
    student, teacher = map(transformers.AutoModelForCausalLM.from_pretrained, ("llama", "teacher"))

    def hidden(of):
        states = [
            of.model(torch.tensor([prompt + reply])).last_hidden_state[:, len(prompt) - 1 : -1]
            for prompt, reply in texts
        ]
        return torch.cat(states, 1)

    expected, _, _ = _chunked_divergence_loss(
        hidden(student),
        hidden(teacher).detach(),
        student.lm_head.weight,
        teacher.lm_head.weight.detach(),
        torch.ones(1, sum(len(reply) for _, reply in texts)),
        beta,
        teacher_lm_head_bias=teacher.lm_head.bias.detach(),
        temperature=temperature,
    )
    expected.backward()
    assert expected > 0.02 and loss == pytest.approx(expected.item(), abs=1e-4)
    assert_same_tensors(gradients(model), gradients(student), tolerance=1e-4)


@pytest.mark.parametrize("kind", ["gemma2", "mamba"])
def test_a_teacher_of_another_family_and_padding_gives_the_plain_kl(kind):
    """TRL's 2215. One of these caps its logits, and the other cannot take packed rows."""
    tiny_models.save(kind, "teacher", vocab_size=320)
    _, loss, texts = backward(f"{GIVEN} --data.context 96")
    size = tiny_models.tokenizer().size

    def log_probs(name):
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        logits = [model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] for prompt, reply in texts]
        return torch.cat(logits)[:, :size].log_softmax(1)

    expected = F.kl_div(log_probs("llama"), log_probs("teacher"), reduction="batchmean", log_target=True)
    assert loss == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize(("data", "parallel"), [(GIVEN, "fsdp"), (OWN, "fsdp"), (OWN, "ddp")])
def test_two_processes_take_the_updates_of_one(run, reference, data, parallel):
    flags = f"{DISTILL} {data} --optim.name sgd --optim.lr 0.1"
    cli(flags, "--out", reference)
    cli(flags, f"--parallel {parallel} --micro-batch-size 1 --out", run, processes=2)
    for name in ("train/loss", "val/loss"):
        assert series(run, name) == pytest.approx(series(reference, name), abs=1e-4)
    assert_same_tensors(weights(run), weights(reference), tolerance=1e-4)
    assert summary(run)["metrics"]["val/loss"] < summary(run)["initial_metrics"]["val/loss"]


@pytest.mark.parametrize("flags", [GIVEN, f"{OWN} --model.lora-rank 2 --distill.dtype nf4"])
def test_a_run_resumes_exactly_but_not_with_another_teacher_and_needs_none_to_be_used(run, reference, flags):
    cli(DISTILL, flags, "--out", reference)
    cli(DISTILL, flags, "--out", run, before=stop_soon)
    tiny_models.save("phi", "other", seed=2, hidden_size=64, intermediate_size=64)
    cli(DISTILL, flags, "--teacher other --out", run, ok=False).refused("teacher weights")
    cli(DISTILL, flags, "--out", run)
    assert_same_run(run, reference)
    assert json.loads(cli("evaluate", run).stdout)["val/loss"] == pytest.approx(
        summary(run)["metrics"]["val/loss"], 1e-3
    )
    assert all(64 not in tensor.shape for tensor in weights(run).values())
    Path("teacher").rename("gone")
    cli("predict", run, "What --max-tokens 3")
    rewarded = "--objective grpo --reward exact_match --rollout.max-tokens 3 --data.path other.jsonl"
    tiny_models.write_rows("other.jsonl", [{"prompt": "Say.", "answer": "Yes."}])
    assert json.loads(cli("evaluate", run, rewarded).stdout)["val/greedy_reward"] == 0


def test_a_teacher_in_fewer_bits_is_held_so_and_teaches_much_the_same():
    for held, dtype in {"fp32": torch.float32, "bf16": torch.bfloat16, "nf4": torch.uint8}.items():
        flags = f"{DISTILL} {GIVEN} --distill.dtype {held}".split()[1:]
        (teacher,) = LanguageModelTask(parse(LanguageModelConfig, flags)).frozen_models()
        assert teacher.model.layers[0].mlp.fc1.weight.dtype == dtype
    cli(DISTILL, GIVEN, "--out fp32")
    cli(DISTILL, GIVEN, "--distill.dtype nf4 --out nf4")
    losses = [series(Path(held), "train/loss")[1] for held in ("fp32", "nf4")]
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.1)


@pytest.mark.parametrize("first", ["--model.name llama --model.lora-rank 2", "--model.name llama", "--model.width 32"])
def test_a_run_teaches_a_copy_of_itself_nothing(run, first):
    cli("lm", COMMON, GIVEN, first, "--out first")
    cli("lm --objective distill --init-from first --teacher first", COMMON, GIVEN, "--optim.lr 1e-4 --out", run)
    assert series(run, "train/loss")[1] == pytest.approx(0, abs=1e-5) and series(run, "train/cross_entropy")[1] > 1


def test_training_on_prompts_can_be_validated_on_replies(run):
    tiny_models.write_rows("val.jsonl", [{"prompt": f"Say {n}.", "response": "Yes."} for n in range(3)])
    cli(DISTILL, OWN, "--data.val-path val.jsonl --score.answers 2 --score.max-tokens 3 --out", run)
    assert {"val/cross_entropy", "val/exact_match"} <= summary(run)["metrics"].keys() and series(run, "train/length")


def test_documents_are_scored_as_they_stand_though_the_first_is_blank(run):
    tiny_models.write_rows(
        "text.jsonl", [{"text": ""}, *({"text": row["question"] * 9} for row in tiny_models.pairs(30))]
    )
    cli(DISTILL, "--data.path text.jsonl --data.context 16 --rollout.max-tokens 4", ok=False).refused(
        "nothing is sampled"
    )
    cli(DISTILL, "--data.path text.jsonl --data.context 16 --out", run)
    assert series(run, "train/cross_entropy")[1] > 1


def test_a_teacher_with_another_tokenizer_is_refused(run):
    words = transformers.AutoTokenizer.from_pretrained("teacher")
    words.train_new_from_iterator(["other words entirely"] * 9, 300).save_pretrained("teacher")
    cli(DISTILL, GIVEN, "--out", run, ok=False).refused("--teacher", "another tokenizer")
    cli(DISTILL, GIVEN, "--teacher ./absent/x --out", run, ok=False).refused("--teacher", "does not exist")
    assert not run.exists()


@pytest.mark.parametrize("data", [GIVEN, OWN])
def test_plan_counts_the_teacher_and_its_shards(data):
    tiny_models.save("phi", "teacher", vocab_size=320, hidden_size=64, intermediate_size=512, num_hidden_layers=8)

    def weight_bytes(flags):
        task = LanguageModelTask(parse(LanguageModelConfig, f"{DISTILL} {data} {flags}".split()[1:]))
        return rehearse(task, Gpus(2, "h100", 80)).training.weights

    models = map(transformers.AutoModelForCausalLM.from_pretrained, ("llama", "teacher"))
    assert weight_bytes("") == 4 * sum(model.num_parameters() for model in models)
    assert weight_bytes("--distill.dtype bf16") < 0.6 * weight_bytes("")
    assert weight_bytes("--parallel fsdp") < 0.6 * weight_bytes("")
