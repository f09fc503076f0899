"""The reporter for Prometheus, on its own client library."""

import re
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from ssdcache.checks import whole_number
from ssdcache.errors import InputError
from ssdcache.imports import import_extra
from ssdcache.stats.metrics import METRICS
from ssdcache.stats.window import Window

_Labels = frozenset[tuple[str, str]]
# The client rewrites any other name, so that two may become one, or lets a line break through.
_LABEL_NAME = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")


class PrometheusReporter:
    """Keeps `ssdcache_<metric>_total` counters, and gauges. Times are in seconds.

    With a `port` it serves them there (0 picks a free one, which `port` then holds). With your own
    `registry` it adds them to that. `labels` go on every series, and must tell apart the
    reporters that share a registry.
    """

    def __init__(
        self,
        port: int | None = None,
        *,
        host: str = "127.0.0.1",
        registry: Any = None,
        labels: Mapping[str, object] | None = None,
    ) -> None:
        client = import_extra("prometheus_client", "prometheus")
        if port is None and registry is None:
            raise InputError("a PrometheusReporter needs a port or a registry")
        registry = client.CollectorRegistry() if registry is None else registry
        self._labels = frozenset(_label(*each) for each in (labels or {}).items())
        self._collector = _collector_of(registry)
        self._server = None
        self.port = port
        if self._labels in self._collector.in_use:
            raise InputError(
                f"another reporter has the labels {dict(self._labels)} in this registry; "
                "give each its own"
            )
        if port is not None:
            port = whole_number("port", port, 0, 65535)
            try:
                self._server, _ = client.start_http_server(port, host, registry)
            except (OSError, ValueError) as error:
                raise InputError(f"cannot serve metrics on {host}:{port}: {error}") from error
            self.port = self._server.server_port
        self._collector.in_use.add(self._labels)
        self._collector.add(self._labels, {"steps": 0}, {})

    def report(self, window: Window) -> None:
        counters: dict[str, float] = {"steps": window.steps}
        gauges = {}
        for name, average in window.averages.items():
            total = average * window.steps
            if METRICS[name].gauge:
                gauges[name] = window.latest.get(name, average)
            else:
                counters[name] = total / 1e3 if METRICS[name].unit == "ms" else round(total)
        labels = dict(self._labels)
        if window.rank is not None:
            labels.setdefault("rank", str(window.rank))
        self._collector.add(frozenset(labels.items()), counters, gauges)

    def close(self) -> None:
        """Stop serving. A cache does not call this, so its last window can be scraped."""
        self._collector.in_use.discard(self._labels)
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None


def _label(name: object, value: object) -> tuple[str, str]:
    if not isinstance(name, str) or not _LABEL_NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot name a label: use ASCII letters, digits and _, and start with "
            "neither a digit nor __"
        )
    # A path that is not UTF-8 has characters which cannot be sent.
    return name, str(value).encode(errors="backslashreplace").decode()


class _Collector:
    """All of a registry's reporters, since it takes each metric from one collector only."""

    def __init__(self) -> None:
        self.in_use: set[_Labels] = set()
        self._lock = threading.Lock()
        # A series appears on first use, so that what is never measured is absent and not zero.
        self._series: defaultdict[str, dict[_Labels, float]] = defaultdict(dict)

    def add(self, labels: _Labels, counters: dict[str, float], gauges: dict[str, float]) -> None:
        with self._lock:
            for name, amount in counters.items():
                self._series[name][labels] = self._series[name].get(labels, 0) + amount
            for name, level in gauges.items():
                self._series[name][labels] = level

    def collect(self) -> Iterator[Any]:
        client = import_extra("prometheus_client", "prometheus")
        with self._lock:
            series = {name: dict(values) for name, values in self._series.items()}
        for name, values in series.items():
            metric = METRICS.get(name)
            gauge = bool(metric and metric.gauge)
            family = client.Metric(
                f"ssdcache_{re.sub('_ms$', '_seconds', name)}",
                metric.meaning if metric else "steps that have ended",
                "gauge" if gauge else "counter",
            )
            for labels, value in values.items():
                family.add_sample(family.name + ("" if gauge else "_total"), dict(labels), value)
            yield family


_collectors: weakref.WeakKeyDictionary[Any, _Collector] = weakref.WeakKeyDictionary()


def _collector_of(registry: Any) -> _Collector:
    collector = _Collector()
    if _collectors.setdefault(registry, collector) is collector:
        registry.register(collector)
    return _collectors[registry]
