"""Parsers of options. Each takes the flag and what was given, as text or as a Python value."""

import codecs
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeVar

from ssdcache.checks import finite_number, one_of, whole_number
from ssdcache.errors import InputError

_Parsed = TypeVar("_Parsed")
Parser = Callable[[str, Any], _Parsed]
_SPELLED = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "none": ""}
_SPELLED |= {f"\\x{code:02x}": chr(code) for code in range(1, 32)}


def as_given(flag: str, value: Any) -> Any:
    return value


def switch(flag: str, value: Any) -> bool:
    """Numbers are refused: in pandas, `header=0` says that there is a header."""
    return one_of(f"value of {flag}", value, ("true", "false")) == "true"


def text(flag: str, value: Any) -> str:
    return str(os.fspath(value) if isinstance(value, os.PathLike) else value)


def repeated(flag: str, value: Any) -> tuple[str, ...]:
    """For a flag that is given again for each value, since its values have commas."""
    return (value,) if isinstance(value, str) else tuple(map(str, value))


def as_list(flag: str, value: Any) -> list[Any]:
    """A comma list, any sequence, or one value."""
    if isinstance(value, str):
        items = [item.strip() for item in value.split(",") if item.strip()]
    else:
        items = list(value) if isinstance(value, Iterable) else [value]
    if not items:
        raise InputError(f"{flag} is empty")
    return items


def each(parse: Parser[_Parsed]) -> Parser[list[_Parsed]]:
    return lambda flag, value: [parse(flag, item) for item in as_list(flag, value)]


def or_word(word: str, meaning: Any, parse: Parser[_Parsed]) -> Parser[_Parsed]:
    return lambda flag, value: meaning if str(value).lower() == word else parse(flag, value)


def choice(choices: Collection[str]) -> Parser[str]:
    return lambda flag, value: one_of(flag, value, choices)


def whole(least: int, most: int = 2**63 - 1) -> Parser[int]:
    def parse(flag: str, value: Any) -> int:
        if isinstance(value, str):
            with suppress(ValueError):
                value = int(value)
        return whole_number(flag, value, least, most)

    return parse


def count(least: int, most: int) -> Parser[int]:
    """A whole number, which may be written as 1e6 or 1,000,000."""

    def parse(flag: str, value: Any) -> int:
        if re.fullmatch(r"\d{1,3}(,\d{3})+|[\d.]{1,20}e\+?\d{1,2}|\d+\.0", str(value).lower()):
            with suppress(ValueError):
                exact = Fraction(str(value).replace(",", ""))
                value = int(exact) if exact.denominator == 1 else value
        return whole(least, most)(flag, value)

    return parse


def wholes(least: int, most: int) -> Parser[list[int]]:
    def parse(flag: str, value: Any) -> int:
        # A leading zero is what is left of "1,024" once a comma list has been split.
        if isinstance(value, str) and value.startswith("0") and value != "0":
            raise InputError(f"{flag} must be a whole number, not {value!r}")
        return whole(least, most)(flag, value)

    return each(parse)


def unless_empty(parse: Parser[_Parsed]) -> Parser[_Parsed | None]:
    return lambda flag, value: None if value in ("", [], ()) else parse(flag, value)


def number(least: float, most: float) -> Parser[float]:
    def parse(flag: str, value: Any) -> float:
        with suppress(ValueError):
            found = finite_number(flag, float(value) if isinstance(value, str) else value)
            if least <= found <= most:
                return found
        raise InputError(f"{flag} must be a number from {least:g} to {most:g}, not {value!r}")

    return parse


def rate(flag: str, value: Any) -> float:
    if isinstance(value, str) and re.fullmatch(r"\d{1,9}/[1-9]\d{0,8}", value):
        value = float(Fraction(value))
    return number(1e-6, 1)(flag, value)


def exact_share(flag: str, value: Any) -> Decimal:
    with suppress(ArithmeticError):
        if 0 < (amount := Decimal(str(value))) <= 1:
            return amount
    raise InputError(f"{flag} must be above 0 and at most 1, such as 0.9; not {value!r}")


def share(flag: str, value: Any) -> float:
    return float(exact_share(flag, value))


def separator(longest: int) -> Parser[str]:
    """Any one character, or several that take up to `longest` bytes."""

    def parse(flag: str, value: Any) -> str:
        found = _SPELLED.get(str(value).lower(), str(value))
        too_long = len(found) > 1 and len(found.encode(errors="replace")) > longest
        if too_long or set(found) & set('\r\n"'):
            raise InputError(f"{flag} cannot be {value!r}; give one character, tab, space or none")
        return found

    return parse


def typed_separator(mark: str) -> str:
    """As a shell takes it."""
    return shlex.quote(next((word for word in _SPELLED if _SPELLED[word] == mark), mark))


def encoding(flag: str, name: Any) -> str:
    try:
        "".encode(str(name))
    except LookupError as error:
        raise InputError(f"unknown {flag} {name!r}; try utf-8, utf-16 or cp1252") from error
    return codecs.lookup(name).name
