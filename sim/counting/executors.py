"""Where simulations run: on local threads, or on a Dask cluster. Both give the same results."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from sim.config.sharding import SubTraces
from sim.counting.cluster import open_cluster
from sim.counting.running import Executor
from sim.counting.threads import LocalExecutor
from sim.options import ExecutorOptions


@contextmanager
def open_executor(traces: SubTraces, options: ExecutorOptions) -> Iterator[Executor]:
    if options.cluster:
        with open_cluster(traces.trace, options.cluster, options.shared_dir) as cluster:
            yield cluster
    else:
        yield local_threads(traces, options)


def local_threads(traces: SubTraces, options: ExecutorOptions) -> LocalExecutor:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return LocalExecutor(traces, options.jobs or cores or 1)
