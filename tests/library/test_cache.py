"""The live cache on real RocksDB, against a dict."""

import subprocess
import sys

import numpy as np
import pytest

import ssdcache
from ssdcache import EmbeddingCache, InputError, StateError, StoreSettings, TableKeys
from ssdcache.planner.policies import POLICIES
from ssdcache.stats.metrics import COUNTERS
from tests.support.traces import drifting_steps, run_of

LIVE = [name.replace("static", "static:profile=9") for name in POLICIES if name != "belady"]


@pytest.fixture
def cache(tmp_path):
    with EmbeddingCache(tmp_path / "rows", dim=3, cache_rows=32) as opened:
        yield opened


def add_one(step):
    rows = step.lookup()
    step.update(-np.ones_like(rows), lr=1)
    return rows


@pytest.mark.exhaustive(every=3)
@pytest.mark.parametrize("policy", LIVE)
def test_every_lookup_sees_the_latest_value(policy, tmp_path):
    random = np.random.default_rng(LIVE.index(policy))
    keys = np.concatenate([[0, 256, 2**63 - 1], random.integers(0, 2**62, 300)])
    with EmbeddingCache(tmp_path, dim=2, cache_rows=1, store=StoreSettings(shards=2)) as cache:
        truth = dict(zip(keys.tolist(), cache.export_rows(keys), strict=True))
    for rows, l2_rows, depth in [
        (1, 0, 0),
        (2, 1, 1),
        (7, 0, 5),
        (40, 25, 2),
        (64, 0, 1),
        (3, 90, 3),
    ]:
        batches = [keys[step] for step in drifting_steps(rows, steps=45)]
        with EmbeddingCache(
            tmp_path, dim=2, cache_rows=rows, l2_rows=l2_rows, policy=policy
        ) as cache:
            for batch, step in zip(batches, cache.steps(batches, depth), strict=True):
                for _ in range(random.integers(3)):
                    assert step.lookup().tolist() == [truth[key].tolist() for key in batch.tolist()]
                    grads = random.integers(-4, 5, (len(batch), 2)).astype(np.float32)
                    step.update(grads, lr=0.5)
                    for key in set(batch.tolist()):
                        truth[key] = truth[key] - np.float32(0.5) * grads[batch == key].sum(0)
                    if random.random() < 0.08:
                        assert np.array_equal(cache.export_rows(keys), list(truth.values()))
    with EmbeddingCache(tmp_path, dim=2, cache_rows=1) as cache:
        assert np.array_equal(cache.export_rows(keys), list(truth.values()))


@pytest.mark.exhaustive(every=3)
@pytest.mark.parametrize("policy", LIVE)
def test_lent_row_numbers_change_no_counter(policy, tmp_path):
    steps = drifting_steps(4, steps=150, keys=600)
    predicted = run_of(steps, policy=policy, cache=64, l2=30, prefetch="lookahead:2").steps
    with EmbeddingCache(
        tmp_path, dim=1, cache_rows=64, l2_rows=30, policy=policy, store_metrics=False
    ) as cache:
        taken = [(step, add_one(step))[0] for step in cache.steps(steps, 2)]
    for name in set(COUNTERS.names) - {"cold_misses", "unwritten_reads"}:
        assert [step.stats[name] for step in taken] == predicted[name].tolist(), name
    assert taken[0].stats.cold_misses is None and taken[0].stats.rss_bytes is None


def test_an_overflowing_set_is_handed_over_and_written_back(cache):
    first, second = cache.prefetch(range(33)), cache.prefetch(range(33))
    with first:
        before = add_one(first)
    with second:
        assert np.array_equal(second.lookup(), before + 1)
    assert (first.stats.conflict_unique_misses, first.stats.rows_written) == (1, 0)
    assert (second.stats.rows_read, second.stats.handed_over, second.stats.rows_written) == (
        0,
        1,
        1,
    )


def test_a_row_that_returns_while_its_write_is_queued(tmp_path):
    with EmbeddingCache(tmp_path, dim=1, cache_rows=2, policy="lru") as cache:
        cache.import_rows([1], [[10.0]])
        for step in cache.steps([[1, 2], [3], [1]]):
            add_one(step)
        assert cache.export_rows([1]).tolist() == [[12]]


