"""Options that take several values: a comma list on the command line, or any sequence in Python."""

import re
from collections.abc import Iterable
from typing import Any

from ssdcache.checks import whole_number
from ssdcache.errors import InputError


def as_list(flag: str, value: Any) -> list[Any]:
    if isinstance(value, str):
        items = [item.strip() for item in value.split(",") if item.strip()]
    else:
        items = list(value) if isinstance(value, Iterable) else [value]
    if not items:
        raise InputError(f"{flag} is empty")
    return items


def whole_numbers(flag: str, value: Any, least: int) -> list[int]:
    def number(item: Any) -> Any:
        written = isinstance(item, str) and re.fullmatch(r"0|[1-9][0-9_]{0,24}", item)
        return int(item.replace("_", "")) if written else item

    return [whole_number(flag, number(item), least) for item in as_list(flag, value)]
