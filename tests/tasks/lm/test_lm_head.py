"""The fused loss and packing, against plain transformers and plain torch."""

import numpy as np
import pytest
import tiny_models
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from accel_trainer import Draw, Progress, parse
from accel_trainer.tasks.lm.config import DecoderConfig, LanguageModelConfig
from accel_trainer.tasks.lm.data.packing import IGNORED, Example, Packer
from accel_trainer.tasks.lm.generation.engine import Engine, Prompt
from accel_trainer.tasks.lm.generation.sampling import Sampling
from accel_trainer.tasks.lm.models.decoder import Decoder
from accel_trainer.tasks.lm.models.fused_head import loss as head
from accel_trainer.tasks.lm.models.fused_head import tiles
from accel_trainer.tasks.lm.task import LanguageModelTask

ROWS = tiny_models.pairs(8)
PADDED = ("mamba", "bloom")


def task_and_batch(kind, flags=""):
    tiny_models.write_rows("rows.jsonl", ROWS)
    fields = "--data.path rows.jsonl --data.prompt-field question --data.response-field answer --data.val-fraction 0"
    fields += " --data.chat-template none"  # As plain_loss joins them.
    task = LanguageModelTask(
        parse(LanguageModelConfig, f"--model.name {tiny_models.save(kind)} {fields} {flags}".split())
    )
    data, model, indices = task.dataset("train"), task.build_model(), np.arange(len(ROWS))
    return task, model, data.batch(Draw(indices, indices * 0, indices, Progress(0, 0, 1)))


@pytest.mark.parametrize(
    ("kind", "flags"), [*((kind, "") for kind in tiny_models.SETTINGS), ("llama", "--activation-checkpointing")]
)
def test_loss_gradients_logits_and_samples_equal_plain_transformers(kind, flags):
    task, model, batch = task_and_batch(kind, flags)
    assert ("position_ids" in batch) == (len(batch["input_ids"]) < len(ROWS)) == (kind not in PADDED)
    sizes = []
    model.get_output_embeddings().register_forward_hook(lambda module, inputs, output: sizes.append(output.numel()))
    loss = task.loss(model.train(kind != "mixtral"), batch, None)
    (loss.total / loss.count).backward()
    assert sizes == [0]

    plain, expected = tiny_models.plain_loss(kind, ROWS)
    expected.backward()
    assert (loss.total / loss.count).item() == pytest.approx(expected.item(), abs=1e-5)
    ours, theirs = ({name: p.grad for name, p in each.named_parameters()} for each in (model, plain))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)

    with torch.no_grad():
        if kind not in PADDED:
            tokens, positions = batch["input_ids"][:1], batch["position_ids"][:1]
            start = int((positions[0] == 0).nonzero()[-1])
            packed = model.eval()(tokens, position_ids=positions, use_cache=False).logits[:, start:]
            assert start > 0 and (packed - plain(tokens[:, start:]).logits).abs().max() < 1e-4
        greedy = [5, 6, 7]
        for _ in range(8):
            greedy.append(int(plain(torch.tensor([greedy])).logits[0, -1].argmax()))
        engine = Engine(lambda length: task.adapter.decoding(model.eval(), 96, length), tiny_models.VOCABULARY)
        assert engine.generate([Prompt([5, 6, 7])], Sampling(8, 0)) == [[greedy[3:]]]


def test_a_routers_loss_is_trained_on_with_its_weight():
    task, model, batch = task_and_batch("mixtral")
    loss = task.loss(model.train(), batch, None)
    output = model(batch["input_ids"], position_ids=batch["position_ids"], use_cache=False, output_router_logits=True)
    expected = tiny_models.plain_loss("mixtral", ROWS)[1].item()
    assert (loss.total / loss.count).item() == pytest.approx(expected + 0.5 * output.aux_loss.item(), abs=1e-5)
    means = {name: (value / loss.count).item() for name, value in {"loss": loss.total, **loss.parts}.items()}
    assert task.training_metrics(means) == pytest.approx({"loss": expected, "router_loss": output.aux_loss.item()})


def test_an_adapted_head_has_the_plain_models_loss():
    task, model, batch = task_and_batch("qwen2", "--model.lora-rank 2 --model.lora-targets lm_head")
    loss = task.loss(model, batch, None)
    assert (loss.total / loss.count).item() == pytest.approx(tiny_models.plain_loss("qwen2", ROWS)[1].item(), abs=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (torch.bfloat16, 3e-2), (torch.float16, 3e-3)])
@pytest.mark.parametrize("softcap", [head.LogitSoftcap(), head.LogitSoftcap(0.5, 3.0)])
def test_the_chunked_loss_equals_torchs_under_autocast_and_loss_scaling(monkeypatch, dtype, tolerance, softcap):
    monkeypatch.setattr(tiles, "CPU_LOGITS", 1)  # Chunks of 256 rows, and a last one that is not full.
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(8, 2500), (3 * torch.randn(2, 150, 8)).requires_grad_()
    targets = torch.randint(2500, (2, 150)).where(torch.rand(2, 150) > 0.2, IGNORED)
    expected = F.cross_entropy(softcap(layer(hidden)).flatten(0, 1), targets.flatten())
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = head.mean_cross_entropy(hidden, layer, targets, None, softcap)
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance)
    inputs = hidden, layer.weight, layer.bias
    for ours, theirs in zip(
        torch.autograd.grad(65536 * loss, inputs), torch.autograd.grad(expected, inputs), strict=True
    ):
        assert (ours / 65536 - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (torch.bfloat16, 3e-2), (torch.float16, 3e-3)])
