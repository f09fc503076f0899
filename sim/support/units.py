"""Quantities as people type and read them. KiB is 1,024 bytes and kB is 1,000, everywhere."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from ssdcache.errors import InputError

_BINARY = {"B": 1} | {f"{prefix}iB": 1024 ** (n + 1) for n, prefix in enumerate("KMGTP")}
_DECIMAL = {"B": 1} | {f"{prefix}B": 1000 ** (n + 1) for n, prefix in enumerate("kMGTP")}
_BYTES = {unit.lower(): size for unit, size in (_BINARY | _DECIMAL).items()}
MS_PER_DAY = 86_400_000
_SHORTEST_MS = Decimal("1e-6")
_MILLISECONDS: dict[str, Decimal | int] = {
    "us": Decimal("0.001"),
    "ms": 1,
    "s": 1000,
    "min": 60_000,
    "h": 3_600_000,
    "d": MS_PER_DAY,
    "y": 365 * MS_PER_DAY,
}
# No leading zeros: they are what is left of "1,024" once a comma list has been split.
_QUANTITY = re.compile(
    r"((?:(?:0|[1-9][\d_]{0,24})(?:\.\d{1,20})?|\.\d{1,20})(?:e[+-]?\d{1,2})?)\s*([a-z%]*)",
    re.ASCII,
)


@dataclass(frozen=True)
class Size:
    """A cache's size, as users give it. A factor is a share of the declared rows."""

    amount: Decimal
    unit: Literal["rows", "bytes", "share", "factor"]

    def resolved(self, distinct_rows: int) -> "Size":
        """With a share of the distinct rows turned into rows."""
        return in_rows(self.rows(1, distinct_rows)) if self.unit == "share" else self

    def rows(self, row_bytes: int, distinct_rows: int) -> int:
        """Rounded down, but a share above zero is at least one row."""
        if self.unit == "share":
            return max(int(self.amount * distinct_rows), int(self.amount > 0))
        return int(self.amount // (row_bytes if self.unit == "bytes" else 1))


def in_rows(rows: int) -> Size:
    return Size(Decimal(rows), "rows")


def in_bytes(size: int) -> Size:
    return Size(Decimal(size), "bytes")


def parse_size(name: str, value: object) -> Size:
    forms = "rows (4096), bytes (64MiB) or a share of the trace's distinct rows (5%)"
    amount, unit = _quantity(name, value, forms)
    if unit == "%":
        return Size(_at_most(name, value, amount, 10**6, "1,000,000%") / 100, "share")
    if unit in _BYTES:
        return Size(Decimal(parse_bytes(name, value)), "bytes")
    if unit in ("", "rows") and amount == int(amount):
        return Size(_at_most(name, value, amount, 10**15, "10^15 rows"), "rows")
    raise InputError(f"{name} cannot be {value!r}; give {forms}")


def parse_bytes(name: str, value: object) -> int:
    forms = "a size with its unit, such as 64MiB or 7.68TB"
    amount, unit = _quantity(name, value, forms)
    if amount and unit not in _BYTES:
        raise InputError(f"{name} cannot be {value!r}; give {forms}")
    return int(_at_most(name, value, amount * _BYTES.get(unit, 0), 2**60, "1024PiB"))


def parse_rate(name: str, value: object) -> int:
    """In bytes a second. Links are often quoted in bits, so Gb/s must not pass for GB/s."""
    written = str(value).strip()
    if re.search(r"[KMGT]b/s$", written) or not written.lower().endswith("b/s"):
        raise InputError(f"{name} cannot be {value!r}; give bytes a second, such as 50GB/s")
    if not (rate := parse_bytes(name, written[:-2])):
        raise InputError(f"{name} must be above 0, not {value}")
    return rate


def parse_duration_ms(name: str, value: object, most: str = "1d") -> float:
    forms = f"a time with its unit ({', '.join(_MILLISECONDS)}), such as 50ms"

    def milliseconds(written: object) -> Decimal:
        amount, unit = _quantity(name, written, forms)
        if amount and unit not in _MILLISECONDS:
            raise InputError(f"{name} cannot be {value!r}; give {forms}")
        return amount * _MILLISECONDS.get(unit, 0)

    if 0 < milliseconds(value) < _SHORTEST_MS:
        raise InputError(f"{name} must be 0 or at least 0.001us, not {value}")
    return float(_at_most(name, value, milliseconds(value), milliseconds(most), most))


def _at_most(name: str, value: object, amount: Decimal, most: Decimal | int, shown: str) -> Decimal:
    if amount > most:
        raise InputError(f"{name} must be at most {shown}, not {value}")
    return amount


def _quantity(name: str, value: object, forms: str) -> tuple[Decimal, str]:
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    if not match:
        raise InputError(f"{name} cannot be {value!r}; give {forms}")
    return Decimal(match[1].replace("_", "")), match[2]


def show_bytes(count: float | None, *, decimal: bool = False) -> str:
    """Memory is shown in powers of 1,024; drives and their traffic, as sold, in powers of 1,000."""
    if count is None:
        return "n/a"
    unit, size = unit_of_bytes(count, decimal=decimal)
    return f"{show_number(count / size)} {unit}"


def unit_of_bytes(count: float, *, decimal: bool = False) -> tuple[str, int]:
    """The largest that the count reaches, and its size."""
    units = _DECIMAL if decimal else _BINARY
    return next((unit for unit in reversed(units.items()) if count >= unit[1]), ("B", 1))


def show_rate(bytes_per_second: float | None) -> str:
    return "n/a" if bytes_per_second is None else f"{show_bytes(bytes_per_second, decimal=True)}/s"


def show_number(value: float | None) -> str:
    """Three significant digits, or all that are before the point."""
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 4):.3g}"


def show_ms(milliseconds: float | None) -> str:
    if milliseconds is None:
        return "n/a"
    for unit, least in (("d", 3), ("h", 1), ("min", 2), ("s", 1)):
        if milliseconds >= least * _MILLISECONDS[unit]:
            return f"{show_number(milliseconds / int(_MILLISECONDS[unit]))} {unit}"
    if 0 < milliseconds < 0.1:
        return f"{show_number(milliseconds * 1000)} us"
    return f"{show_number(milliseconds)} ms"


def show_days(days: float | None) -> str:
    if days is None:
        return "n/a"
    return f"{show_number(days / 365)} years" if days >= 730 else f"{show_number(days)} days"


def show_money(amount: float | None, currency: str) -> str:
    return "n/a" if amount is None else f"{show_number(amount)} {currency}".rstrip()


def show_share(fraction: float | None) -> str:
    """Never rounded to 0% or 100% unless it is."""
    if fraction is None:
        return "n/a"
    if 0 < fraction < 0.001:
        return f"{100 * fraction:.2g}%" if fraction >= 1e-6 else "<0.0001%"
    return ">99.9%" if 0.999 < fraction < 1 else f"{100 * fraction:,.1f}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def show_size(size_bytes: float, rows: int) -> str:
    return f"{show_bytes(size_bytes)} ({counted(rows, 'row')})"


def listing(names: Iterable[str], most: int = 40) -> str:
    shown = list(names)
    more = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(name[:60] or '""' for name in shown[:most]) + more


def in_words(items: Iterable[str]) -> str:
    *most, last = items
    return f"{', '.join(most)} and {last}" if most else last
