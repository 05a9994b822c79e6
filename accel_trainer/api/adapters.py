"""A model with adapters: only what trains is stored, with a digest of the rest."""

import hashlib
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from accel_trainer.runtime.sharding.deferred import computed
from accel_trainer.runtime.sharding.dtensor import local

BASE_FILE = "base.txt"
SAMPLED_WEIGHTS = 4096  # Of each tensor.


def has_adapters(model: nn.Module) -> bool:
    return any(getattr(module, "peft_config", None) for module in model.modules())


def sampled_digest(weights: Iterable[Tensor]) -> str:
    """A digest of a spread of each tensor's values: any training changes nearly all of them."""
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(spread_of(weight).numpy().tobytes())
    return digest.hexdigest()[:12]


def spread_of(weight: Tensor) -> Tensor:
    """Some evenly spaced values, in fp32 on the CPU."""
    return computed(local(weight), _spread).detach().float().cpu()


def _spread(weight: Tensor) -> Tensor:
    stride = weight.numel() // SAMPLED_WEIGHTS + 1
    return weight.flatten()[::stride]


def frozen_names(model: nn.Module) -> set[str]:
    return {name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad}


def base_digest(model: nn.Module) -> str:
    """A digest of the frozen weights, without the unused originals of modules that peft has copied to train."""
    frozen = {name: weight for name, weight in model.named_parameters() if not weight.requires_grad}
    return sampled_digest(weight for name, weight in frozen.items() if ".original_module." not in name)


def hide_frozen_weights(model: nn.Module) -> list[RemovableHandle]:
    """Until the hooks are removed, they are not in the model's state dict, and are not missed when one is loaded."""
    frozen = frozen_names(model)

    def after_saving(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
        for name in frozen:
            state.pop(prefix + name, None)

    def after_loading(module: nn.Module, incompatible: Any) -> None:
        incompatible.missing_keys[:] = [name for name in incompatible.missing_keys if name not in frozen]

    return [model.register_state_dict_post_hook(after_saving), model.register_load_state_dict_post_hook(after_loading)]
