"""Runs trials on Dask distributed. Workers map the prepared trace from shared storage."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sim.counting.running import run_task
from sim.layout.parts import TraceParts
from sim.results.summary import Summary
from sim.support.cluster import POLL_SECONDS, Workers, connected
from sim.support.files import share_like
from sim.support.progress import Progress
from sim.support.scratch import scratch_folder
from sim.traces.saved import open_prepared, save_prepared
from sim.traces.trace import Trace
from sim.trials.executor import Executor, Pending, Work, score
from ssdcache.errors import Error, InputError


class _SharedTrace(NamedTuple):
    """A path alone would not tell a worker's cached trace from one that has replaced it."""

    path: str
    digest: str


class Cluster(Executor):
    def __init__(self, workers: Workers, file: _SharedTrace) -> None:
        super().__init__()
        self._workers = workers
        self._file = file

    def run(self, works: Sequence[Work], progress: Progress) -> list[Summary | Error]:
        submit = functools.partial(
            self._workers.client.submit, _run_remotely, self._file, pure=False
        )
        _, scores = self._submit(
            works, functools.partial(submit, run_task), functools.partial(submit, score)
        )
        outcomes = []
        for future in scores:
            outcomes.append(self._outcome(future))
            progress("Simulating", len(outcomes), len(scores))
        return outcomes

    def _outcome(self, future: Pending) -> Summary | Error:
        """Dask reruns what a lost worker held; a task that keeps killing workers fails alone."""
        while True:
            try:
                outcome: Summary | Error = future.result(timeout=POLL_SECONDS)
                return outcome
            except TimeoutError:
                self._workers.wait_for_one()
            except Exception as error:
                return Error(f"the cluster could not finish this run: {error!r}")


@contextmanager
def open_cluster(trace: Trace, address: str, shared_dir: str | None) -> Iterator[Cluster]:
    with ExitStack() as stack:
        workers = stack.enter_context(connected(address))
        is_as_saved = trace.reading.format == "prepared" and not trace.reading.options
        if is_as_saved and shared_dir is None:
            path = Path(trace.reading.files[0]).resolve()
        else:
            path = stack.enter_context(scratch_folder(shared_dir, "--shared-dir")) / "trace.npz"
            save_prepared(trace, path)
            # Workers often run as another user.
            share_like(path.parent, list(map(Path, trace.reading.files)))
            trace = open_prepared(path)
        advice = "give --shared-dir, or convert the trace to a file that all workers may read"
        workers.check([path], f"{advice}, at the same path")
        yield Cluster(workers, _SharedTrace(str(path), _digest(trace)))


def _digest(trace: Trace) -> str:
    digest = hashlib.sha256()
    parts: list[Any] = [trace, trace.sample]
    for part in filter(None, parts):
        for name in sorted({field.name for field in fields(part)} - {"reading", "sample"}):
            value = getattr(part, name)
            digest.update(value.data if isinstance(value, np.ndarray) else repr(value).encode())
    return digest.hexdigest()


def _run_remotely(file: _SharedTrace, work: Callable[..., object], *arguments: object) -> object:
    try:
        return work(_parts(file), *arguments)
    except Error as error:
        return error


@functools.lru_cache(maxsize=1)
def _parts(file: _SharedTrace) -> TraceParts:
    trace = open_prepared(Path(file.path))
    if _digest(trace) != file.digest:
        raise InputError(
            f"a worker finds another trace at {file.path} than was read here; give --shared-dir"
        )
    return TraceParts(trace)
