"""How to read a trace. Each field is a flag of the command line, and a keyword in Python."""

import codecs
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sim.support.lists import as_list, whole_numbers
from ssdcache.checks import whole_number
from ssdcache.errors import InputError

DEFAULT_BATCH_SIZE = 1024
_SPELLED = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "none": ""}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """None leaves a choice to the file, or to its default."""

    format: str | None = None
    columns: Sequence[str | int] | None = None
    batch_size: int | None = None
    step_column: str | None = None
    order_by: str | None = None
    date_format: str | None = None
    max_steps: int | None = None
    table_rows: Sequence[int] | None = None
    tables: str | None = None
    num_tables: int | None = None
    model: str | None = None
    padding_id: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    encoding: str | None = None
    list_separator: str | None = None

    def __post_init__(self) -> None:
        canonical = {
            "columns": lambda value: as_list("--columns", value),
            "batch_size": lambda value: whole_number("--batch-size", value, 1),
            "max_steps": lambda value: whole_number("--max-steps", value, 1),
            "num_tables": lambda value: whole_number("--num-tables", value, 1),
            "table_rows": lambda value: whole_numbers("--table-rows", value, 1),
            "tables": os.fspath,
            "padding_id": str,
            "delimiter": lambda value: _separator("--delimiter", value, 4),
            "list_separator": lambda value: _separator("--list-separator", value, 1),
            "encoding": _encoding,
        }
        for name, convert in canonical.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, convert(getattr(self, name)))  # type: ignore[operator]
        if self.tables and self.table_rows:
            raise InputError("--tables and --table-rows both give heights; use one of them")
        if self.step_column and self.batch_size:
            raise InputError("--step-column and --batch-size both form steps; use one of them")

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


def _separator(flag: str, value: str, longest: int) -> str:
    separator = _SPELLED.get(value.lower(), value)
    if len(separator.encode()) > longest or set(separator) & set('\r\n"'):
        raise InputError(f"{flag} cannot be {value!r}; give one character, tab, space or none")
    return separator


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError as error:
        raise InputError(f"unknown --encoding {name!r}; try utf-8, utf-16 or cp1252") from error
    return codecs.lookup(name).name
