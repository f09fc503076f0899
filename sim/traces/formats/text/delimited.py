"""Delimited text: CSV, TSV, a bare list of IDs, and RecBole's files with their typed headers."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from sim.options import ReadOptions
from sim.traces.formats.sheet import Sheet
from sim.traces.formats.text import criteo, movielens
from sim.traces.formats.text.headers import may_be_numbered_header
from sim.traces.formats.text.lines import head_lines
from sim.traces.formats.text.sniffing import TextLayout, find_layout
from sim.traces.formats.text.streaming import text_sheet
from sim.traces.formats.text.word_forms import first_words_stand_out
from ssdcache.errors import InputError

_RECBOLE_NAME = re.compile(r"(.+):(token|float)(_seq)?", re.IGNORECASE)


def open_sheet(path: Path, options: ReadOptions) -> Sheet:
    asked = [*map(str, options.columns or ()), options.step_column or "", options.order_by or ""]
    asked += [options.table_column or "", options.id_column or ""]
    asked += options.tables.features if options.tables else []
    lines = head_lines(path, options.encoding)
    for known in () if options.header or options.format else (criteo, movielens):
        if found := known.recognise(path, lines, options):
            return cast(Sheet, found)
    layout = find_layout(lines, options, list(filter(None, asked)))
    names = _names(layout)
    # Separators at the ends of lines make nameless, empty columns, which a row need not have.
    filled = [
        at for row in [layout.header or [], *layout.rows] for at, cell in enumerate(row) if cell
    ]
    used = min(max(filled) + 1, len(names)) if layout.header else len(names)
    sheet = text_sheet(path, options, layout, names, least_fields=used)
    sheet.not_ids = dict.fromkeys(names[used:], "empty")
    sheet.warnings += _doubts(lines, layout, options)
    if not (layout.header or options.format or options.columns or options.tables):
        criteo.name_columns(sheet, layout.rows)
    typed = [_RECBOLE_NAME.fullmatch(name) for name in names]
    if typed and all(typed):
        sheet.names, sheet.all_ids = [match[1] for match in typed if match], True
        for match in filter(None, typed):
            sheet.list_separators[match[1]] = " " if match[3] else ""
            if match[2].lower() == "float":
                sheet.not_ids[match[1]] = "typed as float"
    return sheet


def _doubts(lines: list[str], layout: TextLayout, options: ReadOptions) -> Iterator[str]:
    if options.header is None and may_be_numbered_header([*layout.header_rows, *layout.rows]):
        yield (
            "The first row counts up, so it may be a header of numbers or a sample. It was read as "
            f"{'a header' if layout.header else 'a sample'}; give --header or --no-header."
        )
    chosen = options.format or options.delimiter is not None
    if not (chosen or layout.header or layout.delimiter) and first_words_stand_out(lines):
        yield (
            "Each line was read as one list of IDs, but the first words are unlike the rest. If "
            "they are users, give --format user-items; if they are labels, add --columns items; "
            "and if they are IDs like the rest, give --delimiter none."
        )


def _names(layout: TextLayout) -> list[str]:
    """Columns without a header are named by position. Repeated names get their positions too."""
    if not layout.width:
        raise InputError("the file is empty")
    if layout.header is None:
        return [str(position) for position in range(layout.width)]
    names = list(layout.header)
    missing = layout.width - len(names)
    if missing > 1:
        raise InputError(
            f"the header has {len(names)} fields and the rows have {layout.width}; "
            "check --delimiter, or give --no-header"
        )
    if missing:
        # R and pandas leave the index out of the header. A separator at each end is no index.
        trailing = not any(row[-1] for row in layout.rows if len(row) == layout.width)
        names = [*names, ""] if trailing else ["", *names]
    names[0] = names[0].removeprefix("#").strip()
    firsts = {name: position for position, name in reversed(list(enumerate(names)))}
    return [
        name if name and firsts[name] == position else f"{name or 'Unnamed'}: {position}"
        for position, name in enumerate(names)
    ]
