"""GRPO on synthetic prompts: against TRL's GRPOTrainer, across processes and stops, and with rewards that misbehave."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from harness import assert_same_run, assert_same_tensors, cli, events, series, steps_saved, stop_soon, summary, weights

from accel_trainer import Draw, Progress, UsageError, parse
from accel_trainer.planning.gpus import Gpus
from accel_trainer.planning.rehearsal import rehearse
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.task import LanguageModelTask

VOCABULARY = tiny_models.tokenizer().size
ROWS = "--data.path prompts.jsonl --rollout.max-tokens 6 --rollout.samples 4 --sample.tokens 0 --precision fp32"
SHORT = f"lm --objective grpo {ROWS} --batch-size 4 --duration 4 --log.every 1 --eval.every 2 --optim.lr 3e-3"
GRPO = f"{SHORT} --model.name llama --reward rewards.py:letters"
LORA = "--model.lora-rank 2"
START = Progress(0, 0, 1)

REWARDS = """
import asyncio, json, os, random, re, signal, time

def text(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]

def letters(completions, **others):
    return [sum(map(str.isalpha, text(each))) / 10 for each in completions]

def sometimes(completion_ids, number, **others):
    return [None if (ids[0] + n) % 3 == 0 else float(ids[-1] % 5) for ids, n in zip(completion_ids, number)]

def only_even(completions, number, **others):
    return [len(text(each)) * (n % 2 == 0) for each, n in zip(completions, number)]

def noisy(completions, **others):
    return [random.random() for _ in completions]

def unrepeatable(completions, **others):
    return [random.SystemRandom().random() for _ in completions]

def seldom(completions, number, **others):
    return [len(each[0]["content"]) * (n % 6 == 5) for each, n in zip(completions, number)]

def late(completions, trainer_state, **others):
    return [value * (trainer_state.global_step > 11) for value in letters(completions)]

def constant(completions):
    return [1] * len(completions)

def brevity(completion_ids, **others):
    return [-len(ids) - (ids[0] != 0) * (1 + ids[0] / 300) for ids in completion_ids]

def recording(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **columns):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # As checkers of mathematics do, which only the main thread may.
    with open("calls.jsonl", "a") as file:
        call = {"prompts": prompts, "completions": completions, "ids": completion_ids, "columns": columns}
        print(json.dumps(call | {"step": trainer_state.global_step}), file=file)
    return letters(completions)

async def awaited(completions, **others):
    await asyncio.sleep(0.01)
    return letters(completions)

def faulty(completions, trainer_state, **others):
    if os.path.exists("fault") and trainer_state.global_step == 2 and os.environ.get("RANK", "1") == "1":
        return eval(open("fault").read())
    return letters(completions)
