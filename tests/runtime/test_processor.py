"""`--precision auto` on each kind of CPU, its quicker kernels against torch's own, and sharing its cores."""

import copy
import json
import os
import pickle
import platform
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import tiny_models
import torch
import torch.nn.functional as F
import transformers
from harness import assert_same_run, cli, in_a_process, series, stop_soon, summary, wait_until
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from accel_trainer import Stepper
from accel_trainer.hf.attention import dense_mask
from accel_trainer.hf.lora import add_updates_in_place
from accel_trainer.runtime import compat, processor, sharing
from accel_trainer.tasks.detection.models import convolutions
from accel_trainer.tasks.lm.models.attention import AttentionByExample

WIDE = "lm --model.width 128 --duration 4 --batch-size 4 --eval.max-examples 8 --sample.tokens 0 --log.every 1"


@pytest.mark.parametrize(
    ("machine", "amx", "avx512_bf16", "onednn", "expected"),
    [
        ("x86_64", True, True, True, True),  # Sapphire Rapids
        ("x86_64", False, True, True, True),  # Zen 4
        ("x86_64", False, False, True, False),  # Skylake, on which oneDNN emulates bf16
        ("x86_64", False, False, False, False),  # AVX2 alone
        ("aarch64", False, False, True, True),  # Graviton 3
        ("arm64", False, False, False, False),
    ],
)
def test_bf16_is_taken_only_where_the_processor_has_it(monkeypatch, machine, amx, avx512_bf16, onednn, expected):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(compat, "cpu_has_amx", lambda: amx)
    monkeypatch.setattr(compat, "cpu_has_avx512_bf16", lambda: avx512_bf16)
    monkeypatch.setattr(compat, "onednn_has_bf16", lambda: onednn)
    assert processor.has_bf16() == expected


def test_torch_names_the_instructions_that_linux_does():
    flags = Path("/proc/cpuinfo").read_text().split()
    assert compat.cpu_has_avx512_bf16() == ("avx512_bf16" in flags)
    assert compat.onednn_has_bf16() or "avx512bw" not in flags


@pytest.mark.parametrize(
    ("layers", "gains"),
    [
        ([nn.Linear(512, 512)], True),
        ([nn.Conv2d(128, 128, 3)], True),
        ([nn.Linear(128, 128)], False),
        ([nn.Linear(50_000, 8)], False),
        ([nn.Embedding(50_000, 64), nn.Linear(64, 64)], False),
        ([nn.Linear(512, 512), nn.Conv2d(64, 64, 3, stride=2, groups=64)], False),
        ([nn.LSTM(512, 512)], False),
    ],
)
def test_only_models_with_enough_wide_layers_gain_from_bf16(layers, gains):
    assert processor.gains_from_bf16(nn.Sequential(*layers)) == gains


def _has_bf16(answer):
    processor.has_bf16 = lambda: answer


def _stops_with(answer):
    _has_bf16(answer)
    stop_soon()


def precisions(run):
    resolved = json.loads((run / "last/config.json").read_text())["resolved"]
    return resolved["precision"], resolved["scoring_precision"]


def test_updates_are_in_bf16_and_resume_exactly_while_scores_stay_in_fp32(run, reference):
    with_bf16 = partial(_has_bf16, True)
    cli(WIDE, "--eval.every 0 --out", reference, before=with_bf16)
    cli(WIDE, "--eval.every 0 --out", run, before=partial(_stops_with, True))
    cli(WIDE, "--eval.every 0 --out", run, before=with_bf16)
    assert_same_run(run, reference)
    assert precisions(run) == ("bf16", "fp32")

    cli(WIDE, "--precision fp32 --out exact")
    rounded, exact = series(run, "train/loss")[4], series(Path("exact"), "train/loss")[4]
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.01)
    scored = json.loads(cli("evaluate", run, "--precision fp32 --eval.max-examples 8").stdout)
    assert scored["val/loss"] == pytest.approx(summary(run)["metrics"]["val/loss"], rel=1e-6)


@pytest.mark.parametrize("first_has_bf16", [False, True])
def test_a_run_that_moves_to_another_processor_goes_on_in_fp32(run, first_has_bf16):
    cli(WIDE, "--out", run, before=partial(_stops_with, first_has_bf16))
    cli(WIDE, "--out", run, before=partial(_has_bf16, not first_has_bf16))
    assert summary(run)["status"] == "finished" and precisions(run) == ("fp32", "fp32")


def test_dpo_keeps_to_the_precision_of_its_reference(run):
    tiny_models.save("llama", hidden_size=128, intermediate_size=256)
    rows = [{"prompt": row["question"], "chosen": row["answer"], "rejected": "No."} for row in tiny_models.pairs(8)]
    flags = "lm --model.name llama --duration 1 --batch-size 4 --data.val-fraction 0 --sample.tokens 0 --data.path"
    cli(flags, Path(tiny_models.write_rows("pairs.jsonl", rows)), "--out", run, before=partial(_has_bf16, True))
    assert precisions(run) == ("fp32", "fp32")
    assert series(run, "train/loss")[1] == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-5)


