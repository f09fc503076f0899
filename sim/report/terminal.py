"""Draws an outline in the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sim.report.outline import Code, Facts, Grid, Outline, Section, printable

_PIPED_WIDTH = 110


def print_outline(outline: Outline) -> None:
    console = Console(highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    console.print(_text(outline.verdict, "bold"))
    for section in outline.sections:
        _print_section(console, section)
    if outline.warnings:
        console.print()
        console.print(_facts([("Warning", warning) for warning in outline.warnings], "yellow"))
    if outline.basis:
        console.print()
        console.print(_text(outline.basis, "dim"))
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
        console.print(_facts(section.rows, "cyan"))
    else:
        _print_grid(console, section)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _facts(rows: list[tuple[str, str]], style: str) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style=style, no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows:
        table.add_row(_text(label), _text(value))
    return table


def _two_lines(header: str) -> int:
    """The width at which a header wraps once at most."""
    cuts = [max(at, len(header) - at - 1) for at, letter in enumerate(header) if letter == " "]
    return min(cuts, default=len(header))


def _print_grid(console: Console, grid: Grid) -> None:
    """A grid too wide for the terminal is cut into parts that each repeat its first column."""
    widths = [
        2 + max(_two_lines(header), *(len(row[at]) for row in grid.rows), 1)
        for at, header in enumerate(grid.headers)
    ]
    parts = [[0]]
    for at in range(1, len(widths)):
        if (
            len(parts[-1]) > 1
            and sum(widths[column] for column in [*parts[-1], at]) > console.width + 2
        ):
            parts.append([0])
        parts[-1].append(at)
    for number, part in enumerate(parts):
        table = Table(
            box=box.SIMPLE_HEAD,
            show_edge=False,
            pad_edge=False,
            padding=(0, 1, 0, 0),
            header_style="cyan",
        )
        for at in part:
            width = min(widths[at] - 2, console.width // 2)
            table.add_column(
                _text(grid.headers[at]),
                justify="left" if at < grid.text_columns else "right",
                width=width,
                overflow="fold",
            )
        for row in grid.rows:
            table.add_row(*(_text(row[at]) for at in part))
        if number:
            console.print()
        console.print(table)