"""


def prompts(count=24):
    return [
        {"prompt": [{"role": "user", "content": row["question"]}], "number": n}
        for n, row in enumerate(tiny_models.pairs(count))
    ]


@pytest.fixture(autouse=True)
def _model_and_prompts(_isolated):
    tiny_models.save("llama", vocab_size=VOCABULARY)
    tiny_models.write_rows("prompts.jsonl", prompts())
    Path("rewards.py").write_text(REWARDS)


def task_for(flags):
    return LanguageModelTask(parse(LanguageModelConfig, flags.split()[1:]))


def draw(task, count):
    indices = np.arange(count)
    return task.dataset("train").batch(Draw(indices, 0 * indices, indices.astype(np.uint64), START))


def sampled(task, model, count=4):
    with torch.no_grad():
        return task.objective.rollouts.sample(model.eval(), draw(task, count).rows, task.config.rollout.samples)


def backward(task, model, groups):
    objective = task.objective
    batch = objective.batch_of(objective.rewards.judge(groups, START))
    if task.config.grpo.beta:
        with torch.no_grad():
            batch = objective.with_reference(model, batch)
    loss = task.loss(model.train(), batch, START)
    (loss.total / loss.count).backward()
    return (loss.total / loss.count).item(), batch


def gradients(model):
    found = {name.removeprefix("base_model.model."): each.grad for name, each in model.named_parameters()}
    return {name: gradient for name, gradient in found.items() if gradient is not None}


def calls():
    return [json.loads(line) for line in Path("calls.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("kind", "flags", "beta", "temperature"),
    [
        ("llama", "", 0, 1),
        ("llama", LORA, 0.5, 0.7),
        ("llama", "--data.no-pack", 0.5, 1),
        ("gpt2", "", 0, 1),
        ("gemma2", "", 0.5, 1.5),
    ],
)
def test_the_loss_and_gradients_equal_trls_on_the_same_samples(kind, flags, beta, temperature):
    import datasets
    import peft
    import trl

    tiny_models.save(kind, "model", vocab_size=VOCABULARY)
    rows = prompts(4)
    if kind == "gpt2":  # TRL's padding on the left would move its positions, so these are of one length.
        rows = [row | {"prompt": [{"role": "user", "content": f"What is {row['number']}?"}]} for row in rows]
    tiny_models.write_rows("prompts.jsonl", rows)
    settings = f"--model.name model --grpo.beta {beta} --rollout.temperature {temperature} --data.val-fraction 0"
    task = task_for(f"{SHORT} {settings} {flags} --reward rewards.py:only_even=0.5 rewards.py:sometimes=2")
    model = task.build_model()
    task.frozen_models()
    with torch.no_grad():  # So that it differs from its reference.
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight) * weight.requires_grad
    groups = sampled(task, model)
    for group in groups:  # A copy, and a reply that ends early.
        group.replies[1:3] = group.replies[0], (*group.replies[2][:2], 0)
        group.texts = [task.prompter.without_markers(list(reply)) for reply in group.replies]
    loss, batch = backward(task, model, groups)
    assert ("shared_prompts" in batch) == (kind != "gemma2" and "no-pack" not in flags)

    functions = {}
    exec(REWARDS, functions)
    asked = {"beta": beta, "temperature": temperature, "reward_weights": [0.5, 2], "num_generations": 4}
    asked |= {"per_device_train_batch_size": 16, "bf16": False, "use_cpu": True, "gradient_checkpointing": False}
    theirs = trl.GRPOTrainer(
        "model",
        [functions["only_even"], functions["sometimes"]],
        trl.GRPOConfig("trl", report_to=[], **asked),
        datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained("model", pad_token=tiny_models.END),
        peft_config=peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear") if LORA in flags else None,
    )
    inner = theirs.model.base_model.model if LORA in flags else theirs.model
    assert not inner.load_state_dict(model.state_dict(), strict=False).unexpected_keys
    replies = [list(reply) for group in groups for reply in group.replies]
    theirs._generate_single_turn = lambda *arguments, **options: (replies, None, None)
    theirs.current_gradient_accumulation_steps = 1
    theirs.model.train()
    inputs = theirs._generate_and_score_completions([row for row in rows for _ in range(4)])
    expected = theirs.compute_loss(theirs.model, inputs)
    expected.backward()

    assert abs(expected.item()) > 0.005 and loss == pytest.approx(expected.item(), abs=1e-4)
    assert_same_tensors(gradients(model), gradients(theirs.model), tolerance=1e-4)
    assert max(gradient.abs().max() for gradient in gradients(model).values()) > 0.01


def test_groups_without_spread_are_skipped_and_still_count():
    task = task_for(f"{GRPO} --reward rewards.py:only_even --data.val-fraction 0")
    model = task.build_model()
    groups = sampled(task, model)
    _, batch = backward(task, model, groups)
    kept = groups[0::2]
    assert batch["input_ids"].numel() == sum(len(group.row.tokens) - 1 + group.tokens for group in kept)
    assert batch["sums"]["tokens"] == sum(group.tokens for group in groups) and batch["sums"]["no_spread"] == 2


def test_an_adapter_on_the_head_is_no_part_of_the_reference():
    task = task_for(f"{GRPO} {LORA} --model.lora-targets lm_head --grpo.beta 0.1")
    model = task.build_model()
    groups = sampled(task, model)
    _, before = backward(task, model, groups)
    torch.nn.init.normal_(model.lm_head.lora_B["default"].weight)
    _, after = backward(task, model, groups)
    assert torch.equal(before["reference"], after["reference"]) and task.loss(model, after, START).parts["kl"] > 1


def test_a_csv_column_has_one_type_in_all_splits_and_in_other_data(run):
    for name, codes in {"train": ["0910", "12"] * 4, "val": ["34"], "other": ["56"]}.items():
        Path(f"{name}.csv").write_text(
            "prompt,code\n" + "".join(f"{name} {n},{code}\n" for n, code in enumerate(codes))
        )
    cli(GRPO, "--reward rewards.py:recording --data.path train.csv --data.val-path val.csv --duration 1 --out", run)
    cli("evaluate", run, "--data.path other.csv --trust-code")
    assert {call["columns"]["code"][0] for call in calls()} == {"0910", "12", "34", "56"}


def test_none_is_not_zero():
    """TRL's 5902."""
    rewards = task_for(f"{GRPO} --reward rewards.py:letters=2 rewards.py:noisy").objective.rewards
    group = type("Group", (), {"replies": range(4)})
    judged = rewards.weighed(group, {"letters": [1, None, 2, None], "noisy": [1, None, 1, 4]})
    assert judged.rewards == [3, None, 5, 4] and judged.advantages() == pytest.approx([-1, 0, 1, 0], abs=1e-3)