def _copy_a_stepped_model():
    _has_bf16(True)
    model = nn.Sequential(nn.Linear(512, 512))
    seen = []
    hook = model[0].register_forward_hook(lambda layer, inputs, output: seen.append(output.dtype))
    Stepper(model, loss=F.mse_loss).train_step((torch.ones(2, 512), torch.ones(2, 512)))
    model(torch.ones(512))
    assert seen == [torch.bfloat16, torch.float32]
    hook.remove()
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        for weight in other.parameters():
            nn.init.zeros_(weight)
        assert not other(torch.ones(512)).any() and model(torch.ones(512)).any()


def test_a_copy_of_a_model_that_steps_in_bf16_has_its_own_weights():
    in_a_process(_copy_a_stepped_model)


def _multiply_as_a_wide_model_would():
    processor.choose_fp32_products(nn.Linear(512, 512))
    left, right = torch.randn(2, 3, 300, 300)
    for found in (left @ right, torch.stack([F.linear(a, b.T) for a, b in zip(left, right, strict=True)])):
        torch.testing.assert_close(found.double(), left.double() @ right.double(), rtol=0, atol=2e-4)


def test_fp32_products_keep_their_bits_in_either_library():
    in_a_process(_multiply_as_a_wide_model_would)


# Kernels


def results_and_gradients(function, inputs):
    results = function()
    results = [results] if isinstance(results, torch.Tensor) else results
    torch.manual_seed(1)
    total = sum((each * torch.randn(each.shape).to(each.dtype)).sum() for each in results)
    return [*results, *torch.autograd.grad(total, inputs, materialize_grads=True)]


def assert_near(found, expected, share):
    for one, other in zip(found, expected, strict=True):
        assert (one.double() - other.double()).norm() <= share * other.double().norm() + 1e-6


@given(st.lists(st.integers(1, 40), min_size=1, max_size=14), st.booleans(), st.booleans(), st.sampled_from([1, 2, 4]))
def test_attention_by_example_is_attention_under_a_dense_mask(lengths, packed, in_bf16, key_heads):
    torch.manual_seed(0)
    time = sum(lengths)
    rows = [torch.cat([torch.arange(length) for length in order]) for order in (lengths, lengths[::-1])]
    positions = torch.stack(rows) if packed else torch.arange(time).expand(2, time)
    exact = [torch.randn(2, heads, time, 8).bfloat16().float().requires_grad_() for heads in (4, key_heads, key_heads)]
    attend = AttentionByExample.of(positions if packed else None)
    found = results_and_gradients(lambda: attend(*(each.bfloat16() if in_bf16 else each for each in exact), 0.3), exact)
    dense = partial(F.scaled_dot_product_attention, *exact, dense_mask(positions), scale=0.3, enable_gqa=True)
    assert_near(found, results_and_gradients(dense, exact), 0.03 if in_bf16 else 1e-5)


def test_attention_in_bf16_survives_keys_with_a_large_bias():
    """Qwen 2 has such keys, and scores in bf16 would be off by whole units."""
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 40, 16).bfloat16()
    q[..., 0], k[..., 0] = 32, 128
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    assert_near([AttentionByExample(None)(q, k, v)], [exact], 0.01)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_lora_added_in_place_is_pefts(kind):
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_models.save(kind))
    settings = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", init_lora_weights=False)
    plain = peft.get_peft_model(base, settings)
    quick = copy.deepcopy(plain)
    add_updates_in_place(quick, "default")

    def results(model):
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        return results_and_gradients(lambda: model(torch.arange(12).view(2, 6)).logits, trained)

    with torch.profiler.profile() as profile:
        found = results(quick)
    assert "aten::addmm_" in {event.name for event in profile.events()}
    assert_near(found, results(plain), 1e-4)


@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "test_resnet", "test_convnext", "densenet121"])
@pytest.mark.parametrize("keeps_statistics", [True, False])
def test_quick_convolutions_give_a_backbones_own_features_and_gradients(name, keeps_statistics):
    import timm

    torch.manual_seed(0)
    plain = timm.create_model(name, features_only=True, out_indices=(0, 1, 2)).double()
    for norm in (layer for layer in plain.modules() if isinstance(layer, nn.BatchNorm2d)):
        for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(values, 0.5, 1.0)
    quick = copy.deepcopy(plain)
    images = torch.randn(2, 3, 44, 52, dtype=torch.float64)
    convolutions.use_quick_convolutions(quick, images)
    torch.testing.assert_close(quick.state_dict(), plain.state_dict(), rtol=0, atol=0)
    if name in ("mobilenetv3_small_050", "test_resnet"):
        assert any(getattr(layer, "norms", ()) for layer in quick.modules())

    def results(model):
        model.train(not keeps_statistics)
        return results_and_gradients(lambda: model(images), list(model.parameters()))

    assert_near(results(quick), results(plain), 1e-8)


# Sharing the cores


def _give_way_and_take_the_cores_back():
    def is_giving_way():
        return any(thread.name == "giving way" for thread in threading.enumerate())

    def work_until(condition):
        wait_until(lambda: [torch.equal(matrix @ matrix, expected) or sys.exit(1) for _ in range(200)] and condition())

    torch.set_num_threads(2)
    matrix = torch.randn(200, 200)
    expected = matrix @ matrix
    sharing.share_the_cores()
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        work_until(is_giving_way)
    finally:
        for process in others:
            process.kill()
    wait_until(lambda: not is_giving_way())


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="Linux does not say how long threads wait")
def test_threads_give_way_while_other_work_runs_with_the_same_results():
    in_a_process(_give_way_and_take_the_cores_back)
