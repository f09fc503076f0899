"""A real Dask scheduler and two worker processes, on loopback."""

import os
import pkgutil
import socket
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import sim
from sim.support.cluster import connected
from ssdcache import InputError
from tests.support.traces import plain_totals, zipf_ids

SWEEP = {
    "policy": "lru,fbgemm",
    "cache": "64,0,256,1024",
    "ranks": 3,
    "sharding": "row",
    "details": True,
}


@pytest.fixture(scope="module")
def trace():
    return sim.read_trace(zipf_ids(0, 20_000, [50_000, 900]), batch_size=100)


def test_results_are_identical(cluster, trace, tmp_path):
    local = sim.simulate(trace, **SWEEP).to_dict()
    assert (
        sim.simulate(
            trace, cluster=cluster.scheduler_address, shared_dir=tmp_path, **SWEEP
        ).to_dict()
        == local
    )
    assert not list(tmp_path.iterdir())
    assert (
        sim.tune(trace, hit_rate=0.5, cluster=cluster.scheduler_address).to_dict()
        == sim.tune(trace, hit_rate=0.5).to_dict()
    )


def test_workers_score_what_they_count(cluster, trace, monkeypatch):
    job = {"cache": "256,1024", "step_time": "0.1ms", "job_steps": 5000, "ranks": 2}
    local = sim.simulate(trace, **job).runs
    monkeypatch.setattr("sim.trials.executor.estimated", None)  # in this process alone
    remote = sim.simulate(trace, cluster=cluster.scheduler_address, **job).runs
    for ours, theirs in zip(local, remote, strict=True):
        # A worker's BLAS has other threads, and so rounds a forecast's fit otherwise.
        assert plain_totals(theirs) == pytest.approx(plain_totals(ours))
        assert theirs.steps.tolist() == ours.steps.tolist() and theirs.verdict == ours.verdict


@contextmanager
def wrapped(cluster, target, wrapper):
    """On the workers, with a function that takes the real one first."""

    def wrap(dask_worker):
        dask_worker.patch = patch(target, partial(wrapper, pkgutil.resolve_name(target)))
        dask_worker.patch.start()

    with connected(cluster.scheduler_address) as workers:
        workers.client.run(wrap)
        try:
            yield
        finally:
            workers.client.run(lambda dask_worker: dask_worker.patch.stop())


def test_a_worker_cuts_the_trace_once_for_all_ranks(cluster, trace, tmp_path):
    def noted(cut, *arguments):
        (tmp_path / os.urandom(8).hex()).touch()
        return cut(*arguments)

    with wrapped(cluster, "sim.layout.parts._cut", noted):
        sim.simulate(trace, ranks=12, sharding="row", cluster=cluster.scheduler_address)
    assert 1 <= len(list(tmp_path.iterdir())) <= 2


def test_a_paused_worker_holds_no_run_up(cluster, pause, trace):
    def slow_and_pausing(run_task, *arguments):
        from distributed import get_worker

        if get_worker().name == 0:
            get_worker().memory_manager.memory_pause_fraction = 1e-6
        time.sleep(0.3)
        return run_task(*arguments)

    sizes = {"cache": "64,128,256,512"}
    with wrapped(cluster, "sim.trials.cluster.run_task", slow_and_pausing):
        remote = sim.simulate(trace, cluster=cluster.scheduler_address, **sizes)
    assert remote.to_dict() == sim.simulate(trace, **sizes).to_dict()


def test_a_trace_that_workers_cannot_see_is_refused(cluster, trace, tmp_path):
    sim.convert(trace, tmp_path / "trace.npz")

    def hide_the_file():
        from sim.support import cluster

        # The worker's own view of the path, as on a host without the mount.
        cluster.Path, real = (lambda path: real(f"{path}.elsewhere")), cluster.Path
        cluster.restore = lambda: setattr(cluster, "Path", real)

    with cluster.get_client() as client:
        client.run(hide_the_file)
        try:
            with pytest.raises(InputError, match="cannot see"):
                sim.simulate(tmp_path / "trace.npz", cluster=cluster.scheduler_address)
        finally:
            client.run(lambda: __import__("sim.support.cluster").support.cluster.restore())


def test_a_trace_is_known_by_its_contents(cluster, tmp_path):
    path, options = tmp_path / "trace.npz", {"policy": "lru", "cache": 256, "prefetch": "none"}
    remotely = options | {"cluster": cluster.scheduler_address}
    looped = np.arange(6400) % 640
    grouped = looped.reshape(10, 10, 64).transpose(1, 0, 2).ravel()
    sizes, misses = set(), set()
    sim.convert(looped[::-1], path, batch_size=64)
    replaced = sim.read_trace(path)
    for ids in (looped, grouped, looped, grouped):
        sim.convert(ids, path, batch_size=64)
        os.utime(path, (0, 0))
        local = sim.simulate(path, **options)
        assert sim.simulate(path, **remotely).to_dict() == local.to_dict()
        sizes.add(path.stat().st_size)
        misses.add(local.runs[0].totals.unique_misses)
    assert (len(sizes), len(misses)) == (1, 2)
    with pytest.raises(InputError, match="another trace"):
        sim.simulate(replaced, **remotely)


@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "copy_modes"),
    [
        (0o755, 0o644, (0o755, 0o644)),
        (0o755, 0o640, (0o750, 0o640)),
        (0o755, 0o600, (0o700, 0o600)),
        (0o700, 0o644, (0o700, 0o600)),
    ],
)
def test_the_shared_copy_is_as_open_as_its_source(cluster, folder_mode, file_mode, copy_modes):
    seen = set()
    # Not in `tmp_path`, whose parents are private.
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        np.save(folder / "ids.npy", np.arange(5000))
        (folder / "ids.npy").chmod(file_mode)
        folder.chmod(folder_mode)

        def look(*_):
            for copy in folder.glob("*/trace.npz"):
                seen.add((copy.parent.stat().st_mode & 0o777, copy.stat().st_mode & 0o777))

        address = cluster.scheduler_address
        sim.simulate(folder / "ids.npy", cluster=address, shared_dir=folder, progress=look)
    assert seen == {copy_modes}


@pytest.mark.exhaustive
def test_results_are_identical_when_a_worker_is_killed_midway(cluster, trace):
    victim = cluster.workers[0].process.process

    def kill_early(task, done, total):
        if task == "Simulating" and done == 1:
            victim.kill()

    pid = victim.pid
    remote = sim.simulate(trace, cluster=cluster.scheduler_address, progress=kill_early, **SWEEP)
    assert remote.to_dict() == sim.simulate(trace, **SWEEP).to_dict()
    assert cluster.workers[0].pid != pid or not victim.is_alive()


def test_an_unreachable_scheduler_is_refused(trace, monkeypatch):
    monkeypatch.setattr("sim.support.cluster._CONNECT_SECONDS", 0.5)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="cannot reach"):
            sim.simulate(trace, cluster=f"tcp://127.0.0.1:{reserved.getsockname()[1]}")
