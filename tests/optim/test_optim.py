"""Optimizers, schedules and the moving average, against references."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from toy import Net, Toy, ToyConfig, ToyModel

from accel_trainer import EmaConfig, OptimConfig, ScheduleConfig
from accel_trainer.optim.ema import Ema
from accel_trainer.optim.muon import Muon, orthogonalise
from accel_trainer.optim.optimizer import Optimizer
from accel_trainer.optim.schedule import Schedule
from accel_trainer.updates import Plan


def with_random_gradients(*models):
    for parameters in zip(*(model.parameters() for model in models), strict=True):
        gradient = torch.randn(parameters[0].shape)
        for parameter in parameters:
            parameter.grad = torch.empty_like(parameter).copy_(gradient)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("adamw", lambda groups: torch.optim.AdamW(groups, 0.01, betas=(0.7, 0.8), eps=1e-3)),
        ("adam", lambda groups: torch.optim.Adam(groups, 0.01, betas=(0.7, 0.8), eps=1e-3)),
        ("sgd", lambda groups: torch.optim.SGD(groups, 0.01, momentum=0.6, nesterov=True)),
    ],
)
def test_optimizer_matches_torch_and_spares_norms_and_biases_from_decay(name, build):
    torch.manual_seed(0)
    model = Net(ToyModel(awkward=True))
    twin = copy.deepcopy(model)
    config = OptimConfig(name, weight_decay=0.5, betas=(0.7, 0.8), eps=1e-3, momentum=0.6)
    ours = Optimizer.configured(model, Toy(ToyConfig()).parameter_groups(model), config, 0.01)
    theirs = build([{"params": [p], "weight_decay": 0.5 * (p.ndim > 1)} for p in twin.parameters()])
    for _ in range(4):
        with_random_gradients(model, twin)
        ours.step(1.0)
        theirs.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(("name", "decay"), [("adamw", 0.01), ("muon", 0.01), ("adam", 0), ("sgd", 0)])
def test_the_default_weight_decay_is_never_applied_as_l2(name, decay):
    optimizer = Optimizer.for_task(Toy(ToyConfig(optim=OptimConfig(name))), Net(ToyModel()), bf16=False)
    assert max(group["weight_decay"] for part in optimizer.parts for group in part.param_groups) == decay


def test_muon_takes_hidden_matrices_only():
    model = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 16), nn.LayerNorm((16, 16)), nn.Linear(16, 9))
    optimizer = Optimizer.configured(
        model, Toy(ToyConfig()).parameter_groups(model), OptimConfig("muon", weight_decay=0.1), 0.02
    )
    muon, adamw = optimizer.parts
    assert [id(p) for group in muon.param_groups for p in group["params"]] == [id(model[1].weight)]
    decayed = {id(p) for group in adamw.param_groups if group["weight_decay"] for p in group["params"]}
    assert decayed == {id(model[0].weight), id(model[3].weight)}
    assert len(optimizer.parameters) == len(list(model.parameters()))


@pytest.mark.parametrize("shape", [(16, 16), (32, 8), (8, 32), (12, 4, 3, 3)])
def test_muon_matches_its_polynomial_applied_to_singular_values(shape):
    torch.manual_seed(0)
    parameters = [nn.Parameter(torch.randn(shape)) for _ in range(2)]
    muon = Muon([{"params": parameters, "lr": 0.1, "weight_decay": 0.2}], 0.9, nesterov=True, steps=5, bf16=False)
    expected = [p.detach().flatten(1).double().numpy() for p in parameters]
    momenta = [0.0, 0.0]
    for _ in range(3):
        for index, parameter in enumerate(parameters):
            parameter.grad = torch.randn(shape)
            gradient = parameter.grad.flatten(1).double().numpy()
            momenta[index] = 0.9 * momenta[index] + gradient
            u, s, vt = np.linalg.svd(gradient + 0.9 * momenta[index], full_matrices=False)
            s /= np.linalg.norm(s)
            for _ in range(5):
                s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
            scale = max(1, gradient.shape[0] / gradient.shape[1]) ** 0.5
            expected[index] = expected[index] * (1 - 0.1 * 0.2) - 0.1 * scale * (u * s) @ vt
        muon.step()
    np.testing.assert_allclose([p.detach().flatten(1).numpy() for p in parameters], expected, atol=1e-5)


def test_muon_multiplies_no_subnormal_numbers_when_momentum_has_faded():
    products = []

    class Products(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if "mm" in function.__name__ or "matmul" in function.__name__:
                products.extend([*args, result])
            return result

    torch.manual_seed(0)
    fading = torch.randn(1, 44, 64) * torch.logspace(0, -43, 44)[:, None]
    with Products():
        result = orthogonalise(fading, 5)
    values = torch.cat([product.flatten() for product in products]).abs()
    assert values[values > 0].min() >= torch.finfo(torch.float32).tiny
    torch.testing.assert_close(result[:, :8], orthogonalise(fading[:, :8], 5), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (ScheduleConfig("constant", warmup=4), [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]),
        (ScheduleConfig("linear", warmup="50%"), [0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25]),
        (ScheduleConfig("linear", warmup=0, floor=0.2), [1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3]),
        (ScheduleConfig("cosine", warmup=5), [0.2, 0.4, 0.6, 0.8, 1, 1, 0.75, 0.25]),
        (ScheduleConfig("hold-decay", warmup=2, decay="1ep"), [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]),
        (
            ScheduleConfig("multistep", 0, milestones=(2, "1ep", 6), gamma=0.5, floor=0.2),
            [1, 1, 0.5, 0.5, 0.25, 0.25, 0.2, 0.2],
        ),
    ],
)
def test_schedules(settings, expected):
    schedule = Schedule(settings, Plan(ToyConfig(duration="2ep", batch_size=10), examples=40, world_size=1))
    assert [schedule(step) for step in range(8)] == pytest.approx(expected)


def test_ema_of_weights_and_buffers_follows_its_formula_and_swaps_back():
    torch.manual_seed(0)
    model = Net(ToyModel(batch_norm=True, awkward=True))
    ours = Ema(model, EmaConfig(0.8, warmup=False))
    expected = copy.deepcopy(model.state_dict())
    for _ in range(3):
        model(torch.randn(5, 8)).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        ours.update()
        for name, value in model.state_dict().items():
            expected[name] = 0.8 * expected[name] + 0.2 * value if value.is_floating_point() else value.clone()
    torch.testing.assert_close(ours.weights(), expected)

    raw = copy.deepcopy(model.state_dict())
    with ours.applied():
        torch.testing.assert_close(model.state_dict(), expected)
    torch.testing.assert_close(model.state_dict(), raw, rtol=0, atol=0)
