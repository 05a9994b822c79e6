"""LoRA through peft, with a state dict that holds only what trains."""

import hashlib
import warnings
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from accel_trainer import UsageError, require_extra
from accel_trainer.tasks.lm.config import DecoderConfig

SAMPLED_WEIGHTS = 4096  # Of each tensor, for the digest.


class Lora:
    """Puts adapters into `model`, which stays the module that is trained."""

    def __init__(self, model: nn.Module, config: DecoderConfig, stored_digest: str | None) -> None:
        """`stored_digest` is the `base_digest` of the run whose adapters are to be loaded, if any."""
        require_extra("--model.lora-rank", "lm", "peft")
        self.base_digest = _digest(model)
        if stored_digest not in (None, self.base_digest):
            raise UsageError(
                f"{config.name} no longer has the weights that these adapters were trained on. Restore them."
            )
        self.peft_model = _add_adapters(model, config)
        self._hooks = _hide_frozen_weights(model)

    def merged(self) -> nn.Module:
        """The plain model, with the adapters added into its weights. It cannot be undone."""
        for hook in self._hooks:
            hook.remove()
        return self.peft_model.merge_and_unload()


def _add_adapters(model: Any, config: DecoderConfig) -> Any:
    import peft

    alpha: Any = config.lora_alpha or 2 * config.lora_rank  # peft declares an int, and takes any number.
    targets = list(config.lora_targets) or "all-linear"
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=config.lora_rank, lora_alpha=alpha, target_modules=targets)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # It sets that itself.
            return peft.get_peft_model(model, settings)
    except ValueError as error:
        names = {name.split(".")[-1] for name, layer in model.named_modules() if hasattr(layer, "weight")}
        raise UsageError(
            f"LoRA cannot be added: {str(error)[:200]} Choose --model.lora-targets from {', '.join(sorted(names))}."
        ) from None


def _hide_frozen_weights(model: nn.Module) -> list[RemovableHandle]:
    """Leave them out of the model's state dict, and do not miss them when one is loaded."""
    frozen = {name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad}

    def after_saving(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
        for name in frozen:
            state.pop(prefix + name, None)

    def after_loading(module: nn.Module, incompatible: Any) -> None:
        incompatible.missing_keys[:] = [name for name in incompatible.missing_keys if name not in frozen]

    return [model.register_state_dict_post_hook(after_saving), model.register_load_state_dict_post_hook(after_loading)]


def _digest(model: nn.Module) -> str:
    """Of a spread of each tensor's values: any training changes nearly all of them."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        stride = weight.numel() // SAMPLED_WEIGHTS + 1
        digest.update(weight.detach().flatten()[::stride].numpy().tobytes())
    return digest.hexdigest()[:12]
