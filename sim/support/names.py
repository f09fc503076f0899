"""Finds the columns or tables that a user means, by name, glob or position."""

import re
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase

from sim.support.units import listing
from ssdcache.errors import InputError


class Names:
    def __init__(self, names: Sequence[str], noun: str = "column") -> None:
        self._names = names
        self._noun = noun
        self._positions = {name: at for at, name in reversed(list(enumerate(names)))}
        self._alike: defaultdict[str, list[str]] = defaultdict(list)
        for name in names:
            self._alike[name.lower()].append(name)

    def find(self, wanted: str) -> str | None:
        """The exact name if there is one, or else the only one that differs in case alone."""
        if wanted in self._positions:
            return wanted
        alike = self._alike.get(wanted.strip().lower(), [])
        return alike[0] if len(alike) == 1 else None

    def position(self, wanted: str) -> int:
        if (found := self.find(wanted)) is None:
            raise self._unknown(wanted)
        return self._positions[found]

    def match_all(self, wanted: Sequence[str | int]) -> list[str]:
        """The names that `wanted` gives, as names, globs or positions."""
        return list(dict.fromkeys(name for item in wanted for name in self._match(item)))

    def match_one(self, wanted: str) -> str:
        matches = self._match(wanted)
        if len(matches) > 1:
            raise InputError(f"{wanted!r} must be one {self._noun}, but matches {listing(matches)}")
        return matches[0]

    def _match(self, wanted: str | int) -> list[str]:
        text, names = str(wanted), self._names
        if isinstance(wanted, str) and (found := self.find(text)):
            return [found]
        if re.fullmatch(r"[0-9]{1,9}", text) and int(text) < len(names):
            return [names[int(text)]]
        matches = [name for name in names if fnmatchcase(name, text)]
        matches = matches or [name for name in names if fnmatchcase(name.lower(), text.lower())]
        if not matches:
            raise self._unknown(text)
        return matches

    def _unknown(self, wanted: str) -> InputError:
        noun = self._noun
        return InputError(f"there is no {noun} {wanted!r}; the {noun}s are {listing(self._names)}")


def words_of(name: str) -> str:
    """`UnitPrice`, `unit price` and `events.unit_price` all end in `unit_price`."""
    return "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+", name)).lower()
