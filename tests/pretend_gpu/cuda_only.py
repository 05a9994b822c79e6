"""Plain arithmetic for the kernels that the CPU lacks, or has for fewer types. Each takes its operator's arguments."""

import torch

aten = torch.ops.aten

KERNELS = {}


def kernel(name):
    return lambda function: KERNELS.setdefault(name, function)


# Attention, without its dropout. Queries, keys and values are (batch, heads, time, head width).


class Attention:
    def __init__(self, queries, keys, values, bias, is_causal, scale):
        self.dtype = queries.dtype
        self.sharing = queries.shape[1] // keys.shape[1]  # How many heads use each key.
        self.queries = queries.float()
        self.keys = keys.float().repeat_interleave(self.sharing, 1)
        self.values = values.float().repeat_interleave(self.sharing, 1)
        self.scale = scale or queries.shape[-1] ** -0.5

        scores = self.scale * self.queries @ self.keys.mT
        if bias is not None:
            scores += bias
        if is_causal:
            scores += torch.full(scores.shape[-2:], -torch.inf).triu(1)
        self.log_sum_exp = scores.logsumexp(-1)
        self.weights = scores.softmax(-1).masked_fill(self.log_sum_exp.isneginf()[..., None], 0)

    def output(self):
        return (self.weights @ self.values).to(self.dtype)

    def in_full(self):
        """With what flash attention and cuDNN also keep for the backward pass."""
        lengths = self.weights.shape[2:]
        return self.output(), self.log_sum_exp, None, None, *lengths, _seed(), _seed(), torch.empty(0)

    def gradients(self, outer):
        """Of the queries, keys, values and bias."""
        of_weights = outer.float() @ self.values.mT
        of_scores = self.weights * (of_weights - (self.weights * of_weights).sum(-1, keepdim=True))
        of_queries = self.scale * of_scores @ self.keys
        of_keys = self._over_sharing_heads(self.scale * of_scores.mT @ self.queries)
        of_values = self._over_sharing_heads(self.weights.mT @ outer.float())
        return tuple(each.to(self.dtype) for each in (of_queries, of_keys, of_values, of_scores))

    def _over_sharing_heads(self, gradient):
        return gradient.unflatten(1, (-1, self.sharing)).sum(2)


def _seed():
    return torch.tensor(0)


@kernel("_scaled_dot_product_flash_attention")
def flash(q, k, v, dropout=0.0, is_causal=False, debug=False, scale=None):
    return Attention(q, k, v, None, is_causal, scale).in_full()


@kernel("_scaled_dot_product_flash_attention_backward")
def flash_backward(outer, q, k, v, out, lse, starts_q, starts_k, max_q, max_k, dropout, is_causal, *seeds, scale=None):
    return Attention(q, k, v, None, is_causal, scale).gradients(outer)[:3]


@kernel("_scaled_dot_product_cudnn_attention")
def cudnn(q, k, v, bias, wants_lse, dropout=0.0, is_causal=False, debug=False, scale=None):
    return Attention(q, k, v, bias, is_causal, scale).in_full()


@kernel("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(outer, q, k, v, out, lse, seed, offset, bias, *rest, scale=None):
    return Attention(q, k, v, bias, rest[-1], scale).gradients(outer)[:3]


@kernel("_scaled_dot_product_efficient_attention")
def efficient(q, k, v, bias, wants_lse, dropout=0.0, is_causal=False, scale=None):
    attention = Attention(q, k, v, bias, is_causal, scale)
    return attention.output(), attention.log_sum_exp, _seed(), _seed()


@kernel("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(outer, q, k, v, bias, out, lse, seed, offset, dropout, wanted, is_causal=False, scale=None):
    *of_inputs, of_bias = Attention(q, k, v, bias, is_causal, scale).gradients(outer)
    return *of_inputs, of_bias if wanted[3] else None


# Norms


@kernel("cudnn_batch_norm")
def batch_norm(*arguments):
    workspace = torch.empty(0, dtype=torch.uint8)
    return *aten.native_batch_norm(*arguments), workspace


@kernel("cudnn_batch_norm_backward")
def batch_norm_backward(x, outer, weight, running_mean, running_variance, mean, inverse_std, eps, workspace):
    statistics = running_mean, running_variance, mean, inverse_std
    return aten.native_batch_norm_backward(outer, x, weight, *statistics, True, eps, [True, True, True])


def _last_axes(shape):
    return list(range(-len(shape), 0))


@kernel("_fused_rms_norm")
def rms_norm(x, shape, weight=None, eps=None):
    mean_square = x.float().square().mean(_last_axes(shape), keepdim=True)
    inverse_rms = (mean_square + (eps or torch.finfo().eps)).rsqrt()
    normed = x * inverse_rms
    return (normed if weight is None else normed * weight).to(x.dtype), inverse_rms


@kernel("_fused_rms_norm_backward")
def rms_norm_backward(outer, x, shape, inverse_rms, weight, wanted):
    normed = x * inverse_rms
    of_normed = outer.float() if weight is None else outer.float() * weight
    along_itself = (of_normed * normed).mean(_last_axes(shape), keepdim=True)
    of_x = inverse_rms * (of_normed - along_itself * normed)
    of_weight = (outer * normed).sum_to_size(shape).to(weight.dtype) if wanted[1] else None
    return of_x.to(x.dtype), of_weight


# Softmax from 16 bits to 32


@kernel("_softmax")
def softmax(x, axis, widens):
    return aten._softmax(x.float() if widens else x, axis, False)


@kernel("_log_softmax")
def log_softmax(x, axis, widens):
    return aten._log_softmax(x.float() if widens else x, axis, False)


@kernel("_softmax_backward_data")
def softmax_backward(outer, output, axis, input_dtype):
    return aten._softmax_backward_data(outer, output, axis, outer.dtype).to(input_dtype)


@kernel("_log_softmax_backward_data")
def log_softmax_backward(outer, output, axis, input_dtype):
    return aten._log_softmax_backward_data(outer, output, axis, outer.dtype).to(input_dtype)


# The rest


@kernel("cudnn_grid_sampler")
def grid_sampler(x, grid):
    bilinear = padded_with_zeros = 0
    return aten.grid_sampler_2d(x, grid, bilinear, padded_with_zeros, True)


@kernel("histc")
def histogram(x, *arguments):
    return aten.histc(x.float(), *arguments).to(x.dtype)
