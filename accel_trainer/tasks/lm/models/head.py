"""The output layer and its loss as one operation, which never holds all the logits.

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

The gradients are formed in the forward pass, in the memory of e_k, so that no logit is computed twice and only one
chunk's are held. The backward pass just scales them. Matrix products have autocast's type, and all else is fp32.

In shapes, `rows` counts the positions in a chunk, and `columns` the tokens in a tile.
"""

from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer.tasks.lm.data.packing import IGNORED

PLAIN_VOCABULARY = 2048  # Up to this, the logits are no larger than the other activations.
CPU_LOGITS = 2**24  # Held at a time.
GPU_LOGITS = 2**27
CPU_TILE = 1024  # Columns, so that a tile goes from the product to its exponential without leaving the cache.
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


NO_SOFTCAP = LogitSoftcap()


def mean_cross_entropy(
    hidden: Tensor, head: nn.Linear, targets: Tensor, scored: Tensor | None, softcap: LogitSoftcap = NO_SOFTCAP
) -> Tensor:
    """The mean loss of the targets that are not IGNORED, or 0 if there are none.

    `hidden` is (batch, time, width) and `targets` is (batch, time). `scored` lists the flat places of the targets
    that count, if not all do.
    """
    hidden = hidden.flatten(0, 1)
    targets = targets.flatten()
    if scored is not None:
        hidden = hidden[scored]
        targets = targets[scored]
    if len(head.weight) <= PLAIN_VOCABULARY:
        logits = softcap(F.linear(hidden, head.weight, head.bias).float())
        total = F.cross_entropy(logits, targets, reduction="sum")
    else:
        total = _chunked_sum(hidden, head.weight, head.bias, targets, softcap)
    return total / (targets != IGNORED).sum().clamp(min=1)


def target_log_probs(
    hidden: Tensor, head: nn.Linear, targets: Tensor, scored: Tensor | None, softcap: LogitSoftcap = NO_SOFTCAP
) -> Tensor:
    """The log-probability of each target that counts, (targets,), in fp32. The arguments are as above."""
    hidden = hidden.flatten(0, 1)
    targets = targets.flatten()
    if scored is not None:
        hidden = hidden[scored]
        targets = targets[scored]
    logits = softcap(F.linear(hidden, head.weight, head.bias).float())
    return -F.cross_entropy(logits, targets, reduction="none")


def log_probs_of_logits(logits: Tensor, targets: Tensor, scored: Tensor | None) -> Tensor:
    """The same, for a model that gives its `logits`, (batch, time, vocabulary)."""
    log_probs = -F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return log_probs if scored is None else log_probs[scored]


@torch.compiler.disable  # It would unroll the loops, and keep every chunk.
def _chunked_sum(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, softcap: LogitSoftcap) -> Tensor:
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        return _ChunkedCrossEntropy.apply(hidden, weight, bias, targets, softcap, dtype, torch.is_grad_enabled())


class _Layer(NamedTuple):
    """The output layer, in the type of the matrix products."""

    weight: Tensor  # (vocabulary, width)
    bias: Tensor | None  # (vocabulary,)
    softcap: LogitSoftcap
    tile_size: int

    @property
    def tiles(self) -> list[slice]:
        return _slices(len(self.weight), self.tile_size)


class _Gradients(NamedTuple):
    """Sums in fp32, each None if it is not wanted."""

    hidden: Tensor | None  # (positions, width)
    weight: Tensor | None  # (vocabulary, width)
    bias: Tensor | None  # (vocabulary,)

    @property
    def wanted(self) -> bool:
        return any(gradient is not None for gradient in self)

    def of_rows(self, rows: slice) -> Self:
        """Views of what one chunk adds to."""
        return self if self.hidden is None else self._replace(hidden=self.hidden[rows])


class _Targets(NamedTuple):
    """Each row's target, as a tile and a column in it. Nothing is selected by a mask, which would wait for a GPU."""

    counted: Tensor  # (rows,): whether the row has a target.
    in_tile: Tensor  # (tiles, rows): whether it lies in that tile.
    column: Tensor  # (tiles, rows, 1): its column there, or 0 in the other tiles.


class _Tile(NamedTuple):
    """What is kept of one tile's logits. The large parts are None unless the gradients need them."""

    at_column: Tensor  # (rows,): z at `_Targets.column`.
    peak: Tensor  # (rows,): m_k.
    exponential_sum: Tensor  # (rows,): sum(e_k).
    exponentials: Tensor | None  # (rows, columns): e_k.
    cap_derivative: Tensor | None  # (rows, columns)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """The summed loss of `hidden`, (positions, width), and `targets`, (positions,)."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        softcap: LogitSoftcap,
        dtype: torch.dtype,
        grad_enabled: bool,  # The caller's mode: in here it is always off.
    ) -> Tensor:
        def zeros_for(tensor: Tensor | None, needed: bool) -> Tensor | None:
            if tensor is None or not needed or not grad_enabled:
                return None
            return torch.zeros_like(tensor, dtype=torch.float32)

        gradients = _Gradients(*map(zeros_for, (hidden, weight, bias), context.needs_input_grad))
        context.gradients = gradients

        vocabulary = len(weight)
        tile_size = vocabulary if hidden.is_cuda else CPU_TILE
        layer = _Layer(weight.to(dtype), None if bias is None else bias.to(dtype), softcap, tile_size)
        total = hidden.new_zeros((), dtype=torch.float32)
        for rows in _slices(len(hidden), _rows_per_chunk(vocabulary, hidden.is_cuda)):
            total += _chunk_loss(hidden[rows].to(dtype), targets[rows], layer, gradients.of_rows(rows))
        return total

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        scaled = [None if gradient is None else gradient.mul_(outer) for gradient in context.gradients]
        context.gradients = None  # Autograd takes over a gradient that nothing else holds, and copies any other.
        return *scaled, None, None, None, None


