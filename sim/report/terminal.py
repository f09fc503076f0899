"""Draws an outline in the terminal."""

import re

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from sim.report.outline import Code, Fact, Facts, Grid, Outline, Section, printable

_PIPED_WIDTH = 100
_NARROWEST = 20
_GAP = "  "
_UNBROKEN = re.compile(r"(?:\(?--\S+ *(?:(?!--)(?:'[^']*'|\S)+ *)?)+|\S+ *")


def print_outline(outline: Outline) -> None:
    console = Console(highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    _print_wrapped(console, _text(outline.verdict, "bold"))
    _print_facts(console, [("Warning", warning) for warning in outline.warnings], "yellow")
    for section in outline.sections:
        _print_section(console, section)
    if outline.basis:
        console.print()
        _print_wrapped(console, _text(outline.basis, "dim"))
    for section in outline.closing:
        _print_section(console, section)


def _print_section(console: Console, section: Section) -> None:
    console.print()
    if section.title:
        console.print(_text(section.title, "bold"))
    if isinstance(section, Code):
        for line in section.lines:
            console.print(_text(f"  {line}"), soft_wrap=True)
    elif isinstance(section, Facts):
        _print_facts(console, section.rows, "cyan")
    else:
        _print_grid(console, section)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _print_wrapped(console: Console, text: Text, label: Text | None = None) -> None:
    margin = label or Text()
    for line in _wrapped(text.plain, max(console.width - margin.cell_len, _NARROWEST)):
        console.print(Text.assemble(margin, Text(line, text.style)), soft_wrap=True)
        margin = Text(" " * margin.cell_len)


def _wrapped(text: str, width: int) -> list[str]:
    """Flags stay on one line with their values, however long, so that they can be pasted."""
    lines = [""]
    for word in _UNBROKEN.findall(text):
        if lines[-1] and cell_len(lines[-1] + word.rstrip()) > width:
            lines.append("")
        lines[-1] += word
    return [line.rstrip() for line in lines]


def _print_facts(console: Console, rows: list[Fact], style: str) -> None:
    labels = [printable(label) for label, _ in rows]
    width = min(max(map(cell_len, labels), default=0), console.width // 2)
    for label, (_, value) in zip(labels, rows, strict=True):
        _print_wrapped(console, _text(value), Text(_fitted(label, width, True) + _GAP, style))


def _print_grid(console: Console, grid: Grid) -> None:
    """A grid never wraps. Long names are shortened, and then the last columns left out."""
    columns = [list(map(printable, cells)) for cells in zip(grid.headers, *grid.rows, strict=True)]
    widths = [max(map(cell_len, cells)) for cells in columns]

    def excess() -> int:
        return sum(widths) + len(_GAP) * (len(widths) - 1) - console.width

    for at in sorted(range(grid.text_columns), key=lambda at: -widths[at]):
        widths[at] = min(widths[at], max(widths[at] - excess(), grid.shortest_text))
    while excess() > 0 and len(widths) > 1:
        widths.pop()
    for number in range(1 + len(grid.rows)):
        cells = (
            _fitted(columns[at][number], w, at < grid.text_columns) for at, w in enumerate(widths)
        )
        console.print(Text(_GAP.join(cells).rstrip(), "" if number else "cyan"), soft_wrap=True)
    if left_out := grid.headers[len(widths) :]:
        console.print(_text(f"Left out for width: {', '.join(left_out)}. --html has all.", "dim"))


def _fitted(cell: str, width: int, left: bool) -> str:
    """Names most often differ at their ends, so the middle goes."""
    if cell_len(cell) > width:
        cell = f"{set_cell_size(cell, width // 2 - 1)}..{cell[-((width - 1) // 2) :]}"
    padding = " " * (width - cell_len(cell))
    return cell + padding if left else padding + cell
