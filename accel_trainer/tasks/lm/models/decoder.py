"""The built-in decoder: pre-norm blocks with rotary attention, QK-norm, gated MLPs and short causal convolutions."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from accel_trainer.tasks.lm.config import DecoderConfig
from accel_trainer.tasks.lm.models.head import mean_cross_entropy

#: What each layer remembers of the tokens before, while generating.
Cache = dict[nn.Module, tuple[Tensor, ...]]

TAPS = 3
ROTARY_BASE = 1000.0


class Places(NamedTuple):
    """Where each token stands in its example."""

    cos: Tensor
    sin: Tensor
    positions: Tensor | None = None  # (batch, time), if rows hold several examples.
    mask: Tensor | None = None  # (batch, 1, time, time), likewise: which tokens each may attend to.


def norm(x: Tensor) -> Tensor:
    """RMSNorm without a gain; the layer that follows has its own."""
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


class ShortConvolution(nn.Module):
    """Mixes each channel over the last few positions, so that attention need not learn to find neighbours."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.taps = nn.Parameter(torch.cat([0.3 * torch.randn(TAPS - 1, width), torch.ones(1, width)]))

    def forward(self, x: Tensor, positions: Tensor | None, cache: Cache | None) -> Tensor:
        """(batch, time, width) to the same."""
        padded = torch.cat([cache[self][0], x], 1) if cache and self in cache else F.pad(x, (0, 0, TAPS - 1, 0))
        if cache is not None:
            cache[self] = (padded[:, 1 - TAPS :],)
        if x.is_cuda or positions is not None:  # Plain arithmetic, which torch.compile fuses with the norm before it.
            mixed = x * self.taps[-1]
            for back in range(1, TAPS):
                earlier = padded[:, TAPS - 1 - back : -back] * self.taps[-1 - back]
                mixed = mixed + (earlier if positions is None else earlier * (positions >= back)[..., None])
            return mixed
        # Seen as a channels-last image of height one, so that nothing is transposed.
        image, kernel = padded.transpose(1, 2).unsqueeze(2), self.taps.T[:, None, None]
        return F.conv2d(image, kernel, groups=x.shape[2]).squeeze(2).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.convolution = ShortConvolution(width)
        self.qkv = _linear(width, 3 * width)
        self.out = _linear(width, width, zero=True)

    def forward(self, x: Tensor, places: Places, cache: Cache | None) -> Tensor:
        batch, time, width = x.shape
        qk, v = self.qkv(self.convolution(x, places.positions, cache)).split([2 * width, width], -1)
        qk = norm(qk.view(batch, time, 2 * self.heads, -1).float())
        cos, sin, _, mask = places
        qk = torch.addcmul(qk * cos, qk.roll(qk.shape[-1] // 2, -1), sin).to(v.dtype)
        q, k = qk.transpose(1, 2).chunk(2, 1)
        v = v.view(batch, time, self.heads, -1).transpose(1, 2)

        if cache and self in cache:
            k, v = (torch.cat(pair, 2) for pair in zip(cache[self], (k, v), strict=True))
            mask = torch.ones(time, k.shape[2], dtype=torch.bool, device=x.device).tril(k.shape[2] - time)
        if cache is not None:
            cache[self] = (k, v)
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None)
        return self.out(mixed.transpose(1, 2).reshape(batch, time, width))


class GatedMlp(nn.Module):
    def __init__(self, width: int, ratio: float) -> None:
        super().__init__()
        hidden = max(8, round(width * ratio / 8) * 8)
        self.convolution = ShortConvolution(width)
        self.gate, self.up = _linear(width, hidden), _linear(width, hidden)
        self.down = _linear(hidden, width, zero=True)

    def forward(self, x: Tensor, places: Places, cache: Cache | None) -> Tensor:
        x = self.convolution(x, places.positions, cache)
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, config: DecoderConfig, attends: bool) -> None:
        super().__init__()
        self.attention = Attention(config.width, config.heads) if attends else None
        self.mlp = GatedMlp(config.width, config.mlp_ratio)
        self.dropout = nn.Dropout(config.dropout or 0.0)

    def forward(self, x: Tensor, places: Places, cache: Cache | None) -> Tensor:
        if self.attention is not None:
            x = x + self.dropout(self.attention(norm(x), places, cache))
        return x + self.dropout(self.mlp(norm(x), places, cache))


class Decoder(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, config: DecoderConfig, vocab_size: int, context: int, recompute: bool = False) -> None:
        super().__init__()
        self.recompute = recompute
        width, local = config.width, min(config.local_layers, config.layers - 1)
        self.embedding = nn.Embedding(vocab_size, width)
        nn.init.normal_(self.embedding.weight, std=0.04)  # Small, and normalised after, so that it learns quickly.
        self.bigrams = nn.Embedding(config.bigrams, width) if config.bigrams else None
        if self.bigrams is not None:
            nn.init.zeros_(self.bigrams.weight)
        self.dropout = nn.Dropout(config.dropout or 0.0)
        self.blocks = nn.ModuleList(Block(config, attends=index >= local) for index in range(config.layers))
        self.head = _linear(width, vocab_size, zero=True)

        half = width // config.heads // 2
        angles = torch.arange(context)[:, None, None] * ROTARY_BASE ** (-torch.arange(half) / half)
        self.register_buffer("cos", torch.cat([angles.cos(), angles.cos()], -1), persistent=False)
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], -1), persistent=False)

    def forward(
        self,
        input_ids: Tensor,
        labels: Tensor | None = None,
        cache: Cache | None = None,
        position_ids: Tensor | None = None,
        scored: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """`input_ids` and `labels` are (batch, time); a label is the next token, or -100 for none.

        With labels this returns the mean `loss`, and otherwise `logits` of shape (batch, time, vocabulary).
        `position_ids` and `scored` are as in `packing.TextBatch`.
        """
        before = cache[self][0] if cache and self in cache else input_ids[:, :0]
        start, stop = before.shape[1], before.shape[1] + input_ids.shape[1]
        all_ids = torch.cat([before, input_ids], 1)
        if cache is not None:
            cache[self] = (all_ids,)

        x = self.embedding(input_ids)
        if self.bigrams is not None:
            previous = F.pad(all_ids + 1, (1, 0))[:, start:stop]
            previous = previous if position_ids is None else previous * (position_ids > 0)
            x = x + self.bigrams((previous * 7919 + input_ids * 104729) % self.bigrams.num_embeddings)
        x = self.dropout(0.5 * norm(x))
        places = Places(self.cos[start:stop], self.sin[start:stop])
        if position_ids is not None:
            order = torch.arange(stop, device=x.device)
            back = order[:, None] - order
            mask = (back >= 0) & (back <= position_ids[:, None, :, None])
            places = Places(self.cos[position_ids], self.sin[position_ids], position_ids, mask)
        for block in self.blocks:
            recompute = self.recompute and self.training
            x = checkpoint(block, x, places, cache, use_reentrant=False) if recompute else block(x, places, cache)
        if labels is None:
            return {"logits": self.head(norm(x))}
        return {"loss": mean_cross_entropy(norm(x), self.head, labels, scored)}


def _linear(inputs: int, outputs: int, zero: bool = False) -> nn.Linear:
    """A layer that writes to the residual stream starts at zero, so that each block starts as the identity."""
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=0.0 if zero else 0.8 / inputs**0.5)
    return layer
