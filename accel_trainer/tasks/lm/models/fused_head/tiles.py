"""The output layer's maths, a chunk of positions and a tile of the vocabulary at a time.

For one position, with hidden state x, target t, and the output layer's weight W and bias b:

    u = W x + b                       the layer's output, one number for each token of the vocabulary
    z = c tanh(s u / c)               the logits: LogitSoftcap, with scale s and cap c. Without a cap, z = s u
    loss = logsumexp(z) - z[t]

    dloss/dz = softmax(z) - onehot(t)
    dz/du = s (1 - (z / c)^2)         or s, without a cap
    g = dloss/dz * dz/du
    dloss/dx = W^T g        dloss/dW = g x^T        dloss/db = g

Positions are independent, so they are taken a *chunk* of rows at a time. Within a chunk the vocabulary is taken a
*tile* of columns at a time. Tile k gives its peak m_k = max z and its exponentials e_k = exp(z - m_k), and then

    logsumexp(z) = logsumexp over k of (m_k + log sum(e_k))
    softmax(z) on tile k = e_k exp(m_k - logsumexp(z))

g is formed in the memory of e_k, so only one chunk's logits are held. Matrix products and the e_k that are held have
autocast's type. All else is fp32, and so is the subtraction of the one-hot, in which most digits may cancel.

In shapes, `rows` counts the positions in a chunk, and `columns` the tokens in a tile.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_trainer import on_gpu
from accel_trainer.tasks.lm.data.packing import IGNORED

CPU_LOGITS = 2**24  # Held at a time.
GPU_LOGITS = 2**27
CPU_TILE = 2048  # Columns, so that a tile goes from the product to its exponential without leaving the cache.
FEWEST_ROWS = 256  # In a chunk.
ROW_MULTIPLE = 64
FP16_HEADROOM = 64  # The weight gradient sums over rows before the loss scale has had any say.


class LogitSoftcap(NamedTuple):
    """What a model does after its output layer: z = cap * tanh(scale * u / cap), or just the scaling."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, outputs: Tensor) -> Tensor:
        scaled = outputs if self.scale == 1 else outputs * self.scale
        if self.cap is None:
            return scaled
        return self.cap * (scaled / self.cap).tanh()

    def cap_derivative(self, logits: Tensor) -> Tensor | None:
        """1 - (z / c)^2, from the capped logits z; None without a cap. Times the scale, it is dz/du."""
        if self.cap is None:
            return None
        return 1 - (logits / self.cap).square()


