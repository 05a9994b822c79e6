"""An exponential moving average of a model's weights and buffers."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from accel_trainer.config.schema import EmaConfig
from accel_trainer.optim.buffers import Buffers
from accel_trainer.runtime import compat
from accel_trainer.runtime.sharding.dtensor import local


class Ema:
    """The moving average. With a decay of zero it holds nothing, and `weights` and `applied` give the model's own."""

    def __init__(self, model: nn.Module, config: EmaConfig) -> None:
        self.model = model
        self.config = config
        self._trained: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._buffers = Buffers(model)
        self.averages: dict[str, Tensor] = {}
        self.updates = 0
        self.load({}, updates=0)

    def _live(self) -> dict[str, Tensor]:
        """The model's own tensors, of which there are averages."""
        if not self.config.decay:
            return {}
        buffers = dict(zip(self._buffers.names, self._buffers.tensors(), strict=True))
        return self._trained | buffers

    @torch.no_grad()
    def load(self, averages: Mapping[str, Tensor], updates: int) -> None:
        """Take stored averages. Where there are none, start from the model's present values."""
        self.updates = updates
        self.averages = {name: torch.empty_like(value) for name, value in self._live().items()}
        for name, value in self._live().items():
            local(self.averages[name]).copy_(local(averages.get(name, value)))

    @torch.no_grad()
    def update(self) -> None:
        if not self.averages:
            return
        self.updates += 1
        decay = self.config.decay
        if self.config.warmup:
            decay = min(decay, (1 + self.updates) / (10 + self.updates))
        # Offloaded weights are on the host, and the buffers are not.
        averages = defaultdict(list)
        values = defaultdict(list)
        for name, value in self._live().items():
            if value.is_floating_point():
                averages[value.device].append(local(self.averages[name]))
                values[value.device].append(local(value))
            else:
                self.averages[name].copy_(value)
        for device in averages:
            compat.foreach_lerp_(averages[device], values[device], 1 - decay)

    def weights(self) -> dict[str, Tensor]:
        """The model's state dict with averages in place of values, under every name of a tied weight."""
        averages = {id(value): self.averages[name] for name, value in self._live().items()}
        state = self.model.state_dict(keep_vars=True)
        return {name: averages.get(id(value), value).detach() for name, value in state.items()}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within this, the model has the averages as its weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, value in self._live().items():
            average = local(self.averages[name])
            held = local(value).clone()
            local(value).copy_(average)
            average.copy_(held)