def test_samples_follow_the_distribution_that_is_trained_on_whatever_the_models_settings():
    """TRL's 5783, 6337 and 6789. This model also pads its vocabulary, with rows that are never sampled."""
    tiny_models.save("llama", initializer_range=0.5)
    settings = {"top_k": 2, "top_p": 0.3, "repetition_penalty": 3.0, "temperature": 0.1, "do_sample": True}
    transformers.GenerationConfig(eos_token_id=0, **settings).save_pretrained("llama")
    task = task_for(f"{GRPO} --rollout.samples 4000 --rollout.max-tokens 1 --rollout.temperature 0.8")
    model = task.build_model()
    (group,) = sampled(task, model, 1)
    batch = task.objective.batch_of(task.objective.rewards.judge([group], START))
    chances = task.adapter.scores(model, batch, task.objective._log_probs).exp().detach()
    assert len(chances) > 50 and 0.97 < chances.sum() <= 1.0001
    assert ((batch["counts"] - 4000 * chances).abs() < 5 * (4000 * chances).sqrt() + 3).all()
    assert group.surprisal == pytest.approx(-(batch["counts"] * chances.log()).sum().item(), rel=1e-4)


def test_every_end_token_ends_a_reply():
    """TRL's 7039."""
    ends = list(range(0, VOCABULARY, 3))
    transformers.GenerationConfig(eos_token_id=ends).save_pretrained("llama")
    task = task_for(GRPO)
    groups = sampled(task, task.build_model(), 16)
    replies = [reply for group in groups for reply in group.replies]
    assert not {token for reply in replies for token in reply[:-1]} & set(ends)
    assert len({reply[-1] for reply in replies if len(reply) < 6}) > 5
    assert sum(group.cut_off for group in groups) == sum(reply[-1] not in ends for reply in replies) > 0


def test_the_logits_are_never_all_held(monkeypatch):
    """TRL's 3678."""
    from accel_trainer.tasks.lm.models.fused_head import loss, tiles

    monkeypatch.setattr(loss, "PLAIN_VOCABULARY", 16)
    monkeypatch.setattr(tiles, "CPU_TILE", 100)
    task = task_for(GRPO)
    model = task.build_model()
    groups = sampled(task, model)
    with torch.profiler.profile(record_shapes=True) as profile:
        _, batch = backward(task, model, groups)
    shapes = {tuple(shape) for event in profile.events() for shape in event.input_shapes}
    targets = len(batch["scored"])
    assert (targets, 100) in shapes and not [shape for shape in shapes if shape[-2:] == (targets, VOCABULARY)]


@pytest.mark.parametrize(
    ("processes", "flags"),
    [(1, "--micro-batch-size 1"), (2, "--micro-batch-size 1"), (2, "--parallel fsdp"), (2, f"--parallel fsdp {LORA}")],
)
def test_any_split_of_the_batch_has_the_same_samples_and_updates(run, reference, processes, flags):
    """TRL's 5619, 6369 and 6006. Without a KL term, some processes have nothing to train on in some passes."""
    common = f"{GRPO} --reward rewards.py:only_even rewards.py:recording=0 --optim.name sgd --optim.lr 0.1"
    common += f" --grpo.beta 0.2 {LORA * (LORA in flags)}" if "fsdp" in flags else ""
    cli(common, "--out", reference)
    expected = calls()
    Path("calls.jsonl").unlink()
    cli(common, flags, "--out", run, processes=processes)
    assert sorted(map(json.dumps, calls())) == sorted(map(json.dumps, expected))
    for name in ("train/reward", "train/loss", "train/grad_norm", "train/entropy", "val/reward", "val/greedy_reward"):
        assert series(run, name) == pytest.approx(series(reference, name), abs=1e-4), name
    assert_same_tensors(weights(run), weights(reference), tolerance=1e-4)


