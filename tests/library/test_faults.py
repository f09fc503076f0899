"""What happens to a store when things go wrong."""

import json
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from ssdcache import EmbeddingCache, Error, InputError, StateError, StoreError, StoreSettings
from tests.helpers import FIXTURES
from tests.library.crashing import kill_and_check

ROWS = np.arange(8000, dtype=np.float32).reshape(2000, 4)
PRELUDE = """
import os, sys, numpy as np
from ssdcache import *
cache = EmbeddingCache(sys.argv[1], dim=64, cache_rows=64, policy="lru")
def add_one(keys):
    with cache.prefetch(keys) as step:
        step.update(np.full((len(keys), 64), -1.0), lr=1)
"""


def opened(folder, **options):
    return EmbeddingCache(folder, **{"dim": 4, "cache_rows": 32} | options)


def filled(folder):
    with opened(folder) as cache:
        cache.import_rows(range(2000), ROWS)
    return folder


def snapshot(folder, pattern="*"):
    return {path: path.read_bytes() for path in folder.rglob(pattern) if path.is_file()}


def in_a_process(folder, code):
    subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(code), folder], check=True, timeout=120
    )


@pytest.mark.parametrize("delay", [0, 0.07, 0.31])
def test_a_kill_loses_nothing_that_was_flushed(tmp_path, delay):
    assert kill_and_check(tmp_path, delay) >= 1


def fill_the_disk_and_check(folder, limit):
    in_a_process(
        folder,
        f"""
        import resource, signal, pytest
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        cache.import_rows(range(5000), np.zeros((5000, 64)))
        truth = np.zeros(5000)
        resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, -1))
        with pytest.raises(WriteError):
            batches = np.arange(50_000).reshape(-1, 50) % 5000
            for keys, step in zip(batches, cache.steps(batches, 2)):
                step.update(np.full((50, 64), -1.0), lr=1)
                truth[keys] += 1
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, -1))
        for call in (lambda: cache.prefetch([1]), cache.flush, lambda: cache.prefetch([1])):
            with pytest.raises(WriteError):
                call()
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        with pytest.raises(WriteError):
            cache.prefetch([1])
        cache.flush()
        add_one(np.arange(200))
        truth[:200] += 1
        cache.close()
        with EmbeddingCache(sys.argv[1], dim=64, cache_rows=1) as cache:
            assert (cache.export_rows(range(5000)) == truth[:, None]).all()
        """,
    )


def test_a_failed_write_stays_in_hand_until_a_flush_succeeds(tmp_path):
    fill_the_disk_and_check(tmp_path, 300_000)


def damage_and_check(folder, random):
    """Damage is refused or harmless, and never gives a wrong or an initial row."""
    [table] = filled(folder).rglob("*.sst")
    damaged = bytearray(table.read_bytes())
    damaged[random.integers(len(damaged))] ^= 0xFF
    table.write_bytes(damaged)
    with suppress(StoreError), opened(folder) as cache, cache.prefetch(range(2000)) as step:
        assert np.array_equal(step.lookup(), ROWS)
    assert table.read_bytes() == damaged


@pytest.mark.parametrize("seed", range(5))
def test_a_damaged_byte_never_gives_a_wrong_row(tmp_path, seed):
    damage_and_check(tmp_path, np.random.default_rng(seed))


@pytest.mark.parametrize("l2_rows", [0, 50])
def test_a_corrupt_block_is_reported_and_earlier_updates_are_saved(tmp_path, l2_rows):
    [table] = filled(tmp_path).rglob("*.sst")
    with table.open("r+b") as file:
        file.seek(30_000)
        file.write(b"damage")
    cache = opened(tmp_path, l2_rows=l2_rows)
    with pytest.raises(StoreError, match="Corruption"):
        list(cache.export_all())
    with cache.prefetch([0]) as step:
        step.update(np.ones((1, 4)), lr=1)
    for call in (
        lambda: cache.prefetch(range(1, 2000)).__enter__(),
        lambda: cache.prefetch([0]),
        cache.close,
    ):
        with pytest.raises(StoreError, match="Corruption"):
            call()
    with opened(tmp_path) as cache:
        assert np.array_equal(cache.export_rows([0]), ROWS[:1] - 1)


@pytest.mark.parametrize("lost", ["*.sst", "CURRENT", "MANIFEST-*", "ssdcache.json"])
def test_a_missing_file_is_refused_by_name_every_time(tmp_path, lost):
    victim = next(filled(tmp_path).rglob(lost))
    victim.unlink()
    tables = snapshot(tmp_path, "*.sst")
    for _ in range(2):
        with pytest.raises(StoreError, match=victim.name):
            opened(tmp_path)
    assert snapshot(tmp_path, "*.sst") == tables


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dim": 8}, "dim=4.*dim=8"),
        ({"dtype": "fp16"}, "fp32.*fp16"),
        ({"seed": 3}, "seed=0.*seed=3"),
        ({"optimizer": "rowwise_adagrad"}, "sgd.*adagrad"),
    ],
)
def test_a_mismatch_is_refused_and_changes_nothing(tmp_path, options, words):
    before = snapshot(filled(tmp_path))
    with pytest.raises(StoreError, match=words):
        opened(tmp_path, **options)
    assert snapshot(tmp_path) == before


