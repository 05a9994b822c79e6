"""DPO on synthetic pairs, against TRL's DPOTrainer and plain transformers."""

import json
import math
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tiny_models
import torch
import torch.nn.functional as F
import transformers
from harness import (
    Word,
    assert_same_run,
    assert_same_tensors,
    checkpoint,
    cli,
    events,
    logged,
    series,
    steps_saved,
    stop_soon,
    summary,
    weights,
)
from safetensors.torch import load_file

from accel_trainer import Draw, Progress, RunMode, UsageError, parse
from accel_trainer.loop import starting_pass, trainer
from accel_trainer.loop.auto_batch import GpuMemory
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.objectives.dpo import DpoObjective
from accel_trainer.tasks.lm.objectives.reference import Reference
from accel_trainer.tasks.lm.task import LanguageModelTask

LN_2 = math.log(2)
BETA = 0.3
COMMON = f"lm --batch-size 4 --duration 4 --log.every 1 --sample.tokens 0 --precision fp32 --dpo.beta {BETA}"
PAIRS = "--data.path pairs.jsonl --data.val-fraction 0.25 --data.split-by position"
DPO = f"{COMMON} {PAIRS} --model.name llama --optim.lr 3e-3"
LORA = "--model.lora-rank 2"


def preferences(count, first=0):
    """The chosen answer is the longer in some, the shorter in others, and as long in the rest."""
    return [
        {
            "prompt": f"What is {n} and {n % 7}?" + " Say." * (n % 4),
            "chosen": " It is 1." + " Yes." * (n % 3),
            "rejected": " It is 2." + " Yes." * (n % 2),
        }
        for n in range(first, first + count)
    ]


def as_chats(row):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {field: [{"role": roles[field], "content": text}] for field, text in row.items()}


@pytest.fixture(autouse=True)
def _model_and_pairs(_isolated):
    tiny_models.save("llama")
    tiny_models.write_rows("pairs.jsonl", preferences(20))
    tiny_models.write_rows("other.jsonl", preferences(5, first=30))


def empty_cache(name):
    return {"ACCEL_TRAINER_CACHE": Path(f"cache-{name}").absolute()}


def evaluated(*argv, **options):
    """The metrics, without the name of their split."""
    metrics = json.loads(cli("evaluate", *argv, "--precision fp32", **options).stdout)
    return {name.partition("/")[2]: value for name, value in metrics.items()}


def llama(run=None, name="best"):
    """The base model, with the run's weights or adapters."""
    model = transformers.AutoModelForCausalLM.from_pretrained("llama")
    if run is None:
        return model
    stored = weights(run, name)
    if any("lora" in key for key in stored):
        import peft

        adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear"))
        assert not model.load_state_dict(stored, strict=False).unexpected_keys
        return adapted
    model.load_state_dict(stored)
    return model


@torch.no_grad()
def plain_metrics(policy, reference, rows):
    """One answer at a time, from all the logits."""
    words = transformers.AutoTokenizer.from_pretrained("llama")

    def reward_and_length(row, side):
        chats = as_chats(row)
        start = len(words.apply_chat_template(chats["prompt"], add_generation_prompt=True)["input_ids"])
        tokens = torch.tensor(words.apply_chat_template(chats["prompt"] + chats[side])["input_ids"])
        before, after = (
            F.cross_entropy(model(tokens[None]).logits[0, start - 1 : -1], tokens[start:], reduction="sum")
            for model in (reference, policy)
        )
        return [BETA * (before - after).item(), len(tokens) - start]

    chosen, rejected = (torch.tensor([reward_and_length(row, side) for row in rows]) for side in ("chosen", "rejected"))
    margins, extra_tokens = (chosen - rejected).T
    metrics = {
        "loss": -F.logsigmoid(margins),
        "reward_accuracy": (margins > 0).float(),
        "reward_margin": margins,
        "longer_accuracy": (1 + extra_tokens.sign()) / 2,
    }
    return pytest.approx({name: values.mean().item() for name, values in metrics.items()}, abs=1e-4)


