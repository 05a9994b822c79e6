"""What is compiled and how often, seen through a backend that counts; and the checks on paths that need a GPU."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import tiny_models
import torch
import torch.nn.functional as F
from harness import cli
from labelled import coco_set

from accel_trainer import agrees_with_plain, always_compiled
from accel_trainer.tasks.lm.data.packing import Example, Packer
from accel_trainer.tasks.lm.models import attention
from accel_trainer.tasks.lm.models.fused_head import compiled as head_compiled
from accel_trainer.tasks.lm.models.fused_head.tiles import LogitSoftcap
from accel_trainer.tasks.traffic.models import stgncde

PAIRS = "lm --data.path rows.jsonl --data.prompt-field question --data.response-field answer --sample.tokens 0"
COMPILED = "--compile on --precision fp32 --batch-size 4 --eval.every 0 --eval.max-examples 2 --optim.name sgd"


@pytest.fixture(autouse=True)
def _files(_isolated):
    tiny_models.write_rows("rows.jsonl", tiny_models.pairs(50))
    Path("a.csv").write_text("a,b\n" + "".join(f"{n % 7 + 1},{n % 5 + 1}\n" for n in range(80)))
    Path("graph.csv").write_text("0,1\n1,0\n")


def count_in_place_of_compiling():
    """Leaves in compiled.json the updates at which graphs were made, and how many products ran in them."""
    from accel_trainer.loop.step import Step

    seen = {"updates": 0, "graphs_at": [], "compiled_products": 0}

    def backend(graph, inputs, **options):
        seen["graphs_at"].append(seen["updates"])
        return lambda *arguments: torch.profiler.record_function("graph")(graph.forward)(*arguments)

    compile_for_real = torch.compile
    torch.compile = lambda model, **options: compile_for_real(model, backend=backend)
    forward_backward = Step.forward_backward

    def counted(*arguments):
        with torch.profiler.profile() as profile:
            measurement = forward_backward(*arguments)
        for event in profile.events() if seen["updates"] == 0 and os.environ.get("COUNT_PRODUCTS") else ():
            if event.name == "aten::linear":
                callers = set()
                while event := event.cpu_parent:
                    callers.add(event.name)
                if not any("Backward" in name or "dynamo_timed" in name for name in callers):
                    seen["compiled_products"] += "graph" in callers
        seen["updates"] += 1
        if os.environ.get("RANK", "0") == "0":
            Path("compiled.json").write_text(json.dumps(seen))
        return measurement

    Step.forward_backward = counted


def compiled(*flags, **options):
    cli(*flags, COMPILED, "--out run", before=count_in_place_of_compiling, **options)
    return json.loads(Path("compiled.json").read_text())


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize("checkpointing", ["", "--activation-checkpointing"])
@pytest.mark.parametrize("lora", [0, 2])
def test_every_blocks_products_are_compiled(parallel, checkpointing, lora):
    tiny_models.save("llama")
    flags = f"{PAIRS} --model.name llama --model.lora-rank {lora} {checkpointing} --parallel {parallel} --duration 1"
    seen = compiled(flags, processes=2, env={"COUNT_PRODUCTS": 1})
    in_two_blocks = 2 * 7 * (3 if lora else 1)
    assert seen["compiled_products"] == in_two_blocks, seen
    first_input_has_no_gradient = lora and not checkpointing
    assert len(seen["graphs_at"]) == (2 if first_input_has_no_gradient else 1)


@pytest.mark.parametrize(
    "recipe",
    [
        f"{PAIRS} --model.width 16 --model.layers 2 --data.context 64",
        f"{PAIRS} --model.name llama",
        *(
            f"traffic --model.name {name}"
            for name in ("mixer", "stid", "agcrn", "stgncde", "dcrnn", "staeformer", "gwnet")
        ),
        "detection --data.path set --model.name pico --data.size 64",
    ],
)
def test_no_model_is_compiled_again_after_its_first_shapes(recipe):
    tiny_models.save("llama")
    coco_set("set", [("train", 8), ("val", 2)])
    if recipe.startswith("traffic"):
        recipe += " --data.path a.csv --data.input-length 2 --data.horizon 3 --model.width 8 --model.layers 1"
        recipe += " --data.graph graph.csv --model.sampling-decay 3" * ("dcrnn" in recipe)
    seen = compiled(recipe, "--duration 12")
    updates_that_compiled = set(seen["graphs_at"])
    assert 0 in updates_that_compiled and len(updates_that_compiled) <= (4 if recipe.startswith("lm") else 2)


def test_fixed_shapes_are_few_and_have_the_same_keys():
    random = np.random.default_rng(0)
    packer = Packer(512, may_pack=lambda: True, fixed_shapes=True)
    batches = [
        packer.examples([Example(np.ones(size, int), np.ones(size, bool)) for size in random.integers(2, 513, 4)])
        for _ in range(300)
    ]
    assert {batch["input_ids"].shape[1] for batch in batches} <= {64, 128, 256, 384, 512}
    assert len({tuple(batch) for batch in batches}) == 1


@pytest.mark.parametrize("softcap", [LogitSoftcap(), LogitSoftcap(0.5, 2.0)])
def test_the_loss_for_a_gpu_has_the_maths_of_the_plain_one(monkeypatch, softcap):
    monkeypatch.setattr(head_compiled, "always_compiled", lambda function, dynamic: function)
    monkeypatch.setattr(head_compiled, "TOLERANCE", 1e-5)
    assert head_compiled.compiled_agrees_with_plain.__wrapped__(torch.device("cpu"), torch.float32, softcap)


def test_attention_by_blocks_is_that_of_the_dense_mask():
    position_ids = torch.stack([torch.arange(256) % 100, torch.arange(256)])
    q = torch.randn(2, 4, 256, 8)
    k, v = torch.randn(2, 2, 2, 256, 8)
    expected = F.scaled_dot_product_attention(q, k, v, attention.dense_mask(position_ids), enable_gqa=True)
    torch.testing.assert_close(attention.BlockAttention.of(position_ids)(q, k, v), expected)


def test_a_fast_path_that_fails_or_differs_is_given_up_with_a_warning(caplog):
    assert not attention.blocks_agree_with_dense(torch.device("cpu"), torch.float32, 8)  # It has no backward here.
    assert "skips other examples failed" in caplog.text
    for wrong in (1.1, torch.nan):
        assert not agrees_with_plain("It", lambda: [torch.tensor(wrong)], lambda: [torch.tensor(1.0)], 0.01)  # noqa: B023
    assert caplog.text.count("It differs") == 2


def test_the_splines_table_has_every_patterns_matrix():
    masks = torch.rand(50, 5) < 0.6
    assert torch.equal(stgncde.matrices_from_a_table(masks), stgncde.matrices_as_needed(masks, torch.float32))


def test_a_kernel_is_compiled_even_where_the_model_is_not(monkeypatch):
    compile_for_real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: compile_for_real(function, backend="eager"))
    kernel = always_compiled(lambda x: x + torch.compiler.is_compiling())
    with torch.compiler.set_stance("force_eager"):
        assert kernel(torch.zeros(())) == 1
