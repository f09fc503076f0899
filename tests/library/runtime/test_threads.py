"""Errors in the background, several threads, and forks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest

from ssdcache import Error, StateError, StoreSettings
from tests.support.faults import in_a_process
from tests.support.stores import ROWS, filled, opened


def test_an_error_in_the_background_reaches_the_next_call(tmp_path):
    cache = opened(tmp_path)
    cache._engine.mover._initial = lambda keys: 1 / 0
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
            with pytest.raises(StateError, match="spawn"):
                EmbeddingCache(sys.argv[1] + "/other", dim=4, cache_rows=1)
            cache.close()
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        add_one(range(500))
        cache.close()
        """,
    )
    with opened(tmp_path, dim=64) as cache:
        assert (cache.export_rows(range(500)) == 2).all()


def test_an_export_beside_a_trainer_shows_one_step(tmp_path, monkeypatch):
    monkeypatch.setattr("ssdcache.store.store._PIECE_BYTES", 5000)
    keys, stop, seen = np.arange(200), threading.Event(), set()
    with opened(tmp_path, store=StoreSettings(shards=2), store_metrics=False) as cache:
        cache.import_rows(keys, np.zeros((200, 4)))

        def train():
            for step in cache.steps((keys for _ in iter(stop.is_set, True)), 0):
                step.update(np.ones((200, 4)), lr=1)

        with ThreadPoolExecutor(1) as thread:
            training = thread.submit(train)
            try:
                while len(seen) < 40 and not training.done():
                    for pieces in ([cache.export_rows(keys)], [r for _, r in cache.export_all()]):
                        [value] = np.unique(np.concatenate(pieces))
                        seen.add(value)
            finally:
                stop.set()
        training.result()


def test_an_export_that_is_left_unfinished_does_not_lock_the_store(tmp_path):
    with opened(filled(tmp_path)) as cache:
        export = cache.export_all()
        next(export)
    with pytest.raises(StateError, match="closed"):
        next(export)
    opened(tmp_path).close()


def test_two_caches_in_a_process_keep_their_own_rows(tmp_path):
    with opened(filled(tmp_path / "a")) as one, opened(filled(tmp_path / "b")) as two:
        for first, second in zip(one.steps([[7]] * 3), two.steps([[7]] * 3), strict=True):
            first.update(np.ones((1, 4)), lr=1)
            second.update(np.ones((1, 4)), lr=2)
        assert np.array_equal(one.export_rows([7]), two.export_rows([7]) + 3)


def test_reader_threads_take_little_of_a_limit_on_memory(tmp_path):
    usual, before = threading.stack_size(), psutil.Process().memory_info().data
    with opened(tmp_path, store=StoreSettings(read_threads=256)):
        assert psutil.Process().memory_info().data - before < 256 * 2 * 2**20
    assert threading.stack_size() == usual
