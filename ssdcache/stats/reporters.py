"""Reporters for logging, Prometheus and TensorBoard, each on its ecosystem's own library."""

import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ssdcache.checks import whole_number
from ssdcache.errors import InputError
from ssdcache.imports import import_extra
from ssdcache.stats.metrics import METRICS, Metric
from ssdcache.stats.window import Window


class LoggingReporter:
    """Logs a line for each window at INFO level or, with `fbgemm_names`, one for each event."""

    def __init__(self, logger: logging.Logger | None = None, *, fbgemm_names: bool = False) -> None:
        self._logger = logger or logging.getLogger("ssdcache")
        self._fbgemm_names = fbgemm_names

    def report(self, window: Window) -> None:
        steps = f"steps {window.first_step}-{window.first_step + window.steps - 1}"
        if self._fbgemm_names:
            for event, value in window.fbgemm_events().items():
                self._logger.info("%s: %s = %.10g", steps, event, value)
        else:
            shown = {"hit_rate": window.hit_rate} | dict(window.averages)
            figures = (f"{name}={value:.10g}" for name, value in shown.items() if value is not None)
            self._logger.info("%s, per step: %s", steps, " ".join(figures))


class PrometheusReporter:
    """Keeps `ssdcache_<metric>_total` counters, and gauges. Times are in seconds.

    With a `port` it serves them there (0 picks a free one, which `port` then holds). With your own
    `registry` it adds them to that. `labels` go on every series.
    """

    def __init__(
        self,
        port: int | None = None,
        *,
        host: str = "127.0.0.1",
        registry: Any = None,
        labels: Mapping[str, object] | None = None,
    ) -> None:
        self._client = import_extra("prometheus_client", "prometheus")
        if port is None and registry is None:
            raise InputError("a PrometheusReporter needs a port or a registry")
        self._registry = self._client.CollectorRegistry() if registry is None else registry
        self._labels = dict(labels or {})
        self._series: dict[str, Any] = {}
        self._server = None
        self.port = port
        try:
            self._steps = self._new_series("Counter", "steps", "steps that have ended")
            if port is not None:
                port = whole_number("port", port, 0, 65535)
                self._server, _ = self._client.start_http_server(port, host, self._registry)
                self.port = self._server.server_port
        except (OSError, ValueError) as error:
            raise InputError(
                f"cannot set up Prometheus metrics on {host}:{port}: {error}"
            ) from error

    def report(self, window: Window) -> None:
        for name, average in window.averages.items():
            metric = METRICS[name]
            if metric.gauge:
                self._series_of(metric).set(window.latest.get(name, average))
            else:
                total = average * window.steps
                self._series_of(metric).inc(total / 1e3 if metric.unit == "ms" else round(total))
        self._steps.inc(window.steps)

    def close(self) -> None:
        """Stop serving. A cache does not call this, so its last window can be scraped."""
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    def _series_of(self, metric: Metric) -> Any:
        # Made on first use, so that what is never measured is absent and not zero.
        if metric.name not in self._series:
            name = metric.name[:-3] + "_seconds" if metric.unit == "ms" else metric.name
            kind = "Gauge" if metric.gauge else "Counter"
            self._series[metric.name] = self._new_series(kind, name, metric.meaning)
        return self._series[metric.name]

    def _new_series(self, kind: str, name: str, meaning: str) -> Any:
        family = getattr(self._client, kind)(
            name, meaning, list(self._labels), namespace="ssdcache", registry=self._registry
        )
        return family.labels(*self._labels.values()) if self._labels else family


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
        for tag, value in (window.fbgemm_events() if self._fbgemm_names else tagged).items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._writer.add_event(event)
        self._writer.flush()

    def close(self) -> None:
        """Release the file. Every window is flushed as it comes, so nothing depends on this."""
        self._writer.close()
