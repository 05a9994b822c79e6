"""LoRA through peft, with a state dict that holds only what trains."""

import hashlib
import warnings
from typing import Any

from torch import nn

from accel_trainer import UsageError, require_extra
from accel_trainer.tasks.lm.config import DecoderConfig

SAMPLED_WEIGHTS = 4096


class Adapters:
    """Puts adapters into `model`, which stays the module that is trained."""

    def __init__(self, model: Any, config: DecoderConfig, stored_base: str | None) -> None:
        require_extra("--model.lora-rank", "lm", "peft")
        import peft

        self.base = _digest(model)
        if stored_base not in (None, self.base):
            raise UsageError(
                f"{config.name} no longer has the weights that these adapters were trained on. Restore them."
            )
        rank, targets = config.lora_rank, list(config.lora_targets) or "all-linear"
        alpha: Any = config.lora_alpha or 2 * rank
        settings = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, target_modules=targets)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fan_in_fan_out")  # It sets that itself.
                self.wrapper: Any = peft.get_peft_model(model, settings)
        except ValueError as error:
            names = {name.rpartition(".")[2] for name, layer in model.named_modules() if hasattr(layer, "weight")}
            raise UsageError(
                f"LoRA cannot be added: {str(error)[:200]} Choose --model.lora-targets from {', '.join(sorted(names))}."
            ) from None
        frozen = {name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad}

        def leave_out(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
            for name in frozen:
                state.pop(prefix + name, None)

        def do_without(module: nn.Module, found: Any) -> None:
            found.missing_keys[:] = [name for name in found.missing_keys if name not in frozen]

        self._hooks = (
            model.register_state_dict_post_hook(leave_out),
            model.register_load_state_dict_post_hook(do_without),
        )

    def merged(self) -> nn.Module:
        for hook in self._hooks:
            hook.remove()
        return self.wrapper.merge_and_unload()


def _digest(model: nn.Module) -> str:
    """Of a spread of each tensor's values: any training changes nearly all of them."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().flatten()[:: weight.numel() // SAMPLED_WEIGHTS + 1].numpy().tobytes())
    return digest.hexdigest()[:12]