def test_a_newer_format_is_refused(tmp_path):
    (filled(tmp_path) / "ssdcache.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(StoreError, match="format 2"):
        opened(tmp_path)


def test_a_store_opens_once_at_a_time(tmp_path):
    with opened(tmp_path), pytest.raises(StoreError, match="already open"):
        opened(tmp_path)


def test_an_interrupted_import_reruns_cleanly(tmp_path):
    (filled(tmp_path) / "shard-0" / "import.tmp").write_bytes(b"half a table")
    with opened(tmp_path) as cache:
        cache.import_rows(range(2000), -ROWS)
        assert np.array_equal(cache.export_rows(range(2000)), -ROWS)


def test_settings_apply_to_a_store_that_exists(tmp_path):
    with opened(filled(tmp_path), store=StoreSettings(block_cache_bytes=2**20)) as cache:
        cache.import_rows(range(3000, 9000, 2), np.zeros((3000, 4)))
        stats = list(cache.steps([range(0, 2000, 2), range(1, 2000, 2), range(3001, 9000, 2)], 0))
        assert stats[1].stats.block_cache_hits and stats[2].stats.bloom_useful > 2900


def test_an_error_in_the_background_reaches_the_next_call(tmp_path):
    cache = opened(tmp_path)
    cache._mover._initial = lambda keys: 1 / 0
    first = cache.prefetch([1])
    for call in (first.__enter__, lambda: cache.prefetch([2]), cache.close):
        with pytest.raises(Error, match="ZeroDivisionError"):
            call()
    opened(tmp_path).close()


def test_an_exception_in_a_step_and_a_step_never_entered(tmp_path):
    with pytest.raises(KeyError), opened(filled(tmp_path)) as cache, cache.prefetch([1]) as step:
        never_entered = cache.prefetch([2])
        step.update(np.ones((1, 4)), lr=1)
        raise KeyError
    for call in (never_entered.__enter__, cache.flush, lambda: cache.prefetch([1])):
        with pytest.raises(StateError, match="closed"):
            call()
    with opened(tmp_path) as cache:
        assert np.array_equal(cache.export_rows([1, 2]), [ROWS[1] - 1, ROWS[2]])


def test_two_threads_never_lose_an_update(tmp_path):
    with opened(filled(tmp_path), store_metrics=False) as cache:

        def train(_):
            step = cache.prefetch(range(40))
            while True:
                with suppress(StateError), step:
                    return step.update(np.ones((40, 4)), lr=1)

        with ThreadPoolExecutor(2) as threads:
            list(threads.map(train, range(60)))
        assert np.array_equal(cache.export_rows(range(40)), ROWS[:40] - 60)


def test_forked_children_exit_cleanly_and_harm_nothing(tmp_path):
    in_a_process(
        tmp_path,
        """
        import multiprocessing, pytest
        cache.import_rows(range(500), np.zeros((500, 64)))
        add_one(range(500))
        worker = multiprocessing.get_context("fork").Process(target=print)
        worker.start()
        worker.join()
        assert worker.exitcode == 0
        if not os.fork():
            with pytest.raises(StateError, match="fork"):
                cache.prefetch([1])
            cache.close()
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        add_one(range(500))
        cache.close()
        """,
    )
    with opened(tmp_path, dim=64) as cache:
        assert (cache.export_rows(range(500)) == 2).all()


def test_a_checkpoint_has_the_updates_so_far_and_no_later_ones(tmp_path):
    with opened(tmp_path / "live", l2_rows=20, store=StoreSettings(shards=2)) as cache:
        cache.import_rows(range(2000), ROWS)
        for step in cache.steps([range(100)] * 5, 2):
            step.update(np.ones((100, 4)), lr=1)
            if step.number == 2:
                cache.checkpoint(tmp_path / "saved")
        with pytest.raises(InputError, match="exists"):
            cache.checkpoint(tmp_path / "saved")
    shutil.rmtree(tmp_path / "live")
    with opened(tmp_path / "saved") as cache:
        assert np.array_equal(cache.export_rows(range(101)), [*(ROWS[:100] - 3), ROWS[100]])


def test_a_store_of_format_1_opens_whole(tmp_path):
    shutil.unpack_archive(FIXTURES / "store-format-1.zip", tmp_path)
    with opened(tmp_path, dim=3, dtype="fp16", optimizer="rowwise_adagrad", seed=7) as cache:
        keys = [0, 1, 2, 256, 2**40, 2**63 - 1]
        assert np.array_equal(cache.export_rows(keys, with_state=True), np.arange(24).reshape(6, 4))
        assert cache.export_rows([5]).tolist() == [
            [0.006412506103515625, -0.0095977783203125, 0.00852203369140625]
        ]
