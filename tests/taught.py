"""A task with both seams: its batches are made with the current model, and a frozen teacher gives the targets."""

from functools import cached_property

import torch
import toy
from toy import FEATURES, Net, Toy, ToyModel

from accel_trainer import Loss


def new_teacher():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(7)
        return Net(ToyModel(blocks=2, dropout=0.5))


def variants_of(x, model):
    """Two batches for one, of which the second depends on the weights."""
    return [x, x + model(x)[:, :FEATURES].float()]


class Taught(Toy):
    @cached_property
    def teacher(self):
        return new_teacher()

    def frozen_models(self):
        return [self.teacher]

    def make_batches(self, model, drawn, progress):
        assert not model.training and not torch.is_grad_enabled()
        for _ in range(self.rank):  # Processes need not call either model equally often.
            self.teacher(drawn[0]["x"])
        return [made for batch in drawn for made in variants_of(batch["x"], model)]

    def loss(self, model, batch, progress):
        return Loss((model(batch) - self.teacher(batch)).square().sum(), len(batch))


def in_place_of_the_toy():
    """As `before`."""
    toy.Toy = Taught