@pytest.mark.parametrize("flags", ["--grpo.beta 0.1", f"{LORA} --grpo.beta 0.1 --precision bf16"])
def test_a_stopped_run_resumes_exactly_even_with_a_random_reward(run, reference, flags):
    """TRL's 3247."""
    common = f"{GRPO} {flags} --reward rewards.py:noisy rewards.py:awaited"
    cli(common, "--out", reference)
    cli(common, "--out", run, before=stop_soon)
    cli(common, "--out", run)
    assert_same_run(run, reference)
    kl = series(run, "train/kl")
    assert summary(run)["resumed_from"] == 1 and kl[1] < kl[4] / 10
    assert summary(run)["samples_before_training"] == summary(reference)["samples_before_training"]


def test_it_learns_and_shows_it_and_the_run_is_used_like_any_other(run):
    result = cli(GRPO, "--duration 30 --eval.every 15 --optim.lr 0.02 --guard.spike 100 --out", run)
    before, after = summary(run)["initial_metrics"], summary(run)["metrics"]
    assert after["val/reward"] > 2 * before["val/reward"] and after["val/entropy"] < before["val/entropy"]
    assert after["val/reward"] == after["val/reward_letters"] == max(series(run, "val/reward").values())
    assert series(run, "train/length")[1] <= 6 and 0 < series(run, "train/cut_off")[1] <= 1
    # TRL's 2703: the loss is near 0, and neither the guard nor the progress line makes anything of it.
    assert not events(run, "rollback") and not events(run, "skip") and "update 30/30  reward " in result.output
    page = (run / "report.html").read_text()
    assert "Samples before training" in page and "Samples from the best weights" in page

    Path("rewards.py").write_text(REWARDS + "\nopen('ran', 'w')")
    cli("evaluate", run, ok=False).refused("--trust-code")
    cli("lm --config", run / "config.json", "--out other", ok=False).refused("rewards.py:letters", "--trust-code")
    cli("predict", run, "What --max-tokens 3")
    cli("export", run, "--to exported")
    assert not Path("ran").exists() and Path("exported/model.safetensors").exists()
    assert "| `--reward` | `letters` |" in Path("exported/README.md").read_text()
    scores = json.loads(cli("evaluate", run, "--trust-code --precision fp32").stdout)
    assert scores["val/reward"] == pytest.approx(after["val/reward"])


def test_a_loss_that_scatters_about_zero_is_no_blow_up(run):
    transformers.GenerationConfig(eos_token_id=list(range(0, VOCABULARY, 4))).save_pretrained("llama")
    flags = "--reward rewards.py:noisy --duration 70 --batch-size 1 --eval.every 0 --optim.lr 1e-5"
    result = cli(GRPO, flags, "--out", run)
    losses = series(run, "train/loss").values()
    assert min(losses) < -0.1 and max(losses) > 0.1 and not events(run, "rollback") and "blew up" not in result.output


