"""bitsandbytes' AdamW, whose two moments take a byte each. Importing this imports bitsandbytes."""

from typing import Any

import torch
from torch import Tensor

from accel_trainer.hf.loading import import_bitsandbytes

bitsandbytes = import_bitsandbytes()


class AdamW8bit(bitsandbytes.optim.AdamW8bit):  # type: ignore[name-defined]
    """AdamW in 8 bits, whose step neither waits for the GPU after each weight nor changes a weight's layout."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:
        for group_number, group in enumerate(self.param_groups):
            for number, weight in enumerate(group["params"]):
                if weight.grad is not None:
                    self._update(group, weight, group_number, number)

    def _update(self, group: dict[str, Any], weight: Tensor, *place: int) -> None:
        """The kernels take all tensors for contiguous."""
        as_laid_out = weight.data
        state = self.state[weight]
        if not state:
            self.init_state(group, weight, *place)
        for moment in ("state1", "state2"):
            state[moment] = state[moment].contiguous()
        self.update_step(group, weight, *place)
        if not as_laid_out.is_contiguous():
            weight.data = as_laid_out.copy_(weight)
