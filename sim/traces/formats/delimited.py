"""Delimited text: CSV, TSV, a bare list of IDs, and RecBole's files with their typed headers."""

import re
from collections.abc import Generator
from pathlib import Path

from sim.traces.duck import MAX_LINE_BYTES, connect, literal, piped
from sim.traces.formats.layout import Layout, find_layout
from sim.traces.options import ReadOptions
from sim.traces.sheet import BATCH_CELLS, Batch, Sheet
from sim.traces.tables import read_tables_file
from sim.units import counted
from ssdcache.errors import InputError

_RECBOLE_NAME = re.compile(r"(.+):(token|float)(_seq)?", re.IGNORECASE)
_DELIMITER_NAMES = {"\t": "tabs", " ": "spaces", ",": "commas", "": "nothing"}
# Neither appears in text. With the second as null, only a field that a short row lacks is NULL.
_NO_DELIMITER, _NULL = "\x1f", "\x1e"


def open_sheet(path: Path, options: ReadOptions) -> Sheet:
    from sim.traces.formats import criteo, movielens

    asked = [*map(str, options.columns or ()), options.step_column or "", options.order_by or ""]
    if options.tables:
        asked += [name for spec in read_tables_file(options.tables) for name in spec.features]
    for known in (criteo, movielens):
        if not options.header and not options.format and known.fits(path, options):
            sheet: Sheet = known.open_sheet(path, options)
            return sheet
    layout = find_layout(path, options, list(filter(None, asked)))
    names = _names(layout)
    # Separators at the ends of lines make nameless, empty columns, which a row need not have.
    filled = [
        at for row in [layout.header or [], *layout.rows] for at, cell in enumerate(row) if cell
    ]
    used = min(max(filled) + 1, len(names)) if layout.header else len(names)
    sheet = text_sheet(path, options, layout, names, least_fields=used)
    sheet.not_ids = dict.fromkeys(names[used:], "empty")
    typed = [_RECBOLE_NAME.fullmatch(name) for name in names]
    if typed and all(typed):
        sheet.names, sheet.all_ids = [match[1] for match in typed if match], True
        for match in filter(None, typed):
            sheet.list_separators[match[1]] = " " if match[3] else ""
            if match[2].lower() == "float":
                sheet.not_ids[match[1]] = "typed as float"
    return sheet


def text_sheet(
    path: Path, options: ReadOptions, layout: Layout, names: list[str], *, least_fields: int = 0
) -> Sheet:
    """A row may lack its last fields only if it has `least_fields`. Empty rows are no samples."""
    fields = [f"c{position}" for position in range(len(names))]
    source = (
        f"auto_detect = false, header = false, skip = {layout.skipped_lines}, "
        f"columns = {dict.fromkeys(fields, 'VARCHAR')}, "
        f"delim = {literal(layout.delimiter or _NO_DELIMITER)}, quote = '\"', escape = '\"', "
        f"new_line = '\\n', nullstr = '{_NULL}', null_padding = true, parallel = false, "
        f"max_line_size = {MAX_LINE_BYTES}, buffer_size = {MAX_LINE_BYTES}"
    )
    required = least_fields or len(names)
    # The first test settles nearly every row, and spares joining its fields.
    joined = f"trim(concat({', '.join(fields)}), ' \t')"
    filled = f"CASE WHEN c0 > '!' THEN true ELSE {joined} <> '' END"
    if layout.header:
        # Files that were joined end to end repeat their header.
        same = (
            f"{field} = {literal(name)}"
            for field, name in zip(fields, layout.header[:8], strict=False)
        )
        filled += f" AND ({' AND '.join(same)}) IS NOT TRUE"

    def read(positions: list[int]) -> Generator[Batch, None, None]:
        chosen = ", ".join(fields[position] for position in positions)
        rows = 0
        with piped(path, options.encoding) as pipe, connect() as duck:
            query = (
                f"SELECT {fields[required - 1]}, {chosen} FROM read_csv({pipe}, "
                f"{source}) WHERE {filled}"
            )
            for batch in duck.sql(query).to_arrow_reader(BATCH_CELLS // max(len(positions), 16)):
                last, *columns = batch.columns
                if last.null_count:
                    row = rows + last.to_pylist().index(None) + 1
                    raise InputError(
                        f"data row {row:,} has fewer than {required} fields; look for a file "
                        "cut short or an unclosed quote, or check --delimiter"
                    )
                rows += batch.num_rows
                yield Batch(batch.num_rows, columns)

    delimiter = _DELIMITER_NAMES.get(layout.delimiter, repr(layout.delimiter))
    notes = [f"separated by {delimiter}" if layout.delimiter else "one column"]
    notes.append("a header" if layout.header else "no header")
    if layout.titles:
        notes.append(f"{counted(layout.titles, 'title row')} skipped")
    return Sheet(names=names, read=read, notes=notes)


def _names(layout: Layout) -> list[str]:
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
    return [
        name if name and name not in names[:position] else f"{name or 'Unnamed'}: {position}"
        for position, name in enumerate(names)
    ]
