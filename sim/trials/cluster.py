"""Runs trials on Dask distributed. Workers map the prepared trace from shared storage."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sim.counting.driver import Counts
from sim.counting.running import run_task
from sim.counting.task import Task
from sim.layout.parts import Spans, TraceParts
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
        client, threads = self._workers.client, self._workers.threads()
        cut_with: dict[Spans, Iterator[Sequence[Spans]]] = {}
        submit = functools.partial(client.submit, _run_remotely, self._file, pure=False)
        for held in {tuple(cache.spans for cache in work.layout.holders) for work in works}:
            # Only the first tasks carry it, which are enough to reach every worker.
            cut_with |= dict.fromkeys(held, repeat(held, 2 * threads))
        outcomes: list[Summary | Error] = []
        while len(outcomes) < len(works):
            _, scores = self._submit(
                works[len(outcomes) :],
                lambda task: submit(_count, task, next(cut_with[task.spans], ())),
                functools.partial(submit, _score),
            )
            for future in scores:
                if (outcome := self._outcome(future, scores)) is None:
                    break
                outcomes.append(outcome)
                progress("Simulating", len(outcomes), len(works))
        return outcomes

    def _outcome(self, future: Pending, scores: list[Pending]) -> Summary | Error | None:
        """None if a paused worker holds up the work, which must then be submitted again.

        Dask reruns what a lost worker held; a task that keeps killing workers fails alone.
        """
        while True:
            try:
                outcome: Summary | Error = future.result(timeout=POLL_SECONDS)
                return outcome
            except TimeoutError:
                self._workers.wait_for_one()
                stuck = self._workers.stuck()
                held = [task for task, own in self._counted.items() if own.key in stuck]
                if held or any(each.key in stuck for each in scores):
                    self._workers.client.cancel([*scores, *map(self._counted.pop, held)])
                    return None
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


def _count(parts: TraceParts, task: Task, cut_with: Sequence[Spans]) -> Counts | Error:
    parts.cut_together(cut_with)
    return run_task(parts, task)


def _score(parts: TraceParts, work: Work, *outcomes: Counts | Error) -> Summary | Error:
    parts.cut_together([cache.spans for cache in work.layout.holders])
    return score(parts, work, *outcomes)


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
