"""The order of examples."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from toy import ToyConfig

from accel_trainer.data.loader import training_draws
from accel_trainer.data.order import ExampleOrder, example_seeds
from accel_trainer.runtime.seeding import derive_seed
from accel_trainer.updates import Plan

seeds = st.integers(0, 2**70)


@given(st.integers(1, 20_000), seeds, st.integers(0, 10**6))
def test_every_epoch_is_a_permutation(size, seed, epoch):
    assert sorted(ExampleOrder(size, seed).indices(epoch * size, (epoch + 1) * size)) == list(range(size))


@given(st.integers(1, 300), seeds, st.integers(0, 20_000), st.integers(1, 500))
def test_a_position_does_not_depend_on_what_was_read_before(size, seed, start, length):
    from_zero = ExampleOrder(size, seed).indices(0, start + length)[start:]
    assert ExampleOrder(size, seed).indices(start, start + length).tolist() == from_zero.tolist()


@given(st.integers(1, 50), st.integers(1, 4), st.integers(1, 3), st.integers(1, 3), st.integers(0, 4))
def test_an_update_has_the_same_examples_and_seeds_in_any_layout(size, world, accumulation, micro, step):
    batch = world * accumulation * micro

    def update(world, micro):
        plan = Plan(ToyConfig(batch_size=batch, micro_batch_size=micro), size, world)
        draws = (d for rank in range(world) for d in training_draws(plan, 7, rank, step, step * batch))
        return [pair for d in draws if d.progress.step == step for pair in zip(d.indices, d.seeds, strict=True)]

    assert update(world, micro) == update(1, batch)
    assert len(update(1, batch)) == batch


def test_shuffling_is_even():
    epochs = ExampleOrder(5, seed=3).indices(0, 5 * 12_000).reshape(-1, 5)
    _, counts = np.unique(epochs, axis=0, return_counts=True)
    assert len(counts) == 120
    assert ((counts - 100) ** 2 / 100).sum() < 173  # Chi-squared with 119 degrees of freedom, at 0.1%.


def test_the_order_that_stored_runs_rely_on_does_not_change():
    assert ExampleOrder(10, seed=0).indices(0, 12).tolist() == [1, 7, 3, 4, 9, 6, 0, 8, 2, 5, 9, 5]
    assert example_seeds(0, "train", np.arange(1)).tolist() == [12693073104998111965]
    assert derive_seed(0, "model") == 3378706964518740931
