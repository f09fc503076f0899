"""Runs trials on Dask distributed. Workers map the prepared trace from shared storage."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sim.counting.running import run_task
from sim.layout.parts import TraceParts
from sim.results.summary import Summary
from sim.support.files import share_like
from sim.support.progress import Progress
from sim.support.scratch import scratch_folder
from sim.traces.saved import open_prepared, save_prepared
from sim.traces.trace import Trace
from sim.trials.executor import Executor, Pending, Work, score
from ssdcache import __version__
from ssdcache.errors import Error, InputError
from ssdcache.imports import import_extra

_CONNECT_SECONDS = 5
# How long to wait for a worker: at the start, and whenever all of them are gone.
_WORKER_SECONDS = 15


class _SharedTrace(NamedTuple):
    """A path alone would not tell a worker's cached trace from one that has replaced it."""

    path: str
    digest: str


class Cluster(Executor):
    def __init__(self, client: Any, file: _SharedTrace) -> None:
        super().__init__()
        self._client = client
        self._file = file

    def check_workers(self) -> None:
        self._wait_for_a_worker()
        found = self._client.run(_describe, self._file.path, on_error="return")
        for worker, answer in found.items():
            if isinstance(answer, Exception) or answer[0] != __version__:
                raise InputError(
                    f"worker {worker} needs ssdcache {__version__} installed ({answer})"
                )
            if not answer[1]:
                raise InputError(
                    f"worker {worker} cannot see {self._file.path}; give --shared-dir, or convert "
                    "the trace to a file that all workers may read, at the same path"
                )

    def run(self, works: Sequence[Work], progress: Progress) -> list[Summary | Error]:
        submit = functools.partial(self._client.submit, _run_remotely, self._file, pure=False)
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
                outcome: Summary | Error = future.result(timeout=2)
                return outcome
            except TimeoutError:
                self._wait_for_a_worker()
            except Exception as error:
                return Error(f"the cluster could not finish this run: {error!r}")

    def _wait_for_a_worker(self) -> None:
        try:
            self._client.wait_for_workers(1, timeout=_WORKER_SECONDS)
        except Exception as error:
            raise Error(
                f"the cluster has had no worker for {_WORKER_SECONDS} s, or is gone"
            ) from error


@contextmanager
def open_cluster(trace: Trace, address: str, shared_dir: str | None) -> Iterator[Cluster]:
    distributed = import_extra("distributed", "dask")
    with ExitStack() as stack:
        try:
            client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from error
        stack.enter_context(client)
        is_as_saved = trace.reading.format == "prepared" and not trace.reading.options
        if is_as_saved and shared_dir is None:
            path = Path(trace.reading.files[0]).resolve()
        else:
            path = stack.enter_context(scratch_folder(shared_dir, "--shared-dir")) / "trace.npz"
            save_prepared(trace, path)
            # Workers often run as another user.
            share_like(path.parent, list(map(Path, trace.reading.files)))
            trace = open_prepared(path)
        cluster = Cluster(client, _SharedTrace(str(path), _digest(trace)))
        cluster.check_workers()
        yield cluster


def _digest(trace: Trace) -> str:
    digest = hashlib.sha256()
    parts: list[Any] = [trace, trace.sample]
    for part in filter(None, parts):
        for name in sorted({field.name for field in fields(part)} - {"reading", "sample"}):
            value = getattr(part, name)
            digest.update(value.data if isinstance(value, np.ndarray) else repr(value).encode())
    return digest.hexdigest()


def _describe(path: str) -> tuple[str, bool]:
    return __version__, os.access(Path(path), os.R_OK)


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
