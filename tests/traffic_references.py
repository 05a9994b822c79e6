"""AGCRN and STG-NCDE written straight from their equations, on the parameters of the fast versions."""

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