def test_steps_that_never_update_leave_nothing_behind(cache):
    sizes = set()
    for step in cache.steps(np.arange(40_000).reshape(1000, 40) * 10**9):
        if step.number > 10:
            sizes.add(len(cache._engine.planner.keys))
        last = step
    assert (
        last.stats.rows_written
        == cache._engine.planner.tally("pinned_rows")
        == cache._engine.planner.tally("pad_rows")
        == 0
    )
    assert len(sizes) == 1 and not list(cache.export_all())


@pytest.mark.parametrize("l2_rows", [0, 20])
def test_only_the_rows_that_an_update_reached_are_stored(tmp_path, l2_rows):
    random, updated = np.random.default_rng(0), set()
    batches = [random.choice(2000, 50, replace=False) for _ in range(30)]
    with EmbeddingCache(tmp_path, dim=1, cache_rows=64, l2_rows=l2_rows) as cache:
        for keys, _ in zip(batches, cache.steps(batches), strict=True):
            lookups = [cache.lookup(keys[at : at + 3]) for at in (0, 2, 10, 20)]
            cache.update({each: np.ones((3, 1)) for each in lookups[:2]}, lr=1)
            if random.random() < 0.3:
                cache.flush()
            lookups[2].update(np.ones((3, 1)), lr=1)
            updated |= {*keys[:5], *keys[10:13]}
        [(keys, rows)] = cache.export_all()
    assert set(keys) == updated and (rows < -0.9).all()


