"""What users declare of their tables: features, heights, dims, types, pooling and ranks."""

import json
import os
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sim.support.files import read_settings
from sim.support.parsers import as_list, choice, count, whole
from ssdcache.errors import InputError
from ssdcache.rows.shape import MAX_DIM, TABLE_DTYPES

# Keys are int64, and a table's number is 16 bits.
MAX_TABLES = 2**16 - 1
MAX_HEIGHT = 2**47
_FIELDS: dict[str, Callable[[str, Any], Any]] = {
    "height": count(1, MAX_HEIGHT),
    "dim": count(1, MAX_DIM),
    "rank": whole(0, 2**20),
    "dtype": choice(TABLE_DTYPES),
    "pooling": choice(("sum", "mean", "none")),
}


@dataclass(frozen=True)
class TableSpec:
    name: str
    features: tuple[str, ...]
    height: int | None = None
    dim: int | None = None
    rank: int | None = None
    dtype: str | None = None
    pooling: str | None = None


class TablesFile(NamedTuple):
    path: str
    specs: list[TableSpec]

    @property
    def features(self) -> list[str]:
        return [feature for spec in self.specs for feature in spec.features]


def check_table_count(tables: int) -> None:
    if tables > MAX_TABLES:
        raise InputError(f"a trace may have at most {MAX_TABLES:,} tables; choose with --columns")


def read_tables_file(flag: str, name: str | os.PathLike[str]) -> TablesFile:
    """TOML or JSON: each table's name, with any of the fields of `TableSpec`."""
    path = Path(name)
    try:
        text = read_settings(path)
        document = json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
        specs = [table_spec(*entry) for entry in _entries(document)]
    except OSError as error:
        raise InputError(f"{flag} {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{flag} {path} (TOML or JSON): {error}") from error
    check_table_count(len(specs))
    features = [feature.lower() for spec in specs for feature in spec.features]
    names = {spec.name for spec in specs}
    if not 0 < len(names) == len(specs) or len(set(features)) < len(features):
        raise InputError(f"{flag} {path} must name each table once, and each feature once")
    return TablesFile(os.fspath(name), specs)


def _entries(document: dict[str, Any]) -> list[tuple[str, Any]]:
    tables = document.get("tables", document) if len(document) == 1 else document
    if isinstance(tables, dict):
        return list(tables.items())
    if not isinstance(tables, list) or not all(isinstance(t, dict) and "name" in t for t in tables):
        raise InputError("`tables` must be a list of tables, each with a `name`")
    return [(str(table.pop("name")), table) for table in tables]


def table_spec(name: str, fields: Any) -> TableSpec:
    keys = ["features", *_FIELDS]
    if not isinstance(fields, dict):
        raise InputError(f"table {name!r} must have some of the keys {', '.join(keys)}")
    fields = {key.lower(): value for key, value in fields.items()}
    if unknown := [key for key in fields if key not in keys]:
        raise InputError(f"table {name!r} has an unknown key {unknown[0]!r}; use {', '.join(keys)}")
    features = as_list(f"the features of {name!r}", fields.pop("features", [name]))
    numbers = {key: _FIELDS[key](f"{key} of {name!r}", value) for key, value in fields.items()}
    return TableSpec(name, tuple(map(str, features)), **numbers)
