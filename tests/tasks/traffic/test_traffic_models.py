"""The forecasters, against references and published sizes."""

import math

import pytest
import torch
import traffic_references as references
from harness import ROOT

from accel_trainer import parse
from accel_trainer.tasks.traffic.config import ForecasterConfig, TrafficConfig
from accel_trainer.tasks.traffic.models import stgncde
from accel_trainer.tasks.traffic.models.dcrnn import diffusion_supports, truth_probability
from accel_trainer.tasks.traffic.models.forecaster import Shape, find_forecaster


def build(config, shape, graph=None):
    return find_forecaster(config.name).build(config, shape, graph)


@pytest.mark.parametrize(
    ("name", "flags", "sensors", "count"),
    [
        ("stid", "", 170, 116_684),
        ("stid", "--model.no-clock-inputs", 170, 115_916),
        ("agcrn", "", 170, 150_112),
        ("agcrn", "--model.node-dim 10", 307, 748_810),
        ("stgncde", "", 170, 374_164 - 170 * 10),
        ("stgncde", "--model.width 128 --model.layers 3", 170, 2_547_284 - 170 * 10),
        ("dcrnn", "", 207, 372_352),
        ("staeformer", "", 170, 1_223_460),
        ("staeformer", "", 207, 1_258_980),
        ("gwnet", "", 207, 309_400 - 15_712),  # Less the weights that never reach the output.
    ],
)
def test_presets_have_the_published_parameter_counts(name, flags, sensors, count):
    config = parse(TrafficConfig, ["--config", str(ROOT / f"recipes/configs/traffic_{name}.toml"), *flags.split()])
    model = build(config.model, Shape(sensors), torch.eye(sensors).numpy())
    assert sum(p.numel() for p in model.parameters()) == count


@pytest.mark.parametrize(
    ("name", "sensors", "count"),
    [("stid", 170, 116_684), ("agcrn", 170, 150_112), ("stgncde", 170, 374_164 - 170 * 10), ("dcrnn", 207, 372_352)],
)
def test_a_size_that_is_left_out_is_the_published_one(name, sensors, count):
    model = build(ForecasterConfig(name), Shape(sensors), torch.eye(sensors).numpy())
    assert sum(p.numel() for p in model.parameters()) == count


def assert_same_outputs_and_gradients(model, ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
    direction = torch.randn_like(ours)
    gradients = [torch.autograd.grad((y * direction).mean(), list(model.parameters())) for y in (ours, theirs)]
    assert all(gradient.any() for gradient in gradients[0])
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("order", "channels"), [(2, 1), (3, 2)])
def test_agcrn_matches_its_equations(order, channels):
    torch.manual_seed(0)
    model = build(ForecasterConfig("agcrn", width=8, node_dim=3, order=order), Shape(7, 12, 5, channels, channels))
    inputs = torch.randn(4, 12, 7, channels)
    assert_same_outputs_and_gradients(model, model(inputs), references.agcrn(model, inputs))


@pytest.mark.parametrize(("missing", "steps", "channels"), [(0.0, 12, 1), (0.3, 12, 1), (0.5, 5, 2)])
def test_stgncde_matches_torchcde(monkeypatch, missing, steps, channels):
    monkeypatch.setattr(stgncde, "_block_rows", lambda weight: 6)  # Several blocks, and a short last one.
    torch.manual_seed(0)
    model = build(ForecasterConfig("stgncde", width=8, node_dim=3), Shape(5, steps, 4, channels))
    inputs = torch.randn(4, steps, 5, channels)
    observed = torch.rand_like(inputs) >= missing
    if missing:
        observed[0, :, 0] = observed[1, :3, 1] = observed[2, -2:, 2] = observed[3, 1:, 3] = False
    path = references.spline(torch.where(observed, inputs, torch.nan))
    assert_same_outputs_and_gradients(model, model(inputs, observed), references.stgncde(model, path, adjoint=False))


def test_staeformer_matches_its_equations():
    torch.manual_seed(0)
    model = build(ForecasterConfig("staeformer", width=4, node_dim=8), Shape(5))
    inputs, slot, weekday = torch.randn(3, 12, 5, 1), torch.randint(288, (3, 12, 5)), torch.randint(7, (3, 12, 5))
    ours = model(inputs, slot / 288, weekday)
    assert_same_outputs_and_gradients(model, ours, references.staeformer(model, inputs, slot, weekday))


def test_graph_wavenet_matches_its_equations():
    torch.manual_seed(0)
    graph = torch.rand(5, 5)
    model = build(ForecasterConfig("gwnet", width=4), Shape(5), graph.numpy())
    inputs, clock = torch.randn(3, 12, 5, 1), torch.rand(3, 12, 5)
    assert_same_outputs_and_gradients(model, model(inputs, clock), references.gwnet(model, inputs, clock, graph))


def test_graph_wavenet_sees_all_of_a_long_window():
    model = build(ForecasterConfig("gwnet", width=4), Shape(3, input_length=20)).eval()
    inputs = torch.randn(2, 20, 3, 1, requires_grad=True)
    model(inputs, torch.rand(2, 20, 3)).sum().backward()
    assert inputs.grad[:, 0].any()


def test_diffusion_runs_along_and_against_the_edges():
    graph = torch.tensor([[0.0, 1, 3], [0, 0, 2], [0, 0, 0]])
    along = torch.tensor([[0, 0.25, 0.75], [0, 0, 1], [0, 0, 0]]).T
    against = torch.tensor([[0, 0, 0], [1, 0, 0], [0.6, 0.4, 0]]).T
    expected = [term for walk in (along, against) for term in (walk, 2 * walk @ walk - torch.eye(3))]
    torch.testing.assert_close(diffusion_supports(graph, 2), torch.stack(expected))


def test_dcrnn_is_fed_the_truth_early_in_training_and_not_late():
    assert truth_probability(15_000, 2000) == pytest.approx(2000 / (2000 + math.exp(7.5)))
    torch.manual_seed(0)
    model = build(ForecasterConfig("dcrnn", width=4), Shape(3), torch.ones(3, 3).numpy())
    inputs, clock, targets = torch.randn(2, 12, 3, 1), torch.rand(2, 12, 3), torch.randn(2, 12, 3, 1)
    free, fed = model(inputs, clock), model(inputs, clock, targets, 0)
    assert torch.equal(fed[:, 0], free[:, 0]) and (fed[:, 1] - free[:, 1]).abs().max() > 1e-3
    assert torch.equal(model(inputs, clock, targets, 10**9), free)
    torch.testing.assert_close(model(inputs, clock, targets * torch.nan, 0), free)
