"""The built-in decoder: pre-norm blocks with rotary attention, QK-norm, gated MLPs and short causal convolutions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer.hf.attention import Attend
from accel_trainer.tasks.lm.config import DecoderConfig
from accel_trainer.tasks.lm.models.fused_head.loss import Score, ScoredHead, mean_cross_entropy

#: What each module remembers of the tokens before, while generating.
Cache = dict[nn.Module, Any]

TAPS = 3
EARLIER_TAP_STD = 0.3
ROTARY_BASE = 1000.0
EMBEDDING_STD = 0.04  # Small, and normalised after, so that it learns quickly.
EMBEDDING_RMS = 0.5  # Of what enters the residual stream.
LINEAR_GAIN = 0.8
MLP_MULTIPLE = 8
# Two primes, which hash a token and the one before it to a row of the bigram table.
PREVIOUS_TOKEN_PRIME = 7919
CURRENT_TOKEN_PRIME = 104729


class Positions(NamedTuple):
    """Where each token stands in its example."""

    cos: Tensor  # (time, 1, head width), or (batch, time, 1, head width) if rows hold several examples.
    sin: Tensor  # Likewise, and negated in its first half.
    ids: Tensor | None = None  # (batch, time), if rows hold several examples.
    mask: Tensor | None = None  # (batch, 1, time, time), likewise: which tokens each may attend to.
    attend: Attend | None = None  # In the mask's place, if there is a quicker way.


def norm(x: Tensor) -> Tensor:
    """RMSNorm without a gain; the layer that follows has its own."""
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def rotate(x: Tensor, positions: Positions) -> Tensor:
    """Rotary embedding of (batch, time, heads, head width). Each channel is paired with the one half a head away."""
    partners = x.roll(x.shape[-1] // 2, -1)
    return torch.addcmul(x * positions.cos, partners, positions.sin)


class ShortConvolution(nn.Module):
    """Mixes each channel over the last few positions, so that attention need not learn to find neighbours."""

    def __init__(self, width: int) -> None:
        super().__init__()
        earlier = EARLIER_TAP_STD * torch.randn(TAPS - 1, width)
        current = torch.ones(1, width)
        self.taps = nn.Parameter(torch.cat([earlier, current]))

    def forward(self, x: Tensor, position_ids: Tensor | None, cache: Cache | None) -> Tensor:
        """(batch, time, width) to the same."""
        if cache is not None and self in cache:
            padded = torch.cat([cache[self], x], 1)
        else:
            padded = F.pad(x, (0, 0, TAPS - 1, 0))
        if cache is not None:
            cache[self] = padded[:, -(TAPS - 1) :]
        if x.is_cuda or position_ids is not None:
            return self._as_sum(x, padded, position_ids)
        return self._as_convolution(padded)

    def _as_sum(self, x: Tensor, padded: Tensor, position_ids: Tensor | None) -> Tensor:
        """Plain arithmetic, which torch.compile fuses with the norm before it."""
        mixed = x * self.taps[-1]
        for back in range(1, TAPS):
            earlier = padded[:, TAPS - 1 - back : -back] * self.taps[-1 - back]
            if position_ids is None:
                mixed = mixed + earlier
            else:
                in_same_example = position_ids >= back
                mixed = mixed + earlier * in_same_example[..., None]
        return mixed

    def _as_convolution(self, padded: Tensor) -> Tensor:
        """Seen as a channels-last image of height one, so that nothing is transposed."""
        image = padded.transpose(1, 2).unsqueeze(2)
        kernel = self.taps.T[:, None, None]
        return F.conv2d(image, kernel, groups=padded.shape[2]).squeeze(2).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.convolution = ShortConvolution(width)
        self.qkv = _linear(width, 3 * width)
        self.out = _linear(width, width, zero=True)

    def forward(self, x: Tensor, positions: Positions, cache: Cache | None) -> Tensor:
        """(batch, time, width) to the same. q, k and v are (batch, heads, time, head width)."""
        batch, time, width = x.shape
        qk, v = self.qkv(self.convolution(x, positions.ids, cache)).split([2 * width, width], -1)
        # Queries and keys are normalised and rotated together, in fp32.
        qk = norm(qk.view(batch, time, 2 * self.heads, -1).float())
        qk = rotate(qk, positions).to(v.dtype)
        q, k = qk.transpose(1, 2).chunk(2, 1)
        v = v.view(batch, time, self.heads, -1).transpose(1, 2)

        mask = positions.mask
        if cache is not None and self in cache:
            past_k, past_v = cache[self]
            k = torch.cat([past_k, k], 2)
            v = torch.cat([past_v, v], 2)
            # is_causal would take the queries for the first tokens, and they are the last.
            past = past_k.shape[2]
            mask = torch.ones(time, past + time, dtype=torch.bool, device=x.device).tril(past)
        if cache is not None:
            cache[self] = (k, v)
        if positions.attend is None:
            mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None)
        else:
            mixed = positions.attend(q, k, v, None)
        return self.out(mixed.transpose(1, 2).reshape(batch, time, width))


class GatedMlp(nn.Module):
    def __init__(self, width: int, ratio: float) -> None:
        super().__init__()
        hidden = MLP_MULTIPLE * max(1, round(width * ratio / MLP_MULTIPLE))
        self.convolution = ShortConvolution(width)
        self.gate = _linear(width, hidden)
        self.up = _linear(width, hidden)
        self.down = _linear(hidden, width, zero=True)

    def forward(self, x: Tensor, positions: Positions, cache: Cache | None) -> Tensor:
        x = self.convolution(x, positions.ids, cache)
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, config: DecoderConfig, attends: bool) -> None:
        super().__init__()
        self.attention = Attention(config.width, config.heads) if attends else None
        self.mlp = GatedMlp(config.width, config.mlp_ratio)
        self.dropout = nn.Dropout(config.dropout or 0.0)

    def forward(self, x: Tensor, positions: Positions, cache: Cache | None) -> Tensor:
        if self.attention is not None:
            x = x + self.dropout(self.attention(norm(x), positions, cache))
        return x + self.dropout(self.mlp(norm(x), positions, cache))


class Decoder(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, config: DecoderConfig, vocab_size: int, context: int) -> None:
        super().__init__()
        #: Given any positions in packed rows, and the device, it may offer a quicker attention than by a mask.
        self.packed_attention: Callable[[Tensor | None, torch.device], Attend | None] | None = None
        self.embedding = nn.Embedding(vocab_size, config.width)
        nn.init.normal_(self.embedding.weight, std=EMBEDDING_STD)
        self.bigrams = nn.Embedding(config.bigrams, config.width) if config.bigrams else None
        if self.bigrams is not None:
            nn.init.zeros_(self.bigrams.weight)
        self.dropout = nn.Dropout(config.dropout or 0.0)
        local_layers = min(config.local_layers, config.layers - 1)
        self.blocks = nn.ModuleList(Block(config, attends=index >= local_layers) for index in range(config.layers))
        self.head = _linear(config.width, vocab_size, zero=True)

        pairs = config.width // config.heads // 2
        frequencies = ROTARY_BASE ** (-torch.arange(pairs) / pairs)
        angles = torch.arange(context)[:, None, None] * frequencies
        self.register_buffer("cos", torch.cat([angles.cos(), angles.cos()], -1), persistent=False)
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], -1), persistent=False)

    def forward(
        self,
        input_ids: Tensor,
        labels: Tensor | None = None,
        cache: Cache | None = None,
        position_ids: Tensor | None = None,
        scored: Tensor | None = None,
        score: Score | None = None,
    ) -> dict[str, Tensor]:
        """`input_ids` and `labels` are (batch, time); a label is the next token, or -100 for none.

        With labels this returns the mean `loss`, and otherwise `logits` of shape (batch, time, vocabulary).
        `position_ids` and `scored` are as in `packing.TextBatch`. With a `score`, what that gives takes the place
        of the loss, as `scores`.
        """
        past_ids = cache[self] if cache is not None and self in cache else input_ids[:, :0]
        all_ids = torch.cat([past_ids, input_ids], 1)
        if cache is not None:
            cache[self] = all_ids

        x = self._embed(input_ids, all_ids, position_ids)
        positions = self._positions(past_ids.shape[1], all_ids.shape[1], position_ids)
        for block in self.blocks:
            x = block(x, positions, cache)
        if labels is None:
            return {"logits": self.head(norm(x))}
        if score is not None:
            return {"scores": score(ScoredHead.of(norm(x), self.head, labels, scored))}
        return {"loss": mean_cross_entropy(norm(x), self.head, labels, scored)}

    def _embed(self, input_ids: Tensor, all_ids: Tensor, position_ids: Tensor | None) -> Tensor:
        """(batch, time, width). `all_ids` ends with `input_ids`, and begins with any tokens in the cache."""
        x = self.embedding(input_ids)
        if self.bigrams is not None:
            # The id of the token before, plus one: 0 stands for the start of an example.
            time = input_ids.shape[1]
            previous = F.pad(all_ids + 1, (1, 0))[:, -time - 1 : -1]
            if position_ids is not None:
                previous = previous.where(position_ids > 0, 0)
            hashes = previous * PREVIOUS_TOKEN_PRIME + input_ids * CURRENT_TOKEN_PRIME
            x = x + self.bigrams(hashes % self.bigrams.num_embeddings)
        return self.dropout(EMBEDDING_RMS * norm(x))

    def _positions(self, start: int, stop: int, position_ids: Tensor | None) -> Positions:
        """The positions of the tokens from `start` to `stop` in a row."""
        attend = None
        if self.packed_attention is not None and start == 0:
            attend = self.packed_attention(position_ids, self.cos.device)
        if position_ids is None:
            return Positions(self.cos[start:stop], self.sin[start:stop], attend=attend)
        if attend is not None:
            return Positions(self.cos[position_ids], self.sin[position_ids], position_ids, attend=attend)
        # A token may look back as far as its position, which is to the start of its example.
        columns = torch.arange(stop, device=position_ids.device)
        distance = columns[:, None] - columns
        mask = (distance >= 0) & (distance <= position_ids[:, None, :, None])
        return Positions(self.cos[position_ids], self.sin[position_ids], position_ids, mask)


def _linear(inputs: int, outputs: int, zero: bool = False) -> nn.Linear:
    """A layer that writes to the residual stream starts at zero, so that each block starts as the identity."""
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=0.0 if zero else LINEAR_GAIN / inputs**0.5)
    return layer
