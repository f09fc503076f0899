"""Results as JSON and as data frames."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sim.support.scratch import pieces, quantiles
from sim.traces.trace import Trace
from ssdcache.arrays import Array

if TYPE_CHECKING:
    import pandas as pd

SCHEMA = 1
_QUANTILES = {"median": 0.5, "p10": 0.1, "p90": 0.9, "p99": 0.99}


def as_json(value: Any) -> Any:
    if is_dataclass(value):
        return {each.name: as_json(getattr(value, each.name)) for each in fields(value)}
    if isinstance(value, Mapping):
        return {name: as_json(each) for name, each in value.items()}
    return list(map(as_json, value)) if isinstance(value, list) else value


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


def frame_of(rows: Iterable[Mapping[str, Any]]) -> "pd.DataFrame":
    return frame([_scalars(row) for row in rows])


def _scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not isinstance(value, dict | list)}


def frame(data: Any) -> "pd.DataFrame":
    import pandas as pd  # slow to import

    return pd.DataFrame(data)
