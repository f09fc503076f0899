"""Pooling, the optimizers and 16-bit rows, against numpy and PyTorch."""

import numpy as np
import pytest
import torch

from ssdcache import EmbeddingCache


def trained(folder, rows, keys, grads, lr, *, times=1, **options):
    with EmbeddingCache(folder, dim=rows.shape[1], **{"cache_rows": 32} | options) as cache:
        cache.import_rows(range(len(rows)), rows)
        for step in cache.steps([keys] * times):
            step.update(grads, lr)
        return cache.export_rows(range(len(rows)), with_state="optimizer" in options)


@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_pooled_lookup_and_update(tmp_path, pooling):
    random = np.random.default_rng(0)
    rows, keys, offsets = random.normal(size=(9, 5)), random.integers(0, 9, 20), [0, 0, 7, 8, 8, 20]
    weights = np.zeros((5, 9))
    for bag in range(5):
        own = keys[offsets[bag] : offsets[bag + 1]]
        np.add.at(weights[bag], own, 1 / max(len(own), 1) if pooling == "mean" else 1)
    grads = random.normal(size=(5, 5))
    with EmbeddingCache(tmp_path, dim=5, cache_rows=4, policy="lru") as cache:
        cache.import_rows(range(9), rows)
        with cache.prefetch(keys) as step:
            assert step.lookup(offsets, pooling=pooling) == pytest.approx(weights @ rows, abs=1e-5)
            step.update(grads, lr=0.3)
        assert cache.export_rows(range(9)) == pytest.approx(
            rows - 0.3 * weights.T @ grads, abs=1e-5
        )


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-5), ("fp16", 1e-2)])
def test_rowwise_adagrad(tmp_path, dtype, tolerance):
    random = np.random.default_rng(1)
    rows, keys, grads = random.normal(size=(50, 7)), np.arange(80) % 50, random.normal(size=(80, 7))
    found = trained(
        tmp_path, rows, keys, grads, 0.1, times=3, dtype=dtype, optimizer="rowwise_adagrad"
    )
    total, state = np.zeros_like(rows), np.zeros((50, 1))
    np.add.at(total, keys, grads)
    for _ in range(3):
        state += (total**2).mean(axis=1, keepdims=True)
        rows = rows - 0.1 * total / (np.sqrt(state) + 1e-8)
    assert found[:, :7] == pytest.approx(rows, abs=tolerance)
    assert found[:, 7:] == pytest.approx(state, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "optimizer"), [("adagrad", torch.optim.Adagrad), ("adam", torch.optim.SparseAdam)]
)
def test_an_optimizer_follows_pytorch_through_evictions_and_reopening(tmp_path, name, optimizer):
    random = np.random.default_rng(2)
    table = torch.nn.Embedding(100, 6, sparse=True)
    stepper = optimizer(table.parameters(), lr=0.1)
    for opening in range(2):
        with EmbeddingCache(tmp_path, dim=6, cache_rows=32, optimizer=name) as cache:
            if not opening:
                cache.import_rows(range(100), table.weight.detach().numpy())
            for keys in random.integers(0, 100, (5, 40)):
                grads = random.normal(size=(40, 6)).astype(np.float32)
                with cache.prefetch(keys) as step:
                    step.update(grads, lr=0.1)
                stepper.zero_grad()
                table(torch.tensor(keys)).backward(torch.tensor(grads))
                stepper.step()
            found = cache.export_rows(range(100))
        assert found == pytest.approx(table.weight.detach().numpy(), abs=1e-5)


def test_partial_rowwise_adam(tmp_path):
    random = np.random.default_rng(3)
    rows, grads = random.normal(size=(2, 50, 8))
    found = trained(
        tmp_path, rows, range(50), grads, 0.1, times=3, optimizer="partial_rowwise_adam"
    )
    mean, square = np.zeros_like(rows), np.zeros((50, 1))
    for update in (1, 2, 3):
        mean = 0.9 * mean + 0.1 * grads
        square = 0.999 * square + 0.001 * (grads**2).mean(axis=1, keepdims=True)
        spread = np.sqrt(square / (1 - 0.999**update)) + 1e-8
        rows = rows - 0.1 * mean / (1 - 0.9**update) / spread
    assert found == pytest.approx(np.hstack([rows, mean, square]), abs=1e-5)


def test_bf16_rows_are_imported_as_pytorch_rounds_them(tmp_path):
    rows = np.random.default_rng(4).integers(0, 2**32, (200, 64), np.uint32).view(np.float32)
    rows[:, 0] = 1 + (2 * np.arange(200) + 1) / 256  # ties
    with EmbeddingCache(tmp_path, dim=64, cache_rows=32, dtype="bf16") as cache:
        cache.import_rows(range(200), rows)
        with cache.prefetch(range(200)) as step:
            found = step.lookup()
    assert np.array_equal(found, torch.tensor(rows).bfloat16().float(), equal_nan=True)


def test_every_fp16_value_is_read_and_kept_exactly(tmp_path):
    rows = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32).reshape(256, 256)
    with (
        EmbeddingCache(tmp_path, dim=256, cache_rows=32, dtype="fp16") as cache,
        np.errstate(invalid="ignore"),
    ):
        cache.import_rows(range(256), rows)
        with cache.prefetch(range(256)) as step:
            step.update(np.zeros((256, 256)), lr=1)
            assert np.array_equal(step.lookup(), rows, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [
        ("fp16", 1.0, 2**-10),
        ("fp16", -1.5, 2**-10),
        ("fp16", 0.0, 2**-24),
        ("fp16", 2**-14 - 2**-24, 2**-24),
        ("bf16", 1.0, 2**-7),
        ("bf16", -(1.5 * 2**40), 2**33),
    ],
)
def test_rounding_is_unbiased(tmp_path, dtype, start, spacing):
    rows = np.full((300, 128), start)
    found = trained(tmp_path, rows, range(300), np.full_like(rows, -spacing / 4), 1, dtype=dtype)
    assert set(found.ravel().tolist()) == {start, start + spacing}
    assert (found > start).mean() == pytest.approx(0.25, abs=0.01)


def test_fp16_rounding_depends_on_the_seed_and_not_on_the_cache(tmp_path):
    rows, grads = np.ones((100, 8)), np.full((100, 8), 1e-4)
    one, two, other = (
        trained(tmp_path / str(at), rows, range(100), grads, 1, times=5, dtype="fp16", **options)
        for at, options in enumerate(
            [{"cache_rows": 3, "policy": "lru"}, {"cache_rows": 640}, {"seed": 1}]
        )
    )
    assert np.array_equal(one, two) and not np.array_equal(one, other)


@pytest.mark.parametrize("resume", ["close", "checkpoint"])
def test_a_resumed_fp16_run_equals_an_unbroken_one(tmp_path, resume):
    def train(folder, times, checkpoint=None):
        with EmbeddingCache(folder, dim=16, cache_rows=32, dtype="fp16") as cache:
            for step in cache.steps([range(50)] * times):
                step.update(np.full((50, 16), 1e-6), lr=1)
            if checkpoint:
                cache.checkpoint(checkpoint)
            return cache.export_rows(range(50))

    train(tmp_path / "close", 3, tmp_path / "checkpoint")
    assert np.array_equal(train(tmp_path / resume, 4), train(tmp_path / "unbroken", 7))