def _slices(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]


def _rows_per_chunk(vocabulary: int, on_gpu: bool) -> int:
    fitting = (GPU_LOGITS if on_gpu else CPU_LOGITS) // vocabulary
    return max(FEWEST_ROWS, fitting // ROW_MULTIPLE * ROW_MULTIPLE)


def _chunk_loss(x: Tensor, target_ids: Tensor, layer: _Layer, gradients: _Gradients) -> Tensor:
    """The summed loss of `x`, (rows, width), and `target_ids`, (rows,). Its gradients are added to `gradients`."""
    targets = _locate(target_ids, layer)
    tiles = [
        _summarise(_tile_logits(x, layer, columns), target_column, layer.softcap, keep=gradients.wanted)
        for columns, target_column in zip(layer.tiles, targets.column, strict=True)
    ]
    peaks = torch.stack([tile.peak for tile in tiles])
    log_sum_exp = _log_sum_exp(peaks, torch.stack([tile.exponential_sum for tile in tiles]))
    target_logits = torch.stack([tile.at_column for tile in tiles]).where(targets.in_tile, 0).sum(0)
    loss = ((log_sum_exp - target_logits) * targets.counted).sum()

    if gradients.wanted:
        to_softmax = (peaks - log_sum_exp).exp()
        _add_gradients(gradients, x, layer, tiles, to_softmax, targets)
    return loss


def _locate(target_ids: Tensor, layer: _Layer) -> _Targets:
    ids = target_ids.clamp(min=0)  # An IGNORED row takes token 0, and is weighted by zero.
    tile_numbers = torch.arange(len(layer.tiles), device=ids.device)
    in_tile = ids // layer.tile_size == tile_numbers[:, None]
    column = (ids % layer.tile_size).where(in_tile, 0)
    return _Targets(target_ids != IGNORED, in_tile, column[..., None])


def _tile_logits(x: Tensor, layer: _Layer, columns: slice) -> Tensor:
    """z, (rows, columns), in fp32."""
    bias = None if layer.bias is None else layer.bias[columns]
    return layer.softcap(F.linear(x, layer.weight[columns], bias).float())


def _summarise(logits: Tensor, target_column: Tensor, softcap: LogitSoftcap, keep: bool) -> _Tile:
    """Overwrites `logits` with e_k, so all else is read from them first."""
    cap_derivative = softcap.cap_derivative(logits) if keep else None
    at_column = logits.gather(1, target_column)[:, 0]
    peak = logits.amax(1)
    exponentials = logits.sub_(peak[:, None]).exp_()
    return _Tile(at_column, peak, exponentials.sum(1), exponentials if keep else None, cap_derivative)


def _log_sum_exp(peaks: Tensor, exponential_sums: Tensor) -> Tensor:
    """logsumexp(z) over the whole vocabulary, (rows,), from each tile's m_k and sum(e_k), both (tiles, rows)."""
    return (peaks + exponential_sums.log()).logsumexp(0)


def _add_gradients(
    gradients: _Gradients, x: Tensor, layer: _Layer, tiles: list[_Tile], to_softmax: Tensor, targets: _Targets
) -> None:
    """Form each tile's g, and add what follows from it. `to_softmax`, (tiles, rows), is exp(m_k - logsumexp(z))."""
    # The scale s, and a zero for rows without a target, go into these small factors and cost no pass over a tile.
    row_weight = targets.counted * layer.softcap.scale
    softmax_factor = to_softmax * row_weight
    minus_one_hot = targets.in_tile * -row_weight
    headroom = FP16_HEADROOM if x.dtype == torch.float16 else 1
    shrunk_x = x / headroom

    for k, (tile, columns) in enumerate(zip(tiles, layer.tiles, strict=True)):
        assert tile.exponentials is not None
        g = _softmax_minus_one_hot(tile.exponentials, softmax_factor[k], targets.column[k], minus_one_hot[k])
        if tile.cap_derivative is not None:
            g.mul_(tile.cap_derivative)
        if gradients.bias is not None:
            gradients.bias[columns] += g.sum(0)
        g = g.to(x.dtype)
        if gradients.hidden is not None:
            _add_product(gradients.hidden, g, layer.weight[columns], factor=1)
        if gradients.weight is not None:
            _add_product(gradients.weight[columns], g.T, shrunk_x, factor=headroom)


def _softmax_minus_one_hot(exponentials: Tensor, factor: Tensor, column: Tensor, minus_one_hot: Tensor) -> Tensor:
    """In place: each row of `exponentials` times its `factor`, (rows,), plus `minus_one_hot`, (rows,), at `column`."""
    return exponentials.mul_(factor[:, None]).scatter_add_(1, column, minus_one_hot[:, None])


def _add_product(total: Tensor, left: Tensor, right: Tensor, factor: float) -> None:
    """total += factor * left @ right"""
    if left.dtype == total.dtype:
        total.addmm_(left, right, alpha=factor)
    else:  # addmm_ does not mix types.
        total.add_(left @ right, alpha=factor)
