"""The buffers that training changes, such as BatchNorm's statistics."""

from torch import Tensor, nn


class Buffers:
    """A model's stored buffers. They are looked up on each use, because a module may replace one."""

    def __init__(self, model: nn.Module) -> None:
        stored = model.state_dict().keys()
        self.names = [name for name, _ in model.named_buffers() if name in stored]
        self._places: list[tuple[nn.Module, str]] = []
        for name in self.names:
            owner, _, attribute = name.rpartition(".")
            self._places.append((model.get_submodule(owner), attribute))

    def tensors(self) -> list[Tensor]:
        return [getattr(module, attribute) for module, attribute in self._places]
