"""Finds the columns or tables that a user means, by name, glob or position."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from sim.support.units import listing
from ssdcache.errors import InputError


def find_name(names: Sequence[str], wanted: str) -> str | None:
    """The exact name if there is one, or else the only one that differs in letter case alone."""
    if wanted in names:
        return wanted
    alike = [name for name in names if name.lower() == wanted.strip().lower()]
    return alike[0] if len(alike) == 1 else None


def match_all(names: list[str], wanted: Sequence[str | int], noun: str = "column") -> list[str]:
    """The names that `wanted` gives, as names, globs or positions."""
    return list(dict.fromkeys(name for item in wanted for name in _match(names, item, noun)))


def unknown_name(wanted: str, names: Sequence[str], noun: str = "column") -> InputError:
    return InputError(f"there is no {noun} {wanted!r}; the {noun}s are {listing(names)}")


def words_of(name: str) -> str:
    """`UnitPrice`, `unit price` and `events.unit_price` all end in `unit_price`."""
    return "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+", name)).lower()


def match_one(names: list[str], wanted: str) -> str:
    matches = _match(names, wanted)
    if len(matches) > 1:
        raise InputError(f"{wanted!r} must be one column, but matches {listing(matches)}")
    return matches[0]


def _match(names: list[str], wanted: str | int, noun: str = "column") -> list[str]:
    text = str(wanted)
    if isinstance(wanted, str) and (found := find_name(names, text)):
        return [found]
    if re.fullmatch(r"[0-9]{1,9}", text) and int(text) < len(names):
        return [names[int(text)]]
    matches = [name for name in names if fnmatchcase(name, text)]
    matches = matches or [name for name in names if fnmatchcase(name.lower(), text.lower())]
    if not matches:
        raise unknown_name(text, names, noun)
    return matches
