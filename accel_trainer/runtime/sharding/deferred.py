"""Weights that are described now and computed later, one at a time, and only as far as they are needed.

A model on `meta` has forgotten how its weights were to be made. A `Deferred` tensor holds no values either, but keeps
a recipe: where they come from (a file, a constant, a random draw, other such tensors) and what has been done to them
since. So any code can build, load, resize or merge a model of any size as it would a small one, and each process then
computes just its own rows. They are, bit for bit, those of a model that was built whole.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from accel_trainer.runtime import compat

aten = torch.ops.aten

#: Selects some of a tensor's values.
Pick = Callable[[Tensor], Tensor]
#: Computes those, as a tensor that shares memory with nothing.
Reader = Callable[[Pick], Tensor]
Step = Callable[[Tensor], Tensor]

_FILLS = (aten.zero_, aten.fill_)
_DRAWS = (aten.normal_, aten.uniform_)
_COPIES = (aten.clone, compat.to_copy)


@dataclass(frozen=True)
class Rows:
    """The one kind of pick that can be passed on to the parts of a joined tensor."""

    rows: slice

    def __call__(self, tensor: Tensor) -> Tensor:
        return tensor if self == WHOLE else tensor[self.rows]


WHOLE = Rows(slice(None))


@dataclass(frozen=True)
class _Recipe:
    start: Reader
    edits: tuple[Step, ...] = ()  # Each changes the whole tensor in place.


@dataclass
class _Memory:
    """What a tensor shares with its views."""

    recipe: _Recipe
    is_drawn: bool = True


class Deferred(Tensor):
    """It passes for a tensor on the CPU. An operation that also takes real values is computed at once."""

    memory: _Memory
    views: tuple[Step, ...]  # From the memory's own tensor to this one.

    __torch_function__ = compat.no_torch_function

    def __new__(cls, like: Tensor, memory: _Memory, views: tuple[Step, ...] = ()) -> Self:
        tensor = compat.without_values(cls, like)
        tensor.memory = memory
        tensor.views = views
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:  # type: ignore[override]
        call = _Call(operation, tuple(arguments), options or {})
        if compat.is_in_place(operation):
            return _edit(call) if isinstance(arguments[0], Deferred) else call.compute()
        if operation.is_view:
            return _view(call)
        return _derive(call)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        other = value if isinstance(value, Deferred) else deferred(value, _reader(value))
        compat.set_data(self, other)
        self.memory = other.memory
        self.views = other.views

    def tolist(self) -> Any:
        return computed(self).tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Deferred({tuple(self.shape)}, {self.dtype})"


def deferred(like: Tensor, read: Reader) -> Deferred:
    """`like` gives the shape and type, and may be on `meta`."""
    return Deferred(like, _Memory(_Recipe(read)))


def deferred_file(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file. It is opened for each read, since mapped pages count as a process's memory."""

    def reader(name: str) -> Reader:
        def read(pick: Pick) -> Tensor:
            with safe_open(path, "pt") as file:
                return pick(file.get_tensor(name)).clone()

        return read

    with safe_open(path, "pt") as file:
        return {name: deferred(file.get_tensor(name), reader(name)) for name in file.keys()}  # noqa: SIM118


def computed(tensor: Tensor, pick: Pick = WHOLE) -> Tensor:
    """The picked values of any tensor, deferred or not."""
    return _reader(tensor)(pick) if isinstance(tensor, Deferred) else pick(tensor.detach())


def transformed(tensor: Tensor, by_rows: Step, like: Tensor) -> Tensor:
    """`by_rows(tensor)`, deferred if the tensor is. The function must make each row of `like` from that row alone."""
    if not isinstance(tensor, Deferred):
        return by_rows(tensor.detach())
    read = _reader(tensor)
    return deferred(like, lambda pick: by_rows(read(pick)) if isinstance(pick, Rows) else pick(by_rows(read(WHOLE))))


def is_deferred(model: nn.Module) -> bool:
    return any(isinstance(parameter, Deferred) for parameter in model.parameters())


@contextmanager
def deferred_weights(drawn: bool = True) -> Iterator[None]:
    """Modules that are built in here have deferred matrices, which the loop computes where they belong.

    Random values are drawn and thrown away, to move the generator on. If stored weights will overwrite them all,
    `drawn=False` saves that time, and makes them NaN.
    """
    with _Deferring(drawn):
        yield


class _Deferring(TorchFunctionMode):
    def __init__(self, drawn: bool) -> None:
        super().__init__()
        self.drawn = drawn

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        is_plain = str(options.get("device") or "cpu") == "cpu" and options.keys() <= {"device", "dtype", "size"}
        if function in (torch.empty, torch.zeros) and is_plain:
            like = function(*arguments, **{**options, "device": "meta"})
            if like.ndim > 1 and like.is_floating_point():
                return Deferred(like, _Memory(_Recipe(_constant(like, 0)), self.drawn))
        return function(*arguments, **options)


# Readers


def _constant(like: Tensor, value: Any) -> Reader:
    shape = like.shape
    dtype = like.dtype
    return lambda pick: pick(torch.tensor(value, dtype=dtype).expand(shape)).clone().contiguous()


def _reader(tensor: Tensor) -> Reader:
    """A reader of the values that it has now, whatever is done to it later."""
    if not isinstance(tensor, Deferred):
        copy = tensor.detach().clone()
        return lambda pick: pick(copy).clone()
    recipe = tensor.memory.recipe
    views = tensor.views
    if not recipe.edits and not views:
        return recipe.start

    def read(pick: Pick) -> Tensor:
        whole = recipe.start(WHOLE)
        for edit in recipe.edits:
            edit(whole)
        return _picked(_viewed(whole, views), pick)

    return read