def test_a_stage_on_the_built_in_decoder_keeps_near_the_weights_that_it_began_from(run):
    tiny_models.write_rows("pairs.jsonl", tiny_models.pairs(40))
    fields = "--data.path pairs.jsonl --data.prompt-field question --data.response-field answer"
    cli("lm", fields, "--duration 40 --model.width 32 --model.layers 1 --sample.tokens 0 --out first")
    stage = f"{SHORT} --data.path pairs.jsonl --init-from first --reward exact_match --grpo.beta 0.1"
    cli(stage, "--rollout.max-tokens 12 --score.pattern (It) --out", run, before=stop_soon)
    cli(stage, "--rollout.max-tokens 12 --score.pattern (It) --out", run)
    cli(stage, "--data.response-field mistyped --out other", ok=False).refused("has no mistyped")
    assert series(run, "train/kl")[1] == pytest.approx(0, abs=1e-6) and series(run, "train/reward")[1] > 0.2


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("1 / 0", 2, "ZeroDivisionError"),
        ("[float('nan')] * 4", 2, "returned nan"),
        ("[1.0]", 2, "1 value(s) to 4"),
        ("['1'] * 4", 2, "returned '1'"),
        ("0.5", 2, "not a list"),
        ("time.sleep(600)", 1, "no answer in 3s"),
        ("re.match('(a+)+$', 'a' * 60 + 'b')", 1, "no answer in 3s"),
        ("asyncio.sleep(600)", 1, "no answer in 3s"),
    ],
)
def test_a_faulty_reward_is_named_with_its_row_and_nothing_is_lost(run, reference, fault, status, words):
    common = f"{GRPO} --reward rewards.py:faulty --grpo.reward-timeout 3s --eval.every 0"
    Path("fault").write_text(fault)
    result = cli(common, "--out", run, ok=False)
    assert result.codes == [status] and "Traceback" not in result.stderr and steps_saved(run)[-1] == 2
    assert all(each in result.stderr for each in (words, "reward faulty", "prompts.jsonl, line "))
    if fault == "1 / 0":
        Path("fault").unlink()
        cli(common, "--out", reference)
        cli(common, "--out", run)
        assert_same_run(run, reference)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_fault_on_one_process_is_saved_by_all(run, parallel):
    Path("fault").write_text("1 / 0")
    result = cli(GRPO, f"--reward rewards.py:faulty --parallel {parallel} --out", run, processes=2, ok=False)
    assert result.codes[1] == 2 and "ZeroDivisionError" in result.stderr and steps_saved(run)[-1] == 2


def test_a_reward_that_now_judges_otherwise_is_another_run_and_a_mere_edit_is_not(run):
    common = f"{GRPO} --reward rewards.py:letters rewards.py:unrepeatable --out {run}"
    cli(common, before=stop_soon)
    Path("rewards.py").write_text("# A comment.\n" + REWARDS)
    cli(common, before=stop_soon)
    Path("rewards.py").write_text(REWARDS.replace("/ 10", "/ 1"))
    cli(common, ok=False).refused("the reward letters gives", "--accept-changes")
    cli(common, "--accept-changes", before=stop_soon)
    cli(common, "--reward rewards.py:letters=2", ok=False).refused("letters=2")
    cli(common)
    assert summary(run)["status"] == "finished"


def test_a_reward_that_is_seldom_earned_is_compared_too_and_may_be_changed_for_one_with_a_new_column(run):
    common = f"{GRPO} --reward rewards.py:seldom --data.val-fraction 0 --duration 6 --out {run}"
    cli(common)
    Path("rewards.py").write_text(REWARDS.replace("(n % 6 == 5)", "(n % 6 == 5) * 2"))
    cli(common, ok=False).refused("the reward seldom gives")
    Path("rewards.py").write_text(REWARDS.replace("number", "level"))
    tiny_models.write_rows("prompts.jsonl", [{"prompt": row["prompt"], "level": row["number"]} for row in prompts()])
    cli(common, "--duration 8 --accept-changes")
    assert "already finished" in cli(common, "--duration 8").output


def test_gradients_after_many_of_zero_are_no_spikes(run):
    cli(GRPO, "--reward rewards.py:late --duration 16 --guard.spike 6 --eval.every 0 --out", run)
    assert series(run, "train/grad_norm")[13] > 0 == series(run, "train/grad_norm")[12] and not events(run, "skip")


def test_rewards_that_never_vary_and_replies_that_collapse_are_pointed_out(run, reference):
    assert "The rewards never vary" in cli(GRPO, "--reward rewards.py:constant --out", reference).output
    assert set(series(reference, "train/no_spread").values()) == {1}
    result = cli(GRPO, "--reward rewards.py:brevity --duration 60 --optim.lr 0.03 --rollout.samples 32 --out", run)
    assert "The replies have collapsed" in result.output and "have collapsed" in (run / "report.html").read_text()


