"""Checks on arguments. Each returns the value in its canonical form or raises `InputError`."""

import math
from collections.abc import Collection
from numbers import Integral, Real

from ssdcache.errors import InputError


def whole_number(name: str, value: object, least: int, most: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(f"{name} must be a whole number, not {value!r}")
    if int(value) < least:
        raise InputError(f"{name} must be at least {least:,}, not {value}")
    if int(value) > most:
        raise InputError(f"{name} must be at most {most:,}, not {value}")
    return int(value)


def finite_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def switch(name: str, value: object) -> bool:
    """Any text would count as true, "false" too."""
    if isinstance(value, str):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    """The choice that `value` spells, whatever its letter case and its `-` or `_`."""
    spelling = str(value).strip().lower().replace("-", "_")
    for choice in choices:
        if choice.replace("-", "_") == spelling:
            return choice
    raise InputError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")
