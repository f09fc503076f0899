"""What the commands return. `to_dict` is the JSON document that `--json` prints."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import numpy as np

from sim.support.scratch import pieces, quantiles
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.errors import Error

if TYPE_CHECKING:
    import pandas as pd

SCHEMA = 1
_Value = TypeVar("_Value")
_QUANTILES = {"median": 0.5, "p10": 0.1, "p90": 0.9, "p99": 0.99}


class Figures(Mapping[str, Any]):
    """Named values, by attribute or by key. What was not measured is None."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values = dict(values or {})

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(name)
        return self._values[name]

    def without(self, *names: str) -> "Figures":
        return Figures({name: value for name, value in self.items() if name not in names})

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._values]

    def __repr__(self) -> str:
        return f"Figures({self._values})"


class _Lazy(Generic[_Value]):
    """A field that may be given as a function, which is called when it is first asked for."""

    def __init__(self, default: _Value | Callable[[], _Value]) -> None:
        self._default = default

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, run: "Run | None", _: type) -> _Value:
        if run is None:
            return cast(_Value, self._default)
        if callable(given := vars(run)[self._name]):
            vars(run)[self._name] = given()
        return cast(_Value, vars(run)[self._name])

    def __set__(self, run: "Run", value: _Value | Callable[[], _Value]) -> None:
        vars(run)[self._name] = value


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Run:
    """One configuration. If it failed, `error` says why and it has no figures."""

    config: Figures
    totals: Figures = field(default_factory=Figures)
    steps: _Lazy[Array] = _Lazy(partial(np.zeros, 0, [("step", np.int64)]))
    """A record for each step after the warm-up: its number, then its metrics."""
    verdict: _Lazy[str] = _Lazy("")
    warnings: list[str] = field(default_factory=list)
    details: Figures = field(default_factory=Figures)
    """Breakdowns, under the keys that they have in the JSON: `memory`, `tables`, `ranks`..."""
    error: Error | None = None

    def __repr__(self) -> str:
        return f"<Run: {self.error or self.verdict}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"steps": self.steps, "verdict": self.verdict}

    @cached_property
    def per_step(self) -> dict[str, dict[str, Any]]:
        """The distribution of each metric over the steps."""
        return {name: distribution(self.steps[name]) for name in (self.steps.dtype.names or ())[1:]}

    def to_frame(self) -> "pd.DataFrame":
        """A row for each step."""
        return _frame(self.steps)

    def to_dict(self) -> dict[str, Any]:
        if self.error:
            return {"config": dict(self.config), "error": str(self.error), "warnings": []}
        return {
            "config": dict(self.config),
            "verdict": self.verdict,
            "totals": dict(self.totals),
            "per_step": self.per_step,
            **self.details,
            "warnings": self.warnings,
        }


@dataclass(frozen=True, kw_only=True, eq=False)
class Result:
    """What `simulate` and `replay` return."""

    trace: Trace
    runs: list[Run]
    details: Figures = field(default_factory=Figures)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each run: its config, its totals and any error."""
        rows = [
            _scalars({**run.config, **run.totals}) | {"error": run.error and str(run.error)}
            for run in self.runs
        ]
        return _frame(rows)

    def to_dict(self) -> dict[str, Any]:
        return document(self.trace, runs=[run.to_dict() for run in self.runs], **self.details)


def changed(run: Run, **fields: Any) -> Run:
    """As `dataclasses.replace`, which would ask for its lazy fields."""
    other = object.__new__(Run)
    vars(other).update(vars(run) | fields)
    return other


def without_details(result: Result) -> Result:
    """As it would be if `details` had not been asked for."""
    runs = [changed(run, details=run.details.without("tables")) for run in result.runs]
    placed = result.runs[0].config.place
    return replace(
        result,
        runs=runs,
        details=result.details if placed else result.details.without("placement_map"),
    )


def document(trace: Trace, **parts: Any) -> dict[str, Any]:
    return {"schema": SCHEMA, "trace": trace.to_dict(), **parts}


def distribution(values: Array) -> dict[str, Any]:
    def measured() -> Iterator[Array]:
        return (values[part][~np.isnan(values[part])] for part in pieces(0, len(values)))

    parts = [
        (len(part), part.sum(dtype=float), part.min(), part.max())
        for part in measured()
        if len(part)
    ]
    if not parts:
        return dict.fromkeys([*_QUANTILES, "mean", "min", "max"]) | {"count": 0}
    counts, sums, lows, highs = zip(*parts, strict=True)
    return dict(zip(_QUANTILES, quantiles(measured(), list(_QUANTILES.values())), strict=True)) | {
        "mean": float(sum(sums) / sum(counts)),
        "min": min(lows).item(),
        "max": max(highs).item(),
        "count": sum(counts),
    }


def frame_of(rows: list[dict[str, Any]]) -> "pd.DataFrame":
    return _frame([_scalars(row) for row in rows])


def _scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not isinstance(value, dict | list)}


def _frame(data: Any) -> "pd.DataFrame":
    import pandas as pd  # slow to import

    return pd.DataFrame(data)