def _viewed(tensor: Tensor, views: Sequence[Step]) -> Tensor:
    for view in views:
        tensor = view(tensor)
    return tensor


def _picked(tensor: Tensor, pick: Pick) -> Tensor:
    """The picked part, without holding on to the rest."""
    part = pick(tensor)
    return part if part.nbytes == part.untyped_storage().nbytes() else part.clone()


# Operations


@dataclass(frozen=True)
class _Source:
    """A call's argument that was a tensor."""

    read: Reader


@dataclass(frozen=True)
class _Call:
    operation: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def kind(self) -> Any:
        return self.operation.overloadpacket

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.operation.tags

    def mapped(self, kind: type, convert: Callable[[Any], Any]) -> Self:
        arguments, options = compat.map_nested(kind, convert, (self.arguments, self.options))
        return replace(self, arguments=arguments, options=options)

    def without_first(self) -> Self:
        return replace(self, arguments=self.arguments[1:])

    def run(self, *first: Tensor) -> Any:
        return self.operation(*first, *self.arguments, **self.options)

    def compute(self) -> Any:
        return self.mapped(Deferred, computed).run()

    def on_meta(self) -> Any:
        call = self.mapped(Tensor, _on_meta)
        return replace(call, options=call.options | ({"device": "meta"} if "device" in call.options else {})).run()

    def recorded(self) -> Self:
        return self.mapped(Tensor, lambda tensor: _Source(_reader(tensor)))

    def replay(self, *first: Tensor, pick: Pick = WHOLE) -> Any:
        """The result of a recorded call. `pick` is applied to each of its tensors."""
        return self.mapped(_Source, lambda source: source.read(pick)).run(*first)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _view(call: _Call) -> Any:
    base = call.arguments[0]
    view = call.without_first().run
    like = call.on_meta()
    if isinstance(like, Tensor):
        is_the_same = (like.shape, like.stride(), like.dtype) == (base.shape, base.stride(), base.dtype)
        return Deferred(like, base.memory, base.views if is_the_same else (*base.views, view))

    def part(index: int) -> Step:
        return lambda tensor: view(tensor)[index]

    return [Deferred(each, base.memory, (*base.views, part(index))) for index, each in enumerate(like)]


def _edit(call: _Call) -> Tensor:
    target, *others = call.arguments
    memory = target.memory
    views = target.views
    if call.kind is aten.set_ and getattr(others[0], "memory", None) is memory and others[0].views == views:
        return target  # torch's parametrizations set a weight to itself.
    if torch.Tag.inplace_view in call.operation.tags:
        raise NotImplementedError(f"{call.operation} cannot be deferred")

    covers_all = not views and target.is_contiguous()
    if call.is_random and not memory.is_drawn:
        memory.recipe = _Recipe(_constant(target, torch.nan))
    elif covers_all and call.kind in _FILLS:
        memory.recipe = _Recipe(_constant(target, float(others[0]) if others else 0))
    elif covers_all and call.kind is aten.copy_ and others[0].shape == target.shape:
        memory.recipe = _Recipe(_as_contiguous(_reader(others[0]), target.dtype))
    else:
        change = _recorded_draw(call) if call.is_random else call.without_first().recorded().replay
        before = _Recipe(_constant(target, 0)) if covers_all and call.kind in _DRAWS else memory.recipe
        memory.recipe = _Recipe(before.start, (*before.edits, lambda whole: change(_viewed(whole, views))))
    return target


def _as_contiguous(read: Reader, dtype: torch.dtype) -> Reader:
    return lambda pick: read(pick).to("cpu", dtype).contiguous()


def _recorded_draw(call: _Call) -> Step:
    target = call.arguments[0]
    draw = call.without_first()
    state = (call.options.get("generator") or torch.default_generator).get_state()
    draw.run(torch.empty_strided(target.shape, target.stride(), dtype=target.dtype))

    def draw_again(tensor: Tensor) -> Tensor:
        generator = torch.Generator()
        generator.set_state(state)
        return replace(draw, options=draw.options | {"generator": generator}).run(tensor)

    return draw_again


def _derive(call: _Call) -> Any:
    """A new tensor, which is deferred if all that it is made from is."""
    tensors: list[Tensor] = []
    call.mapped(Tensor, tensors.append)
    takes_real_values = any(not isinstance(tensor, Deferred) and tensor.ndim for tensor in tensors)
    leaves_the_cpu = str(call.options.get("device") or "cpu") != "cpu"
    if takes_real_values or leaves_the_cpu or call.is_random:
        return call.compute()
    try:
        like = call.on_meta()
    except (RuntimeError, NotImplementedError):  # What it gives depends on the values.
        return call.compute()
    return deferred(like, _reader_of_result(call)) if isinstance(like, Tensor) else call.compute()


def _reader_of_result(call: _Call) -> Reader:
    """Where it can, it passes the pick on, so that no more is read of a file than is wanted."""
    recorded = call.recorded()
    joins = call.kind in (aten.cat, aten.stack)
    axis = (call.arguments[1] if len(call.arguments) > 1 else 0) if joins else None

    def read(pick: Pick) -> Tensor:
        if recorded.kind in _COPIES:
            return recorded.replay(pick=pick)
        if isinstance(pick, Rows) and axis is not None and axis > 0:
            return recorded.replay(pick=pick)
        if isinstance(pick, Rows) and axis == 0 and recorded.kind is aten.stack:
            sources = recorded.arguments[0]
            if wanted := sources[pick.rows]:
                return torch.stack([source.read(WHOLE) for source in wanted])
        return _picked(recorded.replay(), pick)

    return read