@pytest.mark.parametrize("form", ["chats", "texts", "csv", "parquet", "lines"])
def test_a_reward_gets_what_trl_would_give_it(form):
    rows = [{"prompt": f"What is {n}?", "number": n, "code": f"0{n}", "share": n / 4 if n else None} for n in range(3)]
    path = {"csv": "rows.csv", "parquet": "rows.parquet", "lines": "rows.txt"}.get(form, "rows.jsonl")
    if form == "chats":
        rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    if form == "csv":
        with Path(path).open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    elif form == "parquet":
        import pandas as pd

        pd.DataFrame(rows).to_parquet(path)
    elif form == "lines":
        rows = [{"prompt": row["prompt"]} for row in rows]
        Path(path).write_text("\r\n".join(row["prompt"] for row in rows))
    else:
        tiny_models.write_rows(path, [{key: value for key, value in row.items() if value is not None} for row in rows])
    flags = f"--reward rewards.py:recording --data.path {path} --data.val-fraction 0 --json"
    shown = json.loads(cli("inspect", GRPO, flags).stdout.splitlines()[-1])["samples"]

    words = transformers.AutoTokenizer.from_pretrained("llama")
    for row, call, sample in zip(rows, calls(), shown, strict=True):
        texts = words.batch_decode(call["ids"], skip_special_tokens=True)
        assert call["prompts"] == [row.pop("prompt")] * 4 and sample["replies"] == texts
        assert call["columns"] == {name: [value] * 4 for name, value in row.items()}
        assert call["completions"] == (
            [[{"role": "assistant", "content": t}] for t in texts] if form == "chats" else texts
        )


@pytest.mark.parametrize(
    ("row", "flags", "right"),
    [
        ({"prompt": "a", "answer": 42}, "", " 42 "),
        (
            {"question": "a", "gold": "So.\n#### 1,200"},
            r"--data.response-field gold --score.pattern ####\s*(\S+)",
            "#### 1200",
        ),
        ({"prompt": "a", "solution": "7"}, "--score.pattern <a>(.*)</a>", "x <a>7.0</a>"),
        ({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}, "", "b"),
    ],
)
def test_exact_match_finds_its_reference(row, flags, right):
    tiny_models.write_rows("prompts.jsonl", [row])
    task = task_for(f"{GRPO} --reward exact_match {flags}")
    (group,) = sampled(task, task.build_model(), 1)
    group.texts = [right, "3", "", right + "1</a>"]
    assert task.objective.rewards.judge([group], START)[0].rewards == [1, 0, 0, 0]


def test_a_mix_is_scored_by_corpus(run):
    tiny_models.write_rows("more.jsonl", [{"prompt": f"Say {n}."} for n in range(20)])
    cli(GRPO.replace("--data.path prompts.jsonl", "--data.mix prompts.jsonl=1 more.jsonl=1"), "--out", run)
    assert all(math.isfinite(summary(run)["metrics"][f"val/reward/{name}"]) for name in ("prompts", "more"))


def test_plan_counts_the_longest_replies_and_the_reference():
    short, long, with_reference = (
        rehearse(task_for(f"{GRPO} {flags}"), Gpus(2, "h100", 80))
        for flags in ("", "--rollout.max-tokens 60", "--grpo.beta 0.1")
    )
    assert long.training.activations > 3 * short.training.activations
    assert long.evaluation.activations > 3 * short.evaluation.activations > 0
    assert with_reference.training.weights == 2 * short.training.weights
    assert "fits" in cli("plan", GRPO, LORA, "--grpo.beta 0.1 --gpus 2 --parallel fsdp").stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--reward rewards.py:absent", "no function named absent"),
        ("--reward absent.py:letters", "absent.py cannot be loaded"),
        ("--reward letters", "expected FILE.py:NAME"),
        ("--reward rewards.py:letters=nan", "expected FILE.py:NAME"),
        ("--reward rewards.py:letters rewards.py:letters", "one name"),
        ("--reward exact_match", "prompts.jsonl, line 1 has no answer"),
        ("--objective sft", "--reward needs --objective grpo"),
        ("--teacher llama", "--teacher needs --objective distill"),
        ("--rollout.samples 1", "2 or more"),
        ("--rollout.max-tokens 512", "--rollout.max-tokens exceed"),
        ("--data.stream", "not read as a stream"),
        ("--micro-batch-size auto", "how long the replies"),
        ("--eval.metric perplexity", "greedy_reward"),
        ("--grpo.reward-timeout soon", "--grpo.reward-timeout soon"),
    ],
)
def test_what_cannot_work_is_refused_before_training(flags, words):
    with pytest.raises(UsageError, match=words):
        task = task_for(f"{GRPO} {flags}")
        task.dataset("train")
        task.build_model()
