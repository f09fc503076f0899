"""A client of Dask distributed, whose workers share a file system with us."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from ssdcache import __version__
from ssdcache.errors import Error, InputError
from ssdcache.imports import import_extra

_Result = TypeVar("_Result")
_CONNECT_SECONDS = 5
# How long to wait for a worker: at the start, and whenever all of them are gone or paused.
_WORKER_SECONDS = 15
POLL_SECONDS = 1


class Workers:
    def __init__(self, client: Any) -> None:
        self.client = client

    def check(self, paths: Sequence[Path], advice: str, access: int = os.R_OK) -> None:
        """That each has our version, and can use those paths."""
        self.wait_for_one()
        found = self.client.run(_describe, list(map(str, paths)), access, on_error="return")
        for worker, answer in found.items():
            if isinstance(answer, OSError):  # it has just gone
                continue
            if isinstance(answer, Exception) or answer[0] != __version__:
                raise InputError(
                    f"worker {worker} needs ssdcache {__version__} installed ({answer})"
                )
            if answer[1]:
                verb = "write to" if access & os.W_OK else "see"
                raise InputError(f"worker {worker} cannot {verb} {answer[1]}; {advice}")

    def wait_for_one(self) -> None:
        """One that is paused for memory will do while it still has a task to finish."""
        deadline = time.monotonic() + _WORKER_SECONDS
        while not (self._with_status("running") or any(self._paused().values())):
            if time.monotonic() > deadline:
                raise Error(
                    f"the cluster has had no worker for {_WORKER_SECONDS} s: they are all gone, "
                    "or paused for lack of memory"
                )
            time.sleep(POLL_SECONDS / 10)

    def threads(self) -> int:
        return sum(self.client.nthreads().values())

    def run(
        self, calls: Sequence[Callable[[], _Result]], progress: Callable[[int, int], None]
    ) -> list[_Result]:
        """Their results. A call may be made twice, and what one raises is raised here."""
        distributed = import_extra("distributed", "dask")

        def submit(at: int) -> Any:
            return self.client.submit(calls[at], key=f"ssdcache-{os.urandom(8).hex()}")

        pending, results = {submit(at): at for at in range(len(calls))}, {}
        try:
            while pending:
                try:
                    ended = distributed.wait(list(pending), POLL_SECONDS, "FIRST_COMPLETED").done
                    for future in ended:
                        results[pending[future]] = future.result(POLL_SECONDS)
                        del pending[future]
                        progress(len(results), len(calls))
                except TimeoutError:
                    self.wait_for_one()
                    stuck = self.stuck()
                    for future in [each for each in pending if each.key in stuck]:
                        at = pending.pop(future)
                        future.cancel()
                        pending[submit(at)] = at
        except distributed.KilledWorker as error:
            raise Error("a task keeps killing its workers; they may need more memory") from error
        except distributed.CancelledError as error:
            raise Error("the cluster's scheduler is gone, or cancelled the work") from error
        finally:
            for future in pending:
                future.release()
        return [results[at] for at in range(len(calls))]

    def stuck(self) -> set[str]:
        """Dask reruns what a lost worker held, but leaves a paused one what it has not begun."""
        paused = self._paused()
        held = self.client.processing(list(paused)) if paused else {}
        return {key for worker, keys in held.items() for key in keys if key not in paused[worker]}

    def _paused(self) -> dict[str, list[str]]:
        """Those workers, and the tasks that each is running."""
        paused = self._with_status("paused")
        return self.client.run(_running, workers=paused, on_error="ignore") if paused else {}

    def _with_status(self, status: str) -> list[str]:
        try:
            workers = self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]
        except Exception as error:
            raise Error("the cluster's scheduler is gone") from error
        return [address for address, worker in workers.items() if worker["status"] == status]


@contextmanager
def connected(address: str) -> Iterator[Workers]:
    distributed = import_extra("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from error
    with client, client.as_current():
        yield Workers(client)


def _describe(paths: list[str], access: int) -> tuple[str, str | None]:
    return __version__, next((path for path in paths if not os.access(Path(path), access)), None)


def _running(dask_worker: Any) -> list[str]:
    return list(dask_worker.active_keys)