@pytest.mark.parametrize("lora", ["", LORA])
@pytest.mark.parametrize("conversational", [True, False])
def test_the_loss_and_gradients_equal_trls_after_the_policy_has_moved(run, conversational, lora):
    import datasets
    import trl

    rows = [as_chats(row) if conversational else row for row in preferences(8)]
    tiny_models.write_rows("pairs.jsonl", rows)
    form = [] if conversational else ["--data.chat-template", "none", "--data.separator", Word("")]
    cli(DPO, lora, "--data.val-fraction 0 --duration 2", *form, "--out", run)

    model, loss = after_a_backward_pass(run, len(rows))

    theirs = trl.DPOTrainer(
        llama(run, "last"),
        llama(),
        trl.DPOConfig("trl", beta=BETA, bf16=False, use_cpu=True, gradient_checkpointing=False, report_to=[]),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained("llama", pad_token=tiny_models.END),
    )
    expected = theirs.compute_loss(theirs.model.train(), theirs.data_collator(list(theirs.train_dataset)))
    expected.backward()

    assert abs(expected.item() - LN_2) > 0.02
    assert (loss.total / loss.count).item() == pytest.approx(expected.item(), abs=1e-4)
    for name, in_trl in {"reward_accuracy": "rewards/accuracies", "reward_margin": "rewards/margins"}.items():
        assert [(loss.parts[name] / loss.count).item()] == pytest.approx(theirs._metrics["train"][in_trl], abs=1e-4)
    assert_same_tensors(gradients(model), gradients(theirs.model), tolerance=1e-4)
    assert max(gradient.abs().max() for gradient in gradients(model).values()) > 0.1


@pytest.mark.parametrize("terms", [{"ipo": 1}, {"sigmoid_norm": 1}, {"sigmoid": 1, "sft": 0.5}])
def test_each_variant_has_trls_loss_and_gradients(run, terms):
    """TRL's sft is a mean over a batch's tokens, which a split batch would not keep. So it gets a pair at a time."""
    import datasets
    import trl

    rows = [as_chats(row) for row in preferences(4)]
    tiny_models.write_rows("pairs.jsonl", rows)
    flags = [f"{name}={weight}" for name, weight in terms.items()]
    cli(DPO, "--data.val-fraction 0 --duration 2 --dpo.loss", *flags, "--out", run)
    model, loss = after_a_backward_pass(run, len(rows))

    asked = {"loss_type": list(terms), "loss_weights": list(terms.values()), "beta": BETA}
    theirs = trl.DPOTrainer(
        llama(run, "last"),
        llama(),
        trl.DPOConfig("trl", bf16=False, use_cpu=True, gradient_checkpointing=False, report_to=[], **asked),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained("llama", pad_token=tiny_models.END),
    )
    batches = [theirs.data_collator([pair]) for pair in theirs.train_dataset]
    expected = sum(theirs.compute_loss(theirs.model.train(), batch) for batch in batches) / len(rows)
    expected.backward()
    assert (loss.total / loss.count).item() == pytest.approx(expected.item(), abs=1e-4)
    assert_same_tensors(gradients(model), gradients(theirs.model), tolerance=1e-4)
    assert max(gradient.abs().max() for gradient in gradients(model).values()) > 0.005


@pytest.mark.parametrize("terms", ["hinge", "sft", "ipo ipo", "sigmoid sft=0", "sigmoid=x"])
def test_a_loss_that_is_not_one_is_refused(terms):
    with pytest.raises(UsageError, match=r"--dpo\.loss"):
        parse(LanguageModelConfig, ["--dpo.loss", *terms.split()])


def after_a_backward_pass(run, pairs):
    """The model of the run's second update, with the gradients of its loss on the first pairs, and that loss."""
    task = LanguageModelTask(parse(LanguageModelConfig, [], stored=run / "config.json"))
    task.run_mode = RunMode(stored=checkpoint(run, 2), resuming=True)
    model = task.build_model().train()
    task.load_weights(model, weights(run))
    indices = np.arange(pairs)
    loss = task.loss(model, task.dataset("train").batch(Draw(indices, 0 * indices, indices, Progress(0, 0, 1))), None)
    (loss.total / loss.count).backward()
    return model, loss


def gradients(model):
    trained = {name: weight for name, weight in model.named_parameters() if weight.grad is not None}
    return {name.removeprefix("base_model.model."): weight.grad for name, weight in trained.items()}


def test_packing_accumulation_processes_and_sharding_change_nothing(reference):
    flags = f"{DPO} --optim.name sgd --optim.lr 0.02 --eval.batch-size 2"  # Adam would blow up the rounding errors.
    cli(flags, "--out", reference)
    assert series(reference, "train/loss")[1] == pytest.approx(LN_2, abs=1e-5)
    assert summary(reference)["initial_metrics"]["val/loss"] == pytest.approx(LN_2, abs=1e-5)
    assert summary(reference)["pairs_seen"] == 16
    final = {name.removeprefix("val/"): value for name, value in summary(reference)["metrics"].items()}
    assert final == plain_metrics(llama(reference), llama(), preferences(20)[15:])

    ways = {"padded": ("--data.no-pack --micro-batch-size 2", 1), "ddp": ("", 2), "fsdp": ("--parallel fsdp", 2)}
    for name, (way, processes) in ways.items():
        run = Path(name)
        cli(flags, way, "--out", run, processes=processes, env=empty_cache(name))
        assert_same_tensors(weights(run), weights(reference), tolerance=1e-5)
        for metric in ("train/loss", "train/reward_margin", "val/loss", "val/longer_accuracy"):
            assert series(run, metric) == pytest.approx(series(reference, metric), abs=1e-4)