def test_a_lookahead_deeper_than_the_queue(tmp_path):
    with EmbeddingCache(tmp_path, dim=1, cache_rows=1, policy="lru", store_metrics=False) as cache:
        cache.import_rows([0, 1], np.zeros((2, 1)))
        seen = [add_one(step).item() for step in cache.steps(([n % 2] for n in range(2400)), 2000)]
    assert seen == [n // 2 for n in range(2400)]


def test_keys_are_copied_and_lookups_are_the_callers(cache):
    keys = np.array([5, 6])
    upcoming = cache.prefetch(keys)
    keys[:] = 9
    with upcoming as step:
        step.lookup()[:] = 0
        assert np.array_equal(step.lookup(), cache.export_rows([5, 6]))


def test_initial_rows_depend_on_the_key_and_the_seed_alone(tmp_path):
    def initial(name, keys, **options):
        with (
            EmbeddingCache(tmp_path / name, dim=64, **options) as cache,
            cache.prefetch(keys) as step,
        ):
            return step.lookup()

    rows = initial("a", range(500), cache_rows=4, policy="lru")
    assert np.array_equal(rows[::-1], initial("b", range(499, -1, -1), cache_rows=640))
    assert not (rows == initial("c", range(500), cache_rows=4, seed=1)).all(axis=1).any()
    assert np.abs(rows).max() <= 0.01 and rows.std() == pytest.approx(0.01 / 3**0.5, rel=0.02)


def test_a_store_keeps_its_initial_range(tmp_path):
    def initial(**options):
        with EmbeddingCache(tmp_path, dim=64, cache_rows=1, **options) as cache:
            return cache.lookup(range(500)).values

    rows = initial(init_range=(-1, 3))
    assert (rows.min(), rows.mean(), rows.max()) == pytest.approx((-1, 1, 3), abs=0.02)
    assert np.array_equal(initial(), rows) and np.array_equal(initial(init_range=[-1.0, 3]), rows)
    with pytest.raises(ssdcache.StoreError, match=r"init_range=\(-1.0, 3.0\).*\(0.0, 1.0\)"):
        initial(init_range=(0, 1))


def test_the_directory_outlasts_its_counter(tmp_path, monkeypatch):
    monkeypatch.setattr("ssdcache.runtime.directory._LAST_POSITION", 200)
    with EmbeddingCache(tmp_path, dim=1, cache_rows=32, init_range=(0, 0)) as cache:
        batches = np.random.default_rng(0).integers(0, 300, (60, 50))
        for step in cache.steps(batches):
            add_one(step)
        assert np.array_equal(cache.export_rows(range(300))[:, 0], np.bincount(batches.ravel()))


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_imported_rows_replace_cached_ones_and_come_back(tmp_path, dtype):
    rows = np.arange(600, dtype=np.float32).reshape(100, 6)
    options = {
        "dim": 5,
        "cache_rows": 32,
        "l2_rows": 40,
        "dtype": dtype,
        "optimizer": "rowwise_adagrad",
    }
    keys = np.arange(100)[::-1] * 256
    with EmbeddingCache(tmp_path, store=StoreSettings(shards=3), **options) as cache:
        for step in cache.steps(keys.reshape(10, 10)):
            add_one(step)
        cache.import_rows(keys, rows, with_state=True)
        with cache.prefetch(keys) as step:
            assert np.array_equal(step.lookup(), rows[:, :5])
    with EmbeddingCache(tmp_path, **options) as cache:
        found = {
            key: row
            for piece in cache.export_all(with_state=True)
            for key, row in zip(*piece, strict=True)
        }
    assert np.array_equal([found[key] for key in keys], rows) and len(found) == 100


@pytest.mark.parametrize(
    "keys", [[-1], [1.5], [[1, 2]], ["a"], [True], np.array([2**63], np.uint64), 7, [[1], [2, 3]]]
)
def test_bad_keys_are_refused_and_take_no_step(cache, keys):
    with pytest.raises(InputError, match="keys"):
        cache.prefetch(keys)
    assert cache.prefetch([]).number == 0


@pytest.mark.parametrize(
    "misuse",
    [
        lambda step: step.update(np.ones((2, 3)), 0.1),
        lambda step: step.update(np.ones((3, 3), int), 0.1),
        lambda step: step.update(np.ones((3, 3)), float("nan")),
        lambda step: step.lookup([0, 2]),
        lambda step: step.lookup([1, 3]),
        lambda step: step.lookup([0, 2, 1, 3]),
        lambda step: step.lookup([]),
        lambda step: step.lookup([0, 3], pooling="max"),
    ],
)
def test_a_bad_call_changes_nothing(cache, misuse):
    with cache.prefetch([1, 2, 2]) as step:
        before = step.lookup()
        with pytest.raises(InputError):
            misuse(step)
        assert np.array_equal(step.lookup(), before)
    assert not list(cache.export_all())


def test_steps_are_entered_once_and_in_order(cache):
    first, second = cache.prefetch([1]), cache.prefetch([2])
    for misuse in (
        second.__enter__,
        first.lookup,
        lambda: first.stats,
        lambda: cache.import_rows([1], np.ones((1, 3))),
    ):
        with pytest.raises(StateError):
            misuse()
    with first, pytest.raises(StateError, match="order"):
        second.__enter__()
    with pytest.raises(StateError, match="has ended"):
        first.__enter__()
    with second:
        assert second.lookup().shape == (1, 3)


def test_leaving_a_loop_early_leaves_the_cache_usable(cache):
    for step in cache.steps([[1], [2], [3]], lookahead=2):
        before = add_one(step)
        break
    for step in cache.steps([[1]]):
        with step:
            assert np.array_equal(step.lookup(), before + 1)


@pytest.mark.parametrize(
    "options",
    [
        {"dim": 0},
        {"cache_rows": 0},
        {"cache_rows": 1.5},
        {"policy": "belady"},
        {"dtype": "fp8"},
        {"seed": -1},
        {"read_only": "false"},
        {"init_range": 0.1},
        {"init_range": (0, float("nan"))},
        {"cache_rows": 2**30, "dim": 2**16},
        {"reporters": [3]},
    ],
)
def test_bad_settings_create_no_store(tmp_path, options):
    with pytest.raises(InputError):
        EmbeddingCache(tmp_path / "rows", **{"dim": 4, "cache_rows": 8} | options)
    assert not list(tmp_path.iterdir())


def test_table_keys():
    tables = TableKeys({"user": 3_000_000_000, "item": 50})
    assert tables.keys("item", [0, 49]).tolist() == [3_000_000_000, 3_000_000_049]
    for table, ids in (("item", [50]), ("item", [-1]), ("shop", [0])):
        with pytest.raises(InputError):
            tables.keys(table, ids)


def test_the_library_loads_nothing_of_the_simulator():
    code = (
        f"import sys; from ssdcache import {', '.join(ssdcache.__all__)}; assert not "
        "{'sim', 'pandas', 'matplotlib', 'duckdb', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
