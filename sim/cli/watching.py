"""What shows a command's work while it runs: a progress bar, and a replay's reporters."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from sim.cli.flags import MonitorOptions
from sim.support.progress import Progress, silent
from ssdcache.errors import InputError


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """On standard error, and only where a person is watching it."""
    if not sys.stderr.isatty():
        yield silent
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=4
    ) as bar:
        tasks = {"": bar.add_task("Starting (a first run compiles kernels)", total=None)}

        def update(task: str, done: int, total: int | None) -> None:
            if task not in tasks:
                bar.remove_task(tasks.popitem()[1])
                tasks[task] = bar.add_task(task, total=total)
            bar.update(tasks[task], completed=done)

        yield update


@contextmanager
def reporters(options: MonitorOptions) -> Iterator[list[Any]]:
    """Made before the run, so that a missing extra or a busy port is refused at once."""
    from ssdcache import LoggingReporter, PrometheusReporter, TensorBoardReporter

    made: list[Any] = []
    with ExitStack() as stack:
        if options.log:
            logger = logging.Logger("ssdcache")
            logger.addHandler(logging.StreamHandler())
            made.append(LoggingReporter(logger, fbgemm_names=True))
        if options.tensorboard:
            made.append(stack.enter_context(closing(TensorBoardReporter(options.tensorboard))))
        if options.prometheus:
            host, _, port = options.prometheus.rpartition(":")
            if not (port.isascii() and port.isdigit()):
                raise InputError(
                    f"--prometheus takes PORT or HOST:PORT, not {options.prometheus!r}"
                )
            host = host.strip("[]") or "127.0.0.1"
            made.append(stack.enter_context(closing(PrometheusReporter(int(port), host=host))))
            print(f"Serving metrics on {host}:{made[-1].port}", file=sys.stderr, flush=True)
        yield made
        sys.stdout.flush()
        time.sleep(options.linger / 1e3 if options.prometheus else 0)
