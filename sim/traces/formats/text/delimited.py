"""Delimited text: CSV, TSV, a bare list of IDs, and RecBole's files with their typed headers."""

import re
from pathlib import Path

from sim.options import ReadOptions
from sim.traces.formats.sheet import Sheet, guess_warning
from sim.traces.formats.text.data_sets import known_sheet
from sim.traces.formats.text.headers import may_be_numbered_header
from sim.traces.formats.text.lines import head_lines
from sim.traces.formats.text.sniffing import TextLayout, find_layout
from sim.traces.formats.text.streaming import text_sheet
from ssdcache.errors import InputError

_RECBOLE_NAME = re.compile(r"(.+):(token|float)(_seq)?", re.IGNORECASE)


def open_sheet(path: Path, options: ReadOptions) -> Sheet:
    asked = [*map(str, options.columns or ()), options.step_column or "", options.order_by or ""]
    asked += [options.table_column or "", options.id_column or ""]
    asked += options.tables.features if options.tables else []
    layout = find_layout(head_lines(path, options.encoding), options, list(filter(None, asked)))
    if known := known_sheet(path, options, layout):
        return known
    names = _names(layout)
    # Separators at the ends of lines make nameless, empty columns, which a row need not have.
    rows = [layout.header or [], *layout.rows]
    filled = [at for row in rows for at, cell in enumerate(row) if cell]
    used = min(max(filled, default=0) + 1, len(names)) if layout.header else len(names)
    sheet = text_sheet(path, options, layout, names, least_fields=used)
    sheet.not_ids = dict.fromkeys(names[used:], "empty")
    if options.header is None and may_be_numbered_header([*layout.header_rows, *layout.rows]):
        guess = (
            f"The first row counts up, and was read as a {'header' if layout.header else 'sample'}"
        )
        choices = {"--header": "if it numbers the columns", "--no-header": "if it is a sample"}
        sheet.warnings.append(guess_warning(guess, choices))
    typed = [_RECBOLE_NAME.fullmatch(name) for name in names]
    if typed and all(typed):
        sheet.names, sheet.all_ids = [match[1] for match in typed if match], True
        for match in filter(None, typed):
            sheet.list_separators[match[1]] = " " if match[3] else ""
            if match[2].lower() == "float":
                sheet.not_ids[match[1]] = "typed as float"
    return sheet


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
