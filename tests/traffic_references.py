"""The published forecasters written straight from their equations, on the parameters of the fast versions."""

import torch


def graph_convolution(x, nodes, pool):
    """x is (batch, sensors, channels)."""
    graph = torch.softmax(torch.relu(nodes @ nodes.T), dim=1)
    supports = [torch.eye(len(nodes), dtype=x.dtype), graph]
    for _ in range(2, pool.weight.shape[1]):
        supports.append(2 * graph @ supports[-1] - supports[-2])
    weights = torch.einsum("nd,dkio->nkio", nodes, pool.weight)
    mixed = torch.einsum("knm,bmi->bnki", torch.stack(supports), x)
    return torch.einsum("bnki,nkio->bno", mixed, weights) + nodes @ pool.bias


def agcrn(model, inputs):
    sequence = inputs.unbind(1)
    for layer in model.layers:
        h, states = inputs.new_zeros(len(inputs), inputs.shape[2], model.head.in_features), []
        for x in sequence:
            r, u = torch.sigmoid(graph_convolution(torch.cat([x, h], -1), model.nodes, layer.gates)).chunk(2, -1)
            c = torch.tanh(graph_convolution(torch.cat([x, r * h], -1), model.nodes, layer.candidate))
            h = u * h + (1 - u) * c
            states.append(h)
        sequence = states
    return model.shape.as_forecast(model.head(sequence[-1]))


def spline(inputs):
    """Through (time, readings) for each window and sensor. `inputs` has NaN for missing readings."""
    import torchcde

    times = torch.arange(inputs.shape[1], dtype=inputs.dtype)[:, None, None].expand(*inputs.shape[:3], 1)
    return torchcde.CubicSpline(torchcde.natural_cubic_spline_coeffs(torch.cat([times, inputs], 3).transpose(1, 2)))


class Field(torch.nn.Module):
    """Both states as one, driven by the same path: d(h, z) = (F, G F) dX."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, t, y):
        model, (h, z) = self.model, y.chunk(2, -1)
        f = model.temporal(h).unflatten(-1, (h.shape[-1], -1))
        u = graph_convolution(torch.relu(model.spatial_in(z)), model.nodes, model.spatial_graph)
        g = torch.tanh(model.spatial_out(u)).unflatten(-1, (h.shape[-1], h.shape[-1]))
        return torch.cat([f, g @ f], -2)


def stgncde(model, path, adjoint):
    import torchcde

    start = path.evaluate(path.interval[0])
    y = torch.cat([model.first_h(start), model.first_z(start)], -1)
    solver = {"method": "rk4", "options": {"step_size": 1.0}, "adjoint": adjoint}
    y = torchcde.cdeint(path, Field(model), y, path.interval, **solver)[..., -1, :]
    return model.shape.as_forecast(model.head(y.chunk(2, -1)[1]))


def _encoder_block(block, x):
    """x is (..., length, width)."""
    query, key, value = block.query_key_value(x).chunk(3, -1)
    heads = []
    for q, k, v in zip(*(each.chunk(4, -1) for each in (query, key, value)), strict=True):
        heads.append(torch.softmax(q @ k.mT / q.shape[-1] ** 0.5, -1) @ v)
    x = block.attention_norm(x + block.attended(torch.cat(heads, -1)))
    return block.mlp_norm(x + block.mlp[2](torch.relu(block.mlp[0](x))))


def staeformer(model, inputs, slot, weekday):
    features = model.reading(torch.stack([inputs[..., 0], slot / 288, weekday], 3))
    free = model.adaptive.repeat(len(inputs), 1, 1, 1)
    x = torch.cat([features, model.slot.weight[slot], model.weekday.weight[weekday], free], 3)
    for block in model.over_time:
        x = torch.stack([_encoder_block(block, of_sensor) for of_sensor in x.unbind(2)], 2)
    for block in model.over_sensors:
        x = _encoder_block(block, x)
    return model.head(torch.cat(x.unbind(1), 2)).mT[..., None]


def gwnet(model, inputs, time_of_day, graph):
    """With convolutions, and channels first: (batch, channels, sensors, steps)."""

    def convolve(linear, x, dilation=0):
        weight = torch.stack(linear.weight.chunk(2 if dilation else 1, 1), 2)[:, :, None]
        return torch.conv2d(x, weight, linear.bias, dilation=(1, dilation or 1))

    supports = [weights / weights.sum(1, keepdim=True) for weights in (graph, graph.T)]
    supports.append(torch.softmax(torch.relu(model.sources @ model.targets.T), 1))
    x = torch.stack([inputs[..., 0], time_of_day], 1).mT
    x = convolve(model.start, torch.cat([torch.zeros_like(x[..., :1]), x], 3))
    skip = 0
    for layer, dilation in zip(model.layers, [1, 2] * 4, strict=True):
        content, gate = convolve(layer.filter_and_gate, x, dilation).chunk(2, 1)
        gated = torch.tanh(content) * torch.sigmoid(gate)
        skip = skip + convolve(layer.skip, gated)[..., -1:]
        if (step := layer.graph_step) is not None:
            hops = [hop for p in supports for hop in (p.T @ gated, p.T @ p.T @ gated)]
            x = convolve(step.mix, torch.cat([gated, *hops], 1)) + x[..., dilation:]
            x = torch.nn.functional.batch_norm(x, None, None, step.norm.weight, step.norm.bias, training=True)
    return convolve(model.head, torch.relu(convolve(model.end, torch.relu(skip))))
