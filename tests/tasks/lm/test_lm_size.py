"""Models that are never whole: deferred weights, sharded evaluation, rounded frozen weights, and exports in pieces.

The models are tiny, and `as_large` makes them count as large.
"""

import json
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers
from harness import assert_same_run, assert_same_tensors, checkpoint, cli, series, stop_soon, summary
from safetensors.torch import load_file

from accel_trainer import Machine, computed, is_deferred, parse
from accel_trainer.checkpoint.weights import StoredWeights
from accel_trainer.runtime.sharding.placement import compute_weights, count_parameters
from accel_trainer.task import change_mode
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.models.pretrained.frozen import FrozenLinear, pack_nf4, unpack_nf4
from accel_trainer.tasks.lm.task import LanguageModelTask

DATA = "--data.path rows.jsonl --data.prompt-field question --data.response-field answer"
SHORT = f"{DATA} --precision fp32 --batch-size 4 --duration 4 --log.every 1 --eval.every 2 --sample.tokens 3"
WIDE = {"hidden_size": 64, "intermediate_size": 128}  # NF4 needs rows of 64.


@pytest.fixture(autouse=True)
def _rows():
    tiny_models.write_rows("rows.jsonl", tiny_models.pairs(50))


def as_large():
    from accel_trainer import machine
    from accel_trainer.hf import deferred

    machine.LARGE_BYTES = 1
    deferred.FILE_BYTES = 20_000


def built(flags, **machine):
    task = LanguageModelTask(parse(LanguageModelConfig, f"{DATA} {flags}".split()))
    change_mode(task, machine=Machine(**machine))
    torch.manual_seed(0)
    return task, task.build_model()


def values_of(model):
    return {name: computed(tensor) for name, tensor in [*model.named_parameters(), *model.named_buffers()]}


def assert_close(run, reference, tolerance=1e-4):
    for name in ("train/loss", "train/grad_norm", "val/loss"):
        assert series(run, name) == pytest.approx(series(reference, name), rel=tolerance), name
        assert len(set(series(run, name).values())) > 1, name


@pytest.mark.parametrize("kind", tiny_models.SETTINGS)
def test_a_deferred_model_has_the_weights_and_behaviour_of_a_whole_one(kind):
    tiny_models.save(kind)
    for flags in ("", "--model.no-pretrained", "--model.lora-rank 2 --data.new-tokens <a> <b>"):
        flags += " --model.lora-targets x_proj" * (kind == "mamba" and "lora" in flags)
        whole_task, whole = built(f"--model.name {kind} {flags}")
        task, model = built(f"--model.name {kind} {flags}", shards=2)
        assert is_deferred(model) and not is_deferred(whole)
        assert_same_tensors(values_of(model), values_of(whole))
        assert task.adapter.may_pack() == whole_task.adapter.may_pack()
        assert task.assets() == whole_task.assets()
        batch = task.largest_batch("train", 1)
        with torch.no_grad():
            assert task.loss(model, batch, None).total == whole_task.loss(whole, batch, None).total


def test_weights_in_a_pickle_are_loaded_whole_and_that_is_said(caplog):
    folder = tiny_models.save("qwen2")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    _, model = built("--model.name qwen2", shards=2)
    assert not is_deferred(model) and "not in safetensors files" in caplog.text


@pytest.mark.parametrize(
    ("model", "processes"), [("llama --optim.lr 0.003 --ema.decay 0.5", 2), ("mixtral --batch-size 3", 3)]
)
def test_a_large_sharded_run_matches_one_process_and_is_stored_once_in_parts(run, reference, model, processes):
    tiny_models.save(model.split()[0])
    flags = f"lm {SHORT} --micro-batch-size 1 --model.name {model}"
    cli(flags, "--out", reference)
    cli(flags, "--parallel fsdp --out", run, processes=processes, before=as_large)
    assert_close(run, reference)
    assert summary(run)["sample"] == summary(reference)["sample"]
    assert_same_tensors(StoredWeights.open(run).tensors(), StoredWeights.open(reference).tensors(), 1e-4)

    parts = sorted((run / "last").glob("model-*.safetensors"))
    in_the_checkpoint = {file.stat().st_ino for file in checkpoint(run, 4).iterdir()}
    assert len(parts) == processes and all(part.stat().st_ino in in_the_checkpoint for part in parts)
    cli("verify", run)
    scores = json.loads(cli("evaluate", run, "--precision fp32", processes=2, before=as_large).stdout)
    assert scores["val/loss"] == pytest.approx(summary(run)["metrics"]["val/loss"], abs=1e-5)

    cli("export", run, "--to pieces", before=as_large)
    cli("export", reference, "--to whole")
    index = json.loads(Path("pieces/model.safetensors.index.json").read_text())["weight_map"]
    written = {name: load_file(Path("pieces", file))[name] for name, file in index.items()}
    assert_same_tensors(written, load_file("whole/model.safetensors"), 1e-4)


def test_the_decoder_is_the_same_run_whole_sharded_and_replicated(run, reference):
    flags = f"lm {SHORT} --model.width 16 --model.bigrams 11 --eval.batch-size 3"
    cli(flags, "--out", reference)
    cli(flags, "--parallel fsdp --out", run, processes=2, before=large_and_stopping)
    cli(flags, "--out", run, before=large_and_stopping)
    cli(flags, "--parallel hsdp --out", run, processes=4, env={"LOCAL_WORLD_SIZE": 2}, before=as_large)
    assert summary(run)["resumed_from"] == 2 and len(list((run / "last").glob("model-*"))) == 2
    assert_close(run, reference)
    cli("export", run, "--to exported", before=as_large)