def test_a_resume_is_exact_and_evaluate_works_without_the_cache_or_the_base_weights(run, reference):
    flags = f"{DPO} --ema.decay 0.5 --data.test-path other.jsonl"
    cli(flags, "--out", reference)
    cli(flags, "--out", run, before=stop_soon)
    assert summary(run)["step"] == 1
    shutil.rmtree("llama")
    tiny_models.write_rows("unseen.jsonl", [{"prompt": "Why?", "chosen": "Yes.", "rejected": "No."}])
    resumed = cli(flags, "--model.name", Path("llama").absolute(), "--out", run, env=empty_cache("resume"))
    assert "reference log-probabilities" not in resumed.output
    assert_same_run(run, reference)
    scores = json.loads(cli("evaluate", run, "--precision fp32", env=empty_cache("evaluate")).stdout)
    assert scores == pytest.approx(summary(run)["metrics"]) and "test/reward_accuracy" in scores
    cli("evaluate", run, "--data.path unseen.jsonl", ok=False).refused("the model that it began as")


def stop_in_the_pass():
    """After its second batch."""
    trainer.START_GRACE_SECONDS = 0
    compute = Reference.compute

    def compute_and_stop(self, model, batch):
        if batch["pairs"][0] > 0:
            os.kill(os.getpid(), signal.SIGTERM)
        return compute(self, model, batch)

    Reference.compute = compute_and_stop


def save_after_every_batch():
    starting_pass.SAVE_SECONDS = 0


def test_the_reference_is_computed_once_across_a_stop_and_a_second_run(run, reference):
    flags = f"{DPO} --eval.batch-size 4"
    whole = cli(flags, "--out", reference, env=empty_cache("whole"), before=save_after_every_batch)
    assert "train: 12/15" in whole.output
    cli(flags, "--out", run, before=stop_in_the_pass)
    assert (summary(run)["status"], steps_saved(run)) == ("preempted", [])
    assert "7 of 15 examples are left" in cli(flags, "--out", run).output
    assert_same_run(run, reference)

    second = cli(flags, "--optim.lr 1e-3 --duration 1 --out second").output
    assert "Computing" not in second and "from the data cache" in second
    assert "15 of 15 examples are left" in cli(flags, "--precision bf16 --duration 1 --out in-bf16").output
    tiny_models.save("llama", seed=1)
    assert "15 of 15 examples are left" in cli(flags, "--duration 1 --out other-weights").output


def test_splits_of_one_file_that_are_equal_in_size_keep_their_own_references(run):
    rows = [{"prompt": f"{n} and {n}?", "chosen": " It is 1.", "rejected": " It is 2."} for n in range(2, 10)]
    tiny_models.write_rows("pairs.jsonl", rows)
    cli(DPO, "--data.val-fraction 0.5 --duration 1 --out", run)
    assert series(run, "train/loss")[1] == pytest.approx(LN_2, abs=1e-5)
    assert series(run, "val/loss")[0] == pytest.approx(LN_2, abs=1e-5)


@pytest.mark.parametrize("lora", ["", LORA])
def test_other_pairs_are_scored_against_the_weights_that_each_stage_began_with(lora):
    first, second = Path("first"), Path("second")
    other = preferences(5, first=30)
    cli(DPO, lora, "--out", first)
    assert evaluated(first, "--data.path other.jsonl") == plain_metrics(llama(first), llama(), other)

    cli(DPO, "--init-from first --out", second)
    assert series(second, "train/loss")[1] == pytest.approx(LN_2, abs=1e-5)
    assert evaluated(second, "--data.path other.jsonl") == plain_metrics(llama(second), llama(first), other)

    cli("evaluate second --data.path other.jsonl --init-from second", ok=False).refused("no longer has those weights")
    first.rename("moved")
    cli("evaluate second --data.path other.jsonl", ok=False).refused("does not exist", "--init-from")


