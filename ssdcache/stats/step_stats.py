"""One step's metrics."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ssdcache.stats.metrics import METRICS


class StepStats(Mapping[str, Any]):
    """Every metric, by attribute or by key. What was not measured is None.

    Writes and the store's figures are known only once the step's end has been carried out. Inside
    the step's block they are None, and after it reading one waits for the background thread.
    """

    def __init__(
        self, known: Mapping[str, Any], ended: Callable[[], Mapping[str, Any]] | None
    ) -> None:
        self._known = known
        self._ended = ended

    def __getitem__(self, name: str) -> Any:
        if name not in METRICS:
            raise KeyError(name)
        if name in self._known or self._ended is None:
            return self._known.get(name)
        return self._ended().get(name)

    def __getattr__(self, name: str) -> Any:
        if name not in METRICS:
            raise AttributeError(f"there is no metric {name!r}")
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(METRICS)

    def __len__(self) -> int:
        return len(METRICS)

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any], None]]:
        return StepStats, (dict(self), None)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *METRICS]

    def __repr__(self) -> str:
        measured = (f"{name}={value:g}" for name, value in self.items() if value is not None)
        return f"StepStats({', '.join(measured)})"
