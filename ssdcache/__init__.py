"""An embedding cache in front of RocksDB, with per-step statistics.

The names in `__all__` are the public interface; the modules behind them are private.
"""

from typing import TYPE_CHECKING

from ssdcache.errors import Error, InputError, StateError, StoreError, WriteError
from ssdcache.lazy import lazy_exports

if TYPE_CHECKING:
    from ssdcache.cache import EmbeddingCache
    from ssdcache.keys import TableKeys
    from ssdcache.recorder import TraceRecorder
    from ssdcache.stats.monitoring import PrometheusReporter, TensorBoardReporter
    from ssdcache.stats.reporting import LoggingReporter, Reporter
    from ssdcache.stats.step_stats import StepStats
    from ssdcache.stats.window import Window
    from ssdcache.step import Step
    from ssdcache.store.settings import StoreSettings

__version__ = "0.1.0"
__all__ = [
    "EmbeddingCache",
    "Error",
    "InputError",
    "LoggingReporter",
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
]

__getattr__ = lazy_exports(
    __name__,
    EmbeddingCache="cache",
    LoggingReporter="stats.reporting",
    PrometheusReporter="stats.monitoring",
    Reporter="stats.reporting",
    Step="step",
    StepStats="stats.step_stats",
    StoreSettings="store.settings",
    TableKeys="keys",
    TensorBoardReporter="stats.monitoring",
    TraceRecorder="recorder",
    Window="stats.window",
)
