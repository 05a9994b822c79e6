"""The buffers that training changes, such as BatchNorm's statistics."""

from torch import Tensor, nn


class Buffers:
    """A model's stored buffers. They are looked up on each use, because a module may replace one."""

    def __init__(self, model: nn.Module) -> None:
        stored = model.state_dict().keys()
        self.names = [name for name, _ in model.named_buffers() if name in stored]
        places = (name.rpartition(".") for name in self.names)
        self._places = [(model.get_submodule(owner), attribute) for owner, _, attribute in places]

    def tensors(self) -> list[Tensor]:
        return [getattr(module, attribute) for module, attribute in self._places]