def test_a_model_that_dpo_has_not_trained_is_its_own_reference_and_can_start_a_stage(run):
    assert evaluated("llama --data.path other.jsonl")["loss"] == pytest.approx(LN_2, abs=1e-5)
    cli(COMMON, PAIRS, "--objective sft --model.width 16 --data.tokenizer byte --out sft")
    assert evaluated("sft --objective dpo --data.path other.jsonl")["loss"] == pytest.approx(LN_2, abs=1e-5)
    cli(COMMON, PAIRS, "--init-from sft --duration 8 --out", run)
    assert series(run, "train/loss")[1] == pytest.approx(LN_2, abs=1e-5)
    assert summary(run)["metrics"]["val/loss"] < LN_2 - 0.001


@pytest.mark.parametrize(("kind", "settings"), [("gpt2", "resid_pdrop attn_pdrop"), ("llama", "attention_dropout")])
def test_a_models_own_dropout_is_off_unless_it_is_asked_for(run, kind, settings):
    config = tiny_models.save(kind) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | dict.fromkeys(settings.split(), 0.5)))
    flags = f"{DPO} --model.name {kind} --duration 1"
    cli(flags, "--out", run)
    assert series(run, "train/reward_margin")[1] == pytest.approx(0, abs=1e-5)
    assert "--model.dropout 0.5 adds noise" in cli(flags, "--model.dropout 0.5 --out asked").output
    assert abs(series(Path("asked"), "train/reward_margin")[1]) > 1e-3


def test_debug_computes_the_reference_only_for_the_pairs_that_it_uses(run):
    tiny_models.write_rows("pairs.jsonl", preferences(200))
    flags = DPO.replace("--data.path pairs.jsonl", "--data.mix pairs.jsonl=1 other.jsonl=1")
    output = cli(flags, "--debug --out", run, before=count_the_pairs).output
    assert len(Path("counted").read_text()) == trainer.DEBUG_UPDATES * 4 + trainer.DEBUG_EXAMPLES
    assert "Finished at update 3" in output and "loss 0.6931" in output and "nan" not in output


def count_the_pairs():
    compute = Reference.compute

    def counting(self, model, batch):
        with Path("counted").open("a") as file:
            file.write("." * len(batch["pairs"]))
        return compute(self, model, batch)

    Reference.compute = counting


def pretend_a_roomy_gpu():
    def peak(self, work):
        work()
        return 1.0

    GpuMemory.capacity = lambda self: 1e12
    GpuMemory.peak = peak


def test_a_mix_with_an_automatic_micro_batch_trains_as_with_a_fixed_one(run, reference):
    flags = DPO.replace("--data.path pairs.jsonl", "--data.mix pairs.jsonl=1 other.jsonl=1") + " --precision fp16"
    cli(flags, "--out", reference)
    cli(flags, "--micro-batch-size auto --out", run, before=pretend_a_roomy_gpu, env=empty_cache("auto"))
    assert_same_run(run, reference)
    at_start = [values[0] for name, values in logged(run).items() if name.startswith("val/loss")]
    assert at_start == pytest.approx([LN_2] * 3, abs=0.01)
    assert series(run, "train/loss")[1] == pytest.approx(LN_2, abs=0.01)


def spoil_the_first_losses(count):
    loss = DpoObjective.loss
    factors = [math.nan] * count

    def spoilt(self, model, batch, split="train"):
        result = loss(self, model, batch, split)
        if model.training and factors:
            result.total = result.total * factors.pop()
        return result

    DpoObjective.loss = spoilt


def test_a_rollback_to_the_start_keeps_the_reference(run):
    cli(DPO, "--guard.max-bad-updates 2 --checkpoint.keep 9 --out", run, before=partial(spoil_the_first_losses, 2))
    assert [event["step"] for event in events(run, "rollback")] == [0]
    assert series(run, "train/loss")[1] == pytest.approx(LN_2, abs=1e-5)
    first, last = (load_file(checkpoint(run, step) / "reference.safetensors") for step in (0, 4))
    assert_same_tensors(first, last)
    assert len(first) == 2 and all((log_probs < 0).all() for log_probs in first.values())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", ["random weights", "--init-from"]),
        ("--model.name llama --model.no-pretrained", ["random weights"]),
        ("--model.name own_models:anything", ["only a mean loss"]),
        ("--model.name llama --eval.metric perplexity", ["DPO gives no perplexity"]),
        ("--model.name llama --objective sft --eval.metric reward_accuracy", ["is DPO's"]),
    ],
)
def test_what_makes_no_sense_is_refused_before_anything_is_tokenised(run, flags, words):
    result = cli(COMMON, PAIRS, flags, "--out", run, ok=False).refused(*words)
    assert "train tokens" not in result.output and not run.exists()
