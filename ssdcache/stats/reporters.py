"""Reporters for logging and TensorBoard, each on its ecosystem's own library."""

import logging
import os
import threading
import time
from pathlib import Path

from ssdcache.errors import InputError
from ssdcache.imports import import_extra
from ssdcache.stats.window import Window

# What `diagnose` needs, and FBGEMM has no event for.
_BEYOND_FBGEMM = (
    *("stall_ms", "write_stall_ms", "file_read_bytes"),
    *("evictions", "rows_read", "rows_written", "resident_rows"),
)
# Each cache reports on a thread of its own, and a window's lines must stay together.
_ONE_WINDOW = threading.Lock()


class LoggingReporter:
    """Logs a line for each window at INFO level or, with `fbgemm_names`, one for each event."""

    def __init__(self, logger: logging.Logger | None = None, *, fbgemm_names: bool = False) -> None:
        self._logger = logger or logging.getLogger("ssdcache")
        self._fbgemm_names = fbgemm_names

    def report(self, window: Window) -> None:
        steps = f"steps {window.first_step}-{window.first_step + window.steps - 1}"
        steps = steps if window.rank is None else f"rank {window.rank}, {steps}"
        more = {name: getattr(window, name) for name in ("period_ms", "cache_rows", "row_bytes")}
        if self._fbgemm_names:
            more |= {name: window.averages.get(name) for name in _BEYOND_FBGEMM}
            own = {f"ssdcache.{name}": value for name, value in more.items() if value is not None}
            with _ONE_WINDOW:
                for event, value in (window.fbgemm_events() | own).items():
                    self._logger.info("%s: %s = %.10g", steps, event, value)
        else:
            shown = {"hit_rate": window.hit_rate} | dict(window.averages) | more
            figures = (f"{name}={value:.10g}" for name, value in shown.items() if value is not None)
            self._logger.info("%s, per step: %s", steps, " ".join(figures))


class TensorBoardReporter:
    """Writes each window's averages as `ssdcache/<metric>` scalars, at its last step.

    With `fbgemm_names` the tags are FBGEMM's events instead.
    """

    def __init__(self, folder: str | os.PathLike[str], *, fbgemm_names: bool = False) -> None:
        writers = import_extra("tensorboard.summary.writer.event_file_writer", "tensorboard")
        self._events = import_extra("tensorboard.compat.proto.event_pb2", "tensorboard")
        self._fbgemm_names = fbgemm_names
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            # As an absolute path it cannot be taken for the address of a bucket.
            self._writer = writers.EventFileWriter(str(Path(folder).resolve()))
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {error.strerror}") from error

    def report(self, window: Window) -> None:
        values = {"hit_rate": window.hit_rate, **window.averages}
        tagged = {f"ssdcache/{name}": value for name, value in values.items() if value is not None}
        event = self._events.Event(wall_time=time.time(), step=window.first_step + window.steps - 1)
        of_rank = "" if window.rank is None else f"/rank-{window.rank}"
        for tag, value in (window.fbgemm_events() if self._fbgemm_names else tagged).items():
            event.summary.value.add(tag=tag + of_rank, simple_value=value)
        self._writer.add_event(event)
        self._writer.flush()

    def close(self) -> None:
        """Release the file. Every window is flushed as it comes, so nothing depends on this."""
        self._writer.close()