def large_and_stopping():
    as_large()
    stop_soon()


def test_gathering_in_bf16_stays_near_one_process(run, reference):
    tiny_models.save("llama")
    flags = f"lm {SHORT} --model.name llama --precision bf16 --activation-checkpointing"
    cli(flags, "--out", reference)
    cli(flags, "--parallel fsdp --out", run, processes=2, before=as_large)
    assert_close(run, reference, 0.03)
    assert {tensor.dtype for tensor in StoredWeights.open(run).tensors().values()} == {torch.float32}


def test_nf4_is_that_of_bitsandbytes():
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weight = torch.randn(5, 128).bfloat16()
    expected = dequantize_4bit(*quantize_4bit(weight.float(), quant_type="nf4"))
    packed = pack_nf4(weight)
    assert packed.nbytes == 5 * (64 + 4)
    torch.testing.assert_close(unpack_nf4(packed, 128, torch.float32), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "held"), [("llama", "nf4"), ("gpt2", "nf4"), ("phi", "bf16"), ("mixtral", "bf16")])
def test_rounded_frozen_weights_give_the_gradients_of_a_plain_model_with_those_values(kind, held):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    tiny_models.save(kind, **({"n_embd": 64} if kind == "gpt2" else WIDE))
    flags = f"--model.name {kind} --model.lora-rank 2"
    task, model = built(f"{flags} --model.dtype {held}")
    plain_task, plain = built(flags)
    compute_weights(model, torch.device("cpu"))
    assert count_parameters(model) == count_parameters(plain)
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.float32}
    for name, weight in plain.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if weight.requires_grad:
            model.get_parameter(name).data.copy_(weight.data.normal_(std=0.1))
        elif name.endswith("weight") and isinstance(owner, FrozenLinear) and owner.packed_parameters:
            weight.data = dequantize_4bit(*quantize_4bit(weight.bfloat16().float(), quant_type="nf4"))
        elif weight.ndim > 1 and ".gate." not in name:  # A router is left as it is.
            weight.data = weight.bfloat16().float()
    assert any(getattr(module, "packed_parameters", 0) for module in model.modules()) == (held == "nf4")

    batch = task.largest_batch("train", 2)
    batch["input_ids"] = torch.randint(200, batch["input_ids"].shape)
    for each_task, each in ((task, model), (plain_task, plain)):
        each_task.loss(each, batch, None).total.backward()
    for name, weight in plain.named_parameters():
        if weight.requires_grad:
            torch.testing.assert_close(model.get_parameter(name).grad, weight.grad, rtol=1e-3, atol=1e-3)


def test_an_nf4_run_resumes_exactly_shards_and_is_exported(run, reference, tmp_path):
    tiny_models.save("llama", **WIDE)
    flags = f"lm {SHORT} --model.name llama --model.lora-rank 2 --optim.lr 0.01 --data.new-tokens <a>"
    cli(flags, "--model.dtype nf4 --out", reference)
    cli(flags, "--model.dtype nf4 --out", run, before=stop_soon)
    cli(flags, "--model.dtype bf16 --out", run, ok=False).refused("model.dtype: nf4 -> bf16")
    cli(flags, "--out", run)  # It keeps what it began with.
    assert_same_run(run, reference)
    cli(flags, "--model.dtype nf4 --parallel fsdp --precision bf16 --out sharded", processes=2, before=as_large)
    assert_close(tmp_path / "sharded", reference, 0.03)

    cli("export", run, "--to merged")
    assert "rounded to 4 bits" in (tmp_path / "merged/README.md").read_text()
    rows = tiny_models.pairs(204)[200:]
    scores = cli("evaluate", run, "--precision fp32 --data.path", tiny_models.write_rows("few.jsonl", rows)).stdout
    merged = cli("evaluate merged --precision fp32", DATA.replace("rows", "few")).stdout
    assert list(json.loads(merged).values()) == pytest.approx(list(json.loads(scores).values()), rel=1e-4)
    assert "trained on a base model in nf4" in cli("export", run, "--adapter --to adapter").stderr


def test_auto_holds_frozen_weights_in_bf16_where_that_is_fast_or_loses_nothing():
    folder = tiny_models.save("llama")

    def held(**machine):
        return built("--model.name llama --model.lora-rank 2", **machine)[0].identity()["model"]["dtype"]

    assert [held(), held(shards=2), held(has_fast_bf16=True)] == ["fp32", "fp32", "bf16"]
    transformers.AutoModelForCausalLM.from_pretrained(folder).bfloat16().save_pretrained(folder)
    assert [held(), held(shards=2)] == ["fp32", "bf16"]


def test_a_run_that_is_plainly_too_large_says_so_before_it_builds(run):
    folder = tiny_models.save("llama")
    config = json.loads((folder / "config.json").read_text()) | {"intermediate_size": 2**36}
    (folder / "config.json").write_text(json.dumps(config))
    cli(f"lm {DATA} --model.name llama --out", run, ok=False).refused("needs at least", "--model.lora-rank", "plan")
    cli("lm --model.width 65536 --model.layers 99 --out", run, ok=False).refused("needs at least")
    cli(f"lm {DATA} --model.name llama --model.dtype nf4", ok=False).refused("--model.lora-rank")
    assert not run.exists()
