"""Each of these fails when what hf/ reaches into moves."""

import importlib
from pathlib import Path

import datasets
import pytest
import tiny_models
import torch
import transformers

from accel_trainer import computed, is_deferred
from accel_trainer.hf import attention, deferred, loading, private


def test_a_chat_template_is_compiled_in_the_sandbox_and_takes_our_clock():
    assert private.compile_chat_template("{{ strftime_now('%Y') }}").render(strftime_now=lambda _: "1999") == "1999"
    with pytest.raises(Exception, match="unsafe"):
        private.compile_chat_template("{{ [].append(1) }}").render()


def test_a_config_forgets_the_kernel_that_it_names():
    config = transformers.LlamaConfig(**tiny_models.COMMON, attn_implementation="someone/kernel")
    private.forget_kernels(config)
    assert transformers.AutoModel.from_config(config).config._attn_implementation == "sdpa"


def test_detection_losses_still_ask_for_other_processes_by_these_names():
    losses = importlib.import_module("transformers.loss.loss_for_object_detection")
    (name, *_) = vars(losses).keys() & private.ASKING_FOR_PROCESSES
    before = getattr(losses, name)
    with private.losses_of_one_process():
        assert getattr(losses, name) is not before and getattr(losses, name)() is False
    assert getattr(losses, name) is before


def test_a_tables_fingerprint_follows_its_content():
    first, same, other = (private.fingerprint_of(datasets.Dataset.from_dict({"a": [n]})) for n in (1, 1, 2))
    assert first == same != other


def test_transformers_still_fetches_kernels_through_the_function_that_is_refused():
    name = "transformers.integrations.hub_kernels"
    assert loading.KERNEL_FETCHERS[name] in Path(importlib.import_module(name).__file__).read_text()


def test_deferred_weights_are_read_and_written_as_transformers_does():
    tiny_models.save("mixtral", "base")
    with deferred.reading_later():
        model = transformers.AutoModelForCausalLM.from_pretrained("base")
    assert is_deferred(model)
    deferred.save_pretrained(model, Path("again"))
    again = transformers.AutoModelForCausalLM.from_pretrained("again").state_dict()
    assert all(torch.equal(computed(weight), again[name]) for name, weight in model.state_dict().items())


def test_a_ready_mask_keeps_packed_examples_apart():
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_models.save("llama"))
    tokens, positions = torch.tensor([[5, 6, 7, 8]]), torch.tensor([[0, 1, 0, 1]])
    masks = attention.ReadyMasks()
    packed = model(tokens, position_ids=positions, use_cache=False, **masks.arguments(positions, tokens.device))
    alone = model(tokens[:, 2:], use_cache=False, **masks.arguments(None, tokens.device))
    torch.testing.assert_close(packed.logits[:, 2:], alone.logits)