@pytest.mark.parametrize("softcap", [head.LogitSoftcap(), head.LogitSoftcap(0.5, 3.0)])
@pytest.mark.parametrize("trained", [("weight", "bias"), ("bias",), ()])
def test_chunked_log_probs_equal_torchs_whatever_weight_each_is_given(monkeypatch, dtype, tolerance, softcap, trained):
    monkeypatch.setattr(tiles, "CPU_LOGITS", 1)
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(8, 2500).requires_grad_(False), (3 * torch.randn(2, 180, 8)).requires_grad_()
    inputs = [hidden, *(getattr(layer, name).requires_grad_() for name in trained)]
    targets = torch.randint(2500, (2, 180)).where(torch.rand(2, 180) > 0.2, IGNORED)
    scored = (targets.flatten() != IGNORED).nonzero()[:, 0]
    weights = torch.randn(len(scored)) / len(scored)
    expected = softcap(layer(hidden)).log_softmax(-1).flatten(0, 1)[scored, targets.flatten()[scored]]
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        log_probs = head.ScoredHead.of(hidden, layer, targets, scored, softcap).log_probs()
    assert log_probs.dtype == torch.float32 and (log_probs - expected).norm() < tolerance * expected.norm()
    ours = torch.autograd.grad(log_probs, inputs, 65536 * weights)
    for scaled, theirs in zip(ours, torch.autograd.grad(expected, inputs, weights), strict=True):
        assert (scaled / 65536 - theirs).norm() < tolerance * theirs.norm()


class Watch(TorchDispatchMode):
    """Counts the multiplications in matrix products, and notes the most values that one operation gives."""

    multiplications = 0
    largest = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.multiplications += result.numel() * arguments[-1].shape[0]
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize(("mode", "count"), [("no gradient", 1), ("frozen", 2), ("trained", 4)])
def test_log_probs_take_no_more_products_than_needed_and_keep_no_logits(monkeypatch, mode, count):
    monkeypatch.setattr(tiles, "CPU_LOGITS", 1)
    positions, width, vocabulary = 600, 8, 4000
    layer = torch.nn.Linear(width, vocabulary).requires_grad_(mode != "frozen")
    hidden, targets = torch.randn(1, positions, width, requires_grad=True), torch.randint(vocabulary, (1, positions))
    saved = []

    def note(tensor):
        saved.append(tensor.numel())
        return tensor

    with Watch() as watch, torch.set_grad_enabled(mode != "no gradient"):
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            log_probs = head.ScoredHead.of(hidden, layer, targets, None).log_probs()
        if log_probs.requires_grad:
            log_probs.sum().backward()
    assert watch.multiplications == count * positions * width * vocabulary
    assert watch.largest == tiles.FEWEST_ROWS * tiles.CPU_TILE
    assert sum(saved) < positions * vocabulary / 50


def test_log_probs_are_the_same_in_a_compiled_model():
    torch.manual_seed(0)
    layer, hidden, targets = torch.nn.Linear(8, 2500), torch.randn(1, 20, 8), torch.randint(2500, (1, 20))

    def gradient(wrap):
        total = wrap(lambda: head.ScoredHead.of(2 * hidden, layer, targets, None).log_probs().square().sum())()
        return torch.autograd.grad(total, layer.weight)[0]

    compiled = gradient(lambda function: torch.compile(function, backend="aot_eager"))
    assert torch.equal(compiled, gradient(lambda function: function)) and compiled.any()


def test_a_batch_without_targets_has_a_gradient_of_zero():
    layer, hidden = torch.nn.Linear(8, 2500), torch.randn(1, 4, 8)
    loss = head.mean_cross_entropy(hidden, layer, torch.full((1, 4), IGNORED), torch.zeros(0, dtype=torch.long))
    loss.backward()
    assert loss == 0 and not layer.weight.grad.any()


@pytest.fixture(scope="module")
def decoder():
    torch.manual_seed(0)
    model = Decoder(DecoderConfig(width=16), 11, 16).requires_grad_(False)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model


def packer(packs):
    return Packer(16, may_pack=lambda: packs)


def summed(model, batch):
    options = {key: batch[key] for key in ("position_ids", "scored") if key in batch}
    count = int((batch["targets"] != IGNORED).sum())
    return count, model(batch["input_ids"], batch["targets"], **options)["loss"].item() * count


@given(st.lists(st.lists(st.integers(0, 10), min_size=2, max_size=17), min_size=1, max_size=9))
def test_the_decoder_gives_packed_examples_the_loss_that_they_have_alone(decoder, rows):
    examples = [Example(np.array(row), np.arange(len(row)) >= len(row) // 2) for row in rows]
    packed = packer(packs=True).examples(examples)
    alone = np.sum([summed(decoder, packer(packs=False).examples([example])) for example in examples], 0)
    assert packed["input_ids"].shape[1] <= 16 and summed(decoder, packed) == pytest.approx(tuple(alone), rel=1e-5)


@given(st.integers(0, 999), st.floats(0, 1))
def test_documents_in_a_window_are_kept_apart_whether_packed_or_padded(decoder, seed, boundaries):
    random = np.random.RandomState(seed)
    tokens, trained = random.randint(11, size=(3, 17)), random.rand(3, 17) >= boundaries
    packed, padded = (summed(decoder, packer(packs).windows(tokens, trained)) for packs in (True, False))
    assert packed == pytest.approx(padded, rel=1e-5) and packed[0] == trained[:, 1:].sum()
