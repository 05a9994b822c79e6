"""A model comes back from evaluation as it was, and no code from the hub runs without the user's word."""

import importlib.util
import sys
from pathlib import Path

import pytest
import tiny_models
from harness import cli
from torch import nn

from accel_trainer import UsageError, from_transformers
from accel_trainer.runtime.modes import training_mode
from accel_trainer.runtime.sharding.fsdp import inference


class Switching(nn.Linear):
    """As a layer does that merges its adapter, or takes a kernel without a backward pass, for inference."""

    form = "training"

    def train(self, mode=True):
        self.form = "training" if mode else "inference"
        return super().train(mode)


def test_each_module_is_put_back_through_its_own_train():
    model = nn.Sequential(Switching(2, 2), nn.Sequential(Switching(2, 2).requires_grad_(False), nn.Dropout()))
    model[1][0].eval()
    before = [module.training for module in model.modules()]
    with inference(model):
        assert model[0].form == "inference"
    for _ in range(2):
        assert (model[0].form, model[1][0].form) == ("training", "inference")
        assert [module.training for module in model.modules()] == before
        training_mode(model)


def test_a_kernel_that_a_model_asks_for_needs_the_users_word():
    from transformers.integrations import hub_kernels

    fetch = hub_kernels.get_kernel_hub
    with pytest.raises(UsageError, match=r"some/kernel.*--trust-code"), from_transformers("--model.name", "mine"):
        hub_kernels.get_kernel("some/kernel", version=1)
    with from_transformers("--model.name", "mine", trust_code=True):
        assert hub_kernels.get_kernel_hub is fetch


def on_a_cpu_for_which_bitsandbytes_wants_a_kernel():
    """Its import asks the hub on a CPU with AVX512-BF16. Here it does so on any."""
    import kernels

    kernels.get_kernel = lambda name, **options: Path("fetched").touch()
    kept = sys.modules.pop("bitsandbytes")
    sys.modules.pop("accel_trainer.optim.adamw8bit")

    class Importer:
        def find_spec(self, name, *unused):
            return importlib.util.spec_from_loader(name, self) if name == "bitsandbytes" else None

        def create_module(self, spec):
            return kept

        def exec_module(self, module):
            Path("imported").touch()
            with pytest.raises(UsageError):
                kernels.get_kernel("kernels-community/quantization-bitsandbytes")

    sys.meta_path.insert(0, Importer())


@pytest.mark.parametrize("flags", ["--model.lora-rank 2", "--optim.name adamw8bit"])
def test_importing_bitsandbytes_fetches_no_kernel(flags):
    tiny_models.save("llama")
    tiny_models.write_rows("rows.jsonl", [{"text": row["answer"]} for row in tiny_models.pairs(50)])
    command = "lm --model.name llama --data.path rows.jsonl --data.context 8 --sample.tokens 0 --debug"
    cli(command, flags, before=on_a_cpu_for_which_bitsandbytes_wants_a_kernel)
    assert Path("imported").exists() and not Path("fetched").exists()
