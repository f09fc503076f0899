"""An embedding cache in front of RocksDB, with per-step statistics.

The names in `__all__` are the public interface; the modules behind them are private.
"""

from typing import TYPE_CHECKING

from ssdcache.errors import Error, InputError, StateError, StoreError, WriteError
from ssdcache.imports import lazy_exports

if TYPE_CHECKING:
    from ssdcache.cache import EmbeddingCache
    from ssdcache.keys import TableKeys
    from ssdcache.planner.policies.protocol import policy
    from ssdcache.planner.prefetchers import Prefetcher
    from ssdcache.recorder import TraceRecorder
    from ssdcache.runtime.lookup import Lookup
    from ssdcache.runtime.step import Step
    from ssdcache.stats.delivery import Reporter
    from ssdcache.stats.prometheus import PrometheusReporter
    from ssdcache.stats.reporters import LoggingReporter, TensorBoardReporter
    from ssdcache.stats.step_stats import StepStats
    from ssdcache.stats.window import Window
    from ssdcache.store.settings import StoreSettings

__version__ = "0.1.0"
__all__ = [
    "EmbeddingCache",
    "Error",
    "InputError",
    "LoggingReporter",
    "Lookup",
    "Prefetcher",
    "PrometheusReporter",
    "Reporter",
    "StateError",
    "Step",
    "StepStats",
    "StoreError",
    "StoreSettings",
    "TableKeys",
    "TensorBoardReporter",
    "TraceRecorder",
    "Window",
    "WriteError",
    "policy",
]

__getattr__ = lazy_exports(
    __name__,
    EmbeddingCache="cache",
    LoggingReporter="stats.reporters",
    Lookup="runtime.lookup",
    Prefetcher="planner.prefetchers",
    PrometheusReporter="stats.prometheus",
    Reporter="stats.delivery",
    Step="runtime.step",
    StepStats="stats.step_stats",
    StoreSettings="store.settings",
    TableKeys="keys",
    TensorBoardReporter="stats.reporters",
    TraceRecorder="recorder",
    Window="stats.window",
    policy="planner.policies.protocol",
)
