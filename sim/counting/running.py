"""Counts one cache, wherever that runs."""

import threading
from concurrent.futures import CancelledError
from textwrap import shorten

import psutil
from numba.core.errors import NumbaError

from sim.counting.by_sets import count_by_sets, groups_of_sets
from sim.counting.driver import Counts, count
from sim.counting.sampled import estimate
from sim.counting.task import Task
from sim.layout.parts import TraceParts
from sim.support.units import show_bytes
from sim.traces.trace import Trace
from ssdcache.errors import Error, InputError

_BYTES_PER_ROW = 64


def run_task(
    parts: TraceParts, task: Task, stopping: threading.Event | None = None, jobs: int = 1
) -> Counts | Error:
    def check() -> None:
        if stopping and stopping.is_set():
            raise CancelledError

    try:
        trace = trace_of(parts, task)
        needed = memory_needed(task, trace)
        available = psutil.virtual_memory().available
        if needed > available:
            raise InputError(
                f"this run needs {show_bytes(needed)}, and {show_bytes(available)} is available"
            )
        if trace.sample:
            return estimate(trace, task, check)
        if (groups := groups_of_sets(trace, task, jobs)) > 1:
            return count_by_sets(trace, task, groups, check)
        return count(trace, task, check)
    except Error as error:
        return error
    except MemoryError:
        return Error("this run ran out of memory")
    except NumbaError as error:
        if not task.spec.file:
            raise
        return InputError(f"numba cannot compile {task.spec.name}: {_first_fault(error)}")


def _first_fault(error: NumbaError) -> str:
    """Numba nests the messages of all the calls that led to it, each with all its types."""
    cause = str(error).rpartition("Failed in nopython mode pipeline")[2].splitlines()[1:]
    place = next((line for line in cause if line.strip().startswith("File ")), "")
    return f"{shorten(' '.join(cause[:1]), 200)} ({place.strip(' :')})"


def trace_of(parts: TraceParts, task: Task) -> Trace:
    return (parts.sample if task.on_sample else parts).of(task.spans, task.steps)


def memory_needed(task: Task, trace: Trace) -> int:
    """A set that no row touches costs little, but a sparse one costs as much as a full one."""
    set_rows, distinct_rows = task.spec.set_rows, len(trace.keys)
    sets = min(task.cache_rows // set_rows, distinct_rows) if set_rows > 1 else 0
    in_view = min(task.prefetch.view * trace.most_pinned(0), len(trace.rows))
    return _BYTES_PER_ROW * distinct_rows + 24 * set_rows * sets + 8 * in_view + 1