class Layer(NamedTuple):
    """The output layer, and the type of the matrix products."""

    weight: Tensor  # (vocabulary, width)
    bias: Tensor | None  # (vocabulary,)
    softcap: LogitSoftcap
    dtype: torch.dtype

    @classmethod
    def cast(cls, weight: Tensor, bias: Tensor | None, softcap: LogitSoftcap, dtype: torch.dtype) -> Self:
        """A weight that would grow by it is cast a tile at a time."""
        would_grow = weight.element_size() < dtype.itemsize
        return cls(weight if would_grow else weight.to(dtype), None if bias is None else bias.to(dtype), softcap, dtype)

    def weight_of(self, columns: slice) -> Tensor:
        return self.weight[columns].to(self.dtype)

    @property
    def tile_size(self) -> int:
        return len(self.weight) if on_gpu(self.weight) else CPU_TILE

    @property
    def tiles(self) -> list[slice]:
        return _slices(len(self.weight), self.tile_size)

    def chunks(self, positions: int) -> list[slice]:
        fitting = (GPU_LOGITS if on_gpu(self.weight) else CPU_LOGITS) // len(self.weight)
        return _slices(positions, max(FEWEST_ROWS, fitting // ROW_MULTIPLE * ROW_MULTIPLE))


class Gradients(NamedTuple):
    """Sums in fp32, each None if it is not wanted."""

    hidden: Tensor | None  # (positions, width)
    weight: Tensor | None  # (vocabulary, width)
    bias: Tensor | None  # (vocabulary,)

    @classmethod
    def zeros(cls, tensors: Iterable[Tensor | None], needed: Iterable[bool]) -> Self:
        """Zero gradients for whichever of the hidden states, the weight and the bias are `needed`."""
        sums = [
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and is_needed else None
            for tensor, is_needed in zip(tensors, needed, strict=True)
        ]
        return cls(*sums)

    @property
    def wanted(self) -> bool:
        return any(gradient is not None for gradient in self)

    def of_rows(self, rows: slice) -> Self:
        """Views of what one chunk adds to."""
        return self if self.hidden is None else self._replace(hidden=self.hidden[rows])


class ChunkLosses(NamedTuple):
    losses: Tensor  # (rows,), 0 where there is no target.
    log_sum_exp: Tensor  # (rows,)


class _Targets(NamedTuple):
    """Each row's target, as a tile and a column in it. Nothing is selected by a mask, which would wait for a GPU."""

    counted: Tensor  # (rows,): whether the row has a target.
    in_tile: Tensor  # (tiles, rows): whether it lies in that tile.
    column: Tensor  # (tiles, rows, 1): its column there, or 0 in the other tiles.


class _Exponentials(NamedTuple):
    """What the gradients need of one tile."""

    values: Tensor  # (rows, columns): e_k.
    at_column: Tensor  # (rows,): e_k at `_Targets.column`, before it was rounded.
    cap_derivative: Tensor | None  # (rows, columns)


class _Tile(NamedTuple):
    """What is kept of one tile's logits."""

    at_column: Tensor  # (rows,): z at `_Targets.column`.
    peak: Tensor  # (rows,): m_k.
    exponential_sum: Tensor  # (rows,): sum(e_k).
    exponentials: _Exponentials | None  # None unless the gradients need them.


def chunk_losses(hidden: Tensor, target_ids: Tensor, layer: Layer, gradients: Gradients) -> ChunkLosses:
    """The losses of `hidden`, (rows, width), and `target_ids`, (rows,).

    The gradients of their sum are added to `gradients`.
    """
    x = hidden.to(layer.dtype)
    targets = _locate(target_ids, layer)
    tiles = [
        _summarise(_tile_logits(x, layer, columns), target_column, layer, keep=gradients.wanted)
        for columns, target_column in zip(layer.tiles, targets.column, strict=True)
    ]
    peaks = torch.stack([tile.peak for tile in tiles])
    log_sum_exp = _log_sum_exp(peaks, torch.stack([tile.exponential_sum for tile in tiles]))
    target_logits = torch.stack([tile.at_column for tile in tiles]).where(targets.in_tile, 0).sum(0)

    if gradients.wanted:
        kept = [tile.exponentials for tile in tiles if tile.exponentials is not None]
        to_softmax = (peaks - log_sum_exp).exp()
        _add_gradients(gradients, x, layer, kept, to_softmax, targets, weights=targets.counted)
    return ChunkLosses((log_sum_exp - target_logits) * targets.counted, log_sum_exp)


def add_weighted_gradients(
    hidden: Tensor, target_ids: Tensor, layer: Layer, gradients: Gradients, log_sum_exp: Tensor, weights: Tensor
) -> None:
    """Add the gradients of a chunk's losses, each times its entry in `weights`, (rows,).

    The logits are computed again. As their `log_sum_exp` is known, only one tile's are held.
    """
    x = hidden.to(layer.dtype)
    targets = _locate(target_ids, layer)

    def softmax_on(columns: slice, target_column: Tensor) -> _Exponentials:
        logits = _tile_logits(x, layer, columns)
        cap_derivative = layer.softcap.cap_derivative(logits)
        softmax = _exp_of_difference(logits, log_sum_exp)
        return _Exponentials(softmax, softmax.gather(1, target_column)[:, 0], cap_derivative)

    tiles = map(softmax_on, layer.tiles, targets.column)
    to_softmax = torch.ones_like(targets.in_tile, dtype=torch.float32)
    _add_gradients(gradients, x, layer, tiles, to_softmax, targets, weights * targets.counted)


def _slices(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]


def _locate(target_ids: Tensor, layer: Layer) -> _Targets:
    ids = target_ids.clamp(min=0)  # An IGNORED row takes token 0, and is weighted by zero.
    tile_numbers = torch.arange(len(layer.tiles), device=ids.device)
    in_tile = ids // layer.tile_size == tile_numbers[:, None]
    column = (ids % layer.tile_size).where(in_tile, 0)
    return _Targets(target_ids != IGNORED, in_tile, column[..., None])


def _tile_logits(x: Tensor, layer: Layer, columns: slice) -> Tensor:
    """z, (rows, columns), in fp32."""
    bias = None if layer.bias is None else layer.bias[columns]
    return layer.softcap(F.linear(x, layer.weight_of(columns), bias).float())


def _summarise(logits: Tensor, target_column: Tensor, layer: Layer, keep: bool) -> _Tile:
    """Overwrites `logits` with e_k, so all else is read from them first."""
    cap_derivative = layer.softcap.cap_derivative(logits) if keep else None
    at_column = logits.gather(1, target_column)[:, 0]
    peak = logits.amax(1)
    exponentials = _exp_of_difference(logits, peak)
    kept = _Exponentials(exponentials.to(layer.dtype), (at_column - peak).exp(), cap_derivative) if keep else None
    return _Tile(at_column, peak, exponentials.sum(1), kept)


def _exp_of_difference(logits: Tensor, subtracted: Tensor) -> Tensor:
    """In place: exp(z - `subtracted`), which is (rows,). On a CPU, torch's exp2 takes a third of its exp's time."""
    return logits.sub_(subtracted[:, None]).mul_(math.log2(math.e)).exp2_()


def _log_sum_exp(peaks: Tensor, exponential_sums: Tensor) -> Tensor:
    """logsumexp(z) over the whole vocabulary, (rows,), from each tile's m_k and sum(e_k), both (tiles, rows)."""
    return (peaks + exponential_sums.log()).logsumexp(0)


def _add_gradients(
    gradients: Gradients,
    x: Tensor,
    layer: Layer,
    tiles: Iterable[_Exponentials],
    to_softmax: Tensor,  # (tiles, rows): exp(m_k - logsumexp(z)).
    targets: _Targets,
    weights: Tensor,  # (rows,): of each row's loss, and 0 for one without a target.
) -> None:
    """Form each tile's g, and add what follows from it."""
    # The scale s and the weights go into these small factors, and cost no pass over a tile.
    row_weight = weights * layer.softcap.scale
    softmax_factor = to_softmax * row_weight
    minus_one_hot = targets.in_tile * -row_weight
    headroom = FP16_HEADROOM if x.dtype == torch.float16 else 1
    shrunk_x = x / headroom

    for k, (tile, columns) in enumerate(zip(tiles, layer.tiles, strict=True)):
        g = _softmax_minus_one_hot(tile, softmax_factor[k], targets.column[k], minus_one_hot[k])
        if tile.cap_derivative is not None:
            g.mul_(tile.cap_derivative)
        if gradients.bias is not None:
            gradients.bias[columns] += g.sum(0, dtype=torch.float32)
        g = g.to(x.dtype)
        if gradients.hidden is not None:
            add_product(gradients.hidden, g, layer.weight_of(columns), factor=1)
        if gradients.weight is not None:
            add_product(gradients.weight[columns], g.T, shrunk_x, factor=headroom)


def _softmax_minus_one_hot(tile: _Exponentials, factor: Tensor, column: Tensor, minus_one_hot: Tensor) -> Tensor:
    """In place: each row of e_k times its `factor`, (rows,), plus `minus_one_hot`, (rows,), at `column`."""
    dtype = tile.values.dtype
    at_column = tile.at_column * factor + minus_one_hot
    return tile.values.mul_(factor[:, None].to(dtype)).scatter_(1, column, at_column[:, None].to(dtype))


def add_product(total: Tensor, left: Tensor, right: Tensor, factor: float) -> None:
    """total += factor * left @ right"""
    if left.dtype == total.dtype:
        total.addmm_(left, right, alpha=factor)
    else:  # addmm_ does not mix types.
        total.add_(left @ right, alpha=factor)
