"""Which tables a trace has: their features, and any declared heights, dims and ranks."""

import json
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sim.lists import as_list
from sim.settings_files import read_settings
from sim.traces.options import ReadOptions
from sim.traces.sheet import Sheet
from ssdcache.checks import whole_number
from ssdcache.errors import InputError
from ssdcache.shape import MAX_DIM

# Keys are int64, and a table's number is 16 bits.
MAX_TABLES = 2**16 - 1
MAX_HEIGHT = 2**47
_LIMITS = {"height": (1, MAX_HEIGHT), "dim": (1, MAX_DIM), "rank": (0, 2**20)}


@dataclass(frozen=True)
class TableSpec:
    name: str
    features: tuple[str, ...]
    height: int | None = None
    dim: int | None = None
    rank: int | None = None


def declared_tables(features: list[str], sheet: Sheet, options: ReadOptions) -> list[TableSpec]:
    """A table for each feature, with the heights of `--table-rows` or those that the file gives."""
    if len(features) > MAX_TABLES:
        raise InputError(f"a trace may have at most {MAX_TABLES:,} tables")
    specs = [
        TableSpec(name, (name,), sheet.heights.get(name), sheet.dims.get(name)) for name in features
    ]
    heights = list(options.table_rows or ())
    if not heights:
        return specs
    if len(heights) not in (1, len(specs)):
        raise InputError(
            f"--table-rows has {len(heights)} heights for {len(specs)} tables "
            f"({listing(features)}); give one for each, or one for all"
        )
    return [
        replace(spec, height=whole_number("--table-rows", height, 1, MAX_HEIGHT))
        for spec, height in zip(specs, heights * len(specs), strict=False)
    ]


def read_tables_file(name: str) -> list[TableSpec]:
    """TOML or JSON: each table's name, with its `features`, `height`, `dim` and `rank`."""
    path = Path(name)
    try:
        text = read_settings(path)
        document = json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
        specs = [_table(*entry) for entry in _entries(document)]
    except OSError as error:
        raise InputError(f"--tables {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"--tables {path} (TOML or JSON): {error}") from error
    features = [feature.lower() for spec in specs for feature in spec.features]
    names = {spec.name for spec in specs}
    if not 0 < len(names) == len(specs) <= MAX_TABLES or len(set(features)) < len(features):
        raise InputError(f"--tables {path} must name each table once, and each feature once")
    return specs


def listing(names: Iterable[str], most: int = 40) -> str:
    shown = list(names)
    more = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(name[:60] or '""' for name in shown[:most]) + more


def _entries(document: dict[str, Any]) -> list[tuple[str, Any]]:
    tables = document.get("tables", document) if len(document) == 1 else document
    if isinstance(tables, dict):
        return list(tables.items())
    if not isinstance(tables, list) or not all(isinstance(t, dict) and "name" in t for t in tables):
        raise InputError("`tables` must be a list of tables, each with a `name`")
    return [(str(table.pop("name")), table) for table in tables]


def _table(name: str, fields: Any) -> TableSpec:
    keys = ["features", *_LIMITS]
    if not isinstance(fields, dict):
        raise InputError(f"table {name!r} must have some of the keys {', '.join(keys)}")
    fields = {key.lower(): value for key, value in fields.items()}
    if unknown := [key for key in fields if key not in keys]:
        raise InputError(f"table {name!r} has an unknown key {unknown[0]!r}; use {', '.join(keys)}")
    features = as_list(f"the features of {name!r}", fields.pop("features", [name]))
    numbers = {
        key: whole_number(f"the {key} of {name!r}", value, *_LIMITS[key])
        for key, value in fields.items()
    }
    return TableSpec(name, tuple(map(str, features)), **numbers)
