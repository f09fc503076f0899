"""Ctrl-C, signal handlers, exits, and loops that are nested or abandoned."""

import gc
import itertools
import signal
import sys

import numpy as np
import pytest

from ssdcache import EmbeddingCache, StateError
from tests.support.exhaustive import all_in_ci
from tests.support.faults import Trainer, check_rows, in_a_process

WORKS = ["in_blocks", "in_a_loop", "in_lookups", "saving", "importing"]


@pytest.fixture
def trainer(tmp_path):
    options = {"cache_rows": 20, "l2_rows": 9, "policy": "lru", "store_metrics": False}
    with EmbeddingCache(tmp_path / "rows", dim=64, **options) as cache:
        trainer = Trainer(cache)
        trainer.saving()  # compiles
        yield trainer


def at_line(number, action, work):
    """Call `action` as a signal would, before that line of the library. False if there is none."""
    lines, reached = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith("ssdcache"):
            return None
        if event == "line" and next(lines) == number:
            reached.append(True)
            sys.settrace(None)
            action()
        return trace

    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return bool(reached)


def at_every_line(trainer, action, work):
    """Interrupt `work` at each line in turn, and check the cache each time."""
    for line in itertools.count(0, all_in_ci(1, otherwise=7)):
        if not at_line(line, action, work):
            break
        trainer.check()
    assert line, "no line of the library was reached"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("work", WORKS)
def test_ctrl_c_at_every_line(trainer, work):
    at_every_line(trainer, lambda: signal.default_int_handler(2, None), getattr(trainer, work))


@pytest.mark.parametrize("work", WORKS)
def test_a_flush_in_a_signal_handler_at_every_line(trainer, work):
    def handler():
        check_rows(trainer.cache.export_rows(trainer.keys), trainer.least, trainer.most)

    at_every_line(trainer, handler, getattr(trainer, work))


@pytest.mark.exhaustive(every=2)
@pytest.mark.parametrize("displace", ["release", "step"])
def test_a_signal_handler_that_displaces_the_step_loses_no_update(trainer, displace):
    cache = trainer.cache

    def handler():
        if displace == "step":
            list(cache.steps([range(100, 160)]))
        else:
            cache.release_steps()
        cache.flush()

    def compute(step):
        assert np.array_equal(step.lookup()[:, 0], trainer.least)
        trainer.add_one(step, trainer.keys)

    for line in itertools.count(0, all_in_ci(1, otherwise=3)):
        with cache.prefetch(trainer.keys) as step:
            if not at_line(line, handler, lambda step=step: compute(step)):
                break
        trainer.check()
    assert line, "no line of the library was reached"


def test_a_signal_handler_that_displaces_open_lookups_loses_no_update(trainer):
    def handler():
        list(trainer.cache.steps([range(100, 160)]))
        trainer.cache.flush()

    at_every_line(trainer, handler, trainer.in_lookups)


def test_a_block_that_is_collected_on_the_worker_does_not_wait_for_its_caller(trainer):
    def loader():
        with trainer.cache.prefetch([1]) as step:
            yield step

    abandoned = loader()
    next(abandoned)
    trainer.cache._engine.run(abandoned.close)
    trainer.check()


def test_a_close_in_a_signal_handler_saves_and_never_hangs(tmp_path):
    for line in range(0, 330, all_in_ci(11, otherwise=33)):
        trainer = Trainer(EmbeddingCache(tmp_path, dim=64, cache_rows=20, policy="lru"))
        with pytest.raises(StateError, match="closed"):
            at_line(line, trainer.cache.close, lambda t=trainer: [t.in_a_loop() for _ in "123"])
        with EmbeddingCache(tmp_path, dim=64, cache_rows=1) as cache:
            check_rows(cache.export_rows(trainer.keys), trainer.least, trainer.most)


def test_real_signals(tmp_path):
    in_a_process(
        tmp_path,
        """
        from tests.support.faults import Trainer, interrupt_and_check
        trainer = Trainer(cache, 500)
        trainer.saving()
        for delay in np.linspace(1e-5, 5e-3, 30):
            for work in (trainer.in_blocks, trainer.in_a_loop, trainer.saving):
                interrupt_and_check(trainer, work, delay)
        """,
    )


def test_a_flush_that_interrupts_the_compiler_is_refused(trainer):
    from numba.core.compiler_lock import global_compiler_lock

    with global_compiler_lock, pytest.raises(StateError, match="compiles"):
        trainer.cache.flush()


@pytest.mark.parametrize("outer", ["loop", "block"])
def test_validation_inside_a_step(trainer, outer):
    cache, batches = trainer.cache, [np.arange(at, at + 30) for at in range(6)]

    def validate():
        for step in cache.steps([trainer.keys] * 3):
            assert np.array_equal(step.lookup()[:, 0], trainer.least)

    if outer == "loop":
        for keys, step in zip(batches, cache.steps(batches, 2), strict=True):
            trainer.add_one(step, keys)
            validate()
            trainer.add_one(step, keys)
    else:
        with cache.prefetch(batches[0]) as step:
            validate()
            trainer.add_one(step, batches[0])
    trainer.check()


def test_the_lookahead_is_back_after_a_nested_loop(trainer):
    taken = []
    for step in trainer.cache.steps(np.arange(60).reshape(12, 5), 2):
        taken.append(step)
        if step.number == 1:
            list(trainer.cache.steps([[0]]))
    assert [step.stats.pinned_rows for step in taken[4:]] == [15] * 8


def test_a_loop_that_is_set_aside_gives_way_and_can_go_on(trainer):
    loop = trainer.cache.steps([trainer.keys] * 4, 2)
    trainer.add_one(next(loop), trainer.keys)
    trainer.check()
    for step in loop:
        trainer.add_one(step, trainer.keys)
    trainer.check()


def test_a_step_that_is_dropped_gives_way_and_one_that_is_held_says_so(trainer):
    trainer.cache.prefetch([1])
    gc.collect()
    trainer.check()
    held = trainer.cache.prefetch([1])
    with pytest.raises(StateError, match=f"end step {held.number} .* release_steps"):
        trainer.check()
    trainer.cache.release_steps()
    trainer.check()
    with held:
        trainer.add_one(held, [1])
    trainer.check()
