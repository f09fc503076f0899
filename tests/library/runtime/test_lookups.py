"""Lookups that stay open, against a table in numpy."""

import numpy as np
import pytest

from ssdcache import InputError, StateError
from tests.support.stores import ROWS, filled, opened


@pytest.mark.parametrize(("policy", "l2_rows"), [("fbgemm", 0), ("lru", 9)])
def test_any_order_of_lookups_updates_and_steps(tmp_path, policy, l2_rows):
    random, truth, pending = np.random.default_rng(l2_rows), ROWS[:150].copy(), {}

    def act(likely):
        choice = int(random.integers(6))
        if choice < 3:
            keys = random.choice(likely if choice else 150, random.integers(40))
            lookup = cache.lookup(keys)
            assert np.array_equal(lookup.values, truth[keys])
            pending[lookup] = keys
        chosen = [lookup for lookup in pending if random.random() < 0.4]
        if choice == 3:
            grads = {each: random.integers(-3, 4, each.values.shape) * 1.0 for each in chosen}
            cache.update(grads, lr=1)
            for lookup in chosen:
                np.subtract.at(truth, pending[lookup], grads[lookup])
        for lookup in chosen[:1] * (choice == 4):
            lookup.release()
        for lookup in chosen * (choice == 5):
            del pending[lookup]

    options = {"policy": policy, "l2_rows": l2_rows, "store_metrics": False}
    with opened(filled(tmp_path), **options) as cache:
        batches = random.integers(0, 150, (150, 30))
        for keys, step in zip(batches, cache.steps(batches, 2), strict=True):
            for _ in range(random.integers(8)):
                act(keys)
            assert np.array_equal(step.lookup(), truth[keys])
    with opened(tmp_path) as cache:
        assert np.array_equal(cache.export_rows(range(150)), truth)


def test_weights_and_their_gradients(tmp_path):
    weights, grads = np.array([2.0, -1, 0.5]), np.arange(8.0).reshape(2, 4)
    with opened(filled(tmp_path)) as cache:
        lookup = cache.lookup([1, 2, 1], [0, 2, 3], weights=weights)
        with cache.prefetch([1, 2, 1]) as step:
            assert np.array_equal(step.lookup([0, 2, 3], weights=weights), lookup.values)
        weights[:] = 0
        assert np.array_equal(lookup.values, [2 * ROWS[1] - ROWS[2], ROWS[1] / 2])
        expected = (ROWS[[1, 2, 1]] * grads[[0, 0, 1]]).sum(1)
        assert np.array_equal(lookup.weight_gradients(grads), expected)
        lookup.update(grads, lr=1)
        moves = [2 * grads[0] + grads[1] / 2, -grads[0]]
        assert np.array_equal(cache.export_rows([1, 2]), ROWS[1:3] - moves)


def test_part_of_a_step_leaves_the_other_rows_state_alone(tmp_path):
    with opened(tmp_path, optimizer="adam") as cache:
        cache.lookup([1, 2]).update(np.ones((2, 4)), lr=1)
        before = cache.export_rows([1, 2], with_state=True)
        with cache.prefetch([1, 2]):
            cache.lookup([2]).update(np.ones((1, 4)), lr=1)
        assert cache.prefetch([]).number == 2
        after = cache.export_rows([1, 2], with_state=True)
    assert (before == after).sum(1).tolist() == [12, 0]


def test_misuse_changes_nothing(tmp_path):
    with opened(filled(tmp_path / "a")) as cache, opened(tmp_path / "b") as other:
        first, second, ones = cache.lookup([1]), cache.lookup([2]), np.ones((1, 4))
        for misuse in (
            lambda: cache.update({first: ones, second: np.ones((2, 4))}, 1),
            lambda: cache.update({first: ones, other.lookup([1]): ones}, 1),
            lambda: cache.update([first], 1),
            lambda: cache.lookup([1], weights=[1.0, 2.0]),
            lambda: cache.lookup([1], [0, 1], pooling="mean", weights=[1.0]),
        ):
            with pytest.raises(InputError):
                misuse()
        assert np.array_equal(cache.export_rows([1, 2]), ROWS[1:3])
        cache.import_rows([1], ones)
        first.update(ones, lr=1)
        assert not cache.export_rows([1]).any()
    with pytest.raises(StateError, match="closed"):
        second.update(ones, lr=1)
