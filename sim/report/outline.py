"""A report's content, as plain text with no markup, so that users' names can do nothing in it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

Fact = tuple[str, str]


class Facts(NamedTuple):
    title: str
    rows: list[Fact]


class Grid(NamedTuple):
    title: str
    headers: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # aligned left; those after them hold numbers, the most needed first
    shortest_text: int = 20  # to which a narrow terminal may cut a cell


def grid(title: str, rows: Iterable[dict[str, str]], text_columns: int = 1) -> Grid:
    """Of rows that have the same headers."""
    listed = list(rows)
    return Grid(title, list(listed[0]), [list(row.values()) for row in listed], text_columns)


def without_blanks(full: Grid) -> Grid:
    """Without the columns of figures that are zero or unknown in every row."""
    kept = [
        at
        for at in range(len(full.headers))
        if at < full.text_columns
        or any(row[at].partition(" ")[0] not in ("0", "n/a") for row in full.rows)
    ]
    headers, *rows = ([row[at] for at in kept] for row in (full.headers, *full.rows))
    return full._replace(headers=headers, rows=rows)


class Code(NamedTuple):
    title: str
    lines: list[str]


Section = Facts | Grid | Code


@dataclass
class Outline:
    verdict: str
    sections: list[Section] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    basis: str = ""
    """What was measured, what was predicted and what was assumed."""
    closing: list[Code] = field(default_factory=list)
    """For the terminal alone, where the last lines are the ones in view."""
    scope: str = ""
    """The sentences at the start of the verdict that only say what it is about."""


def printable(text: str) -> str:
    """Control characters, which a terminal would obey, spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
