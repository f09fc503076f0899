"""Streams the rows of delimited text, once its layout is known."""

from collections.abc import Generator
from pathlib import Path

from sim.options import ReadOptions
from sim.support.units import counted
from sim.traces.formats.sheet import BATCH_CELLS, Batch, Sheet
from sim.traces.formats.text.duck import MAX_LINE_BYTES, connect, literal, piped
from sim.traces.formats.text.sniffing import TextLayout
from ssdcache.errors import InputError

_DELIMITER_NAMES = {"\t": "tabs", " ": "spaces", ",": "commas", "": "nothing"}
# Neither appears in text. With the second as null, only a field that a short row lacks is NULL.
_NO_DELIMITER, _NULL = "\x1f", "\x1e"


def text_sheet(
    path: Path, options: ReadOptions, layout: TextLayout, names: list[str], *, least_fields: int = 0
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


def known_sheet(
    path: Path,
    options: ReadOptions,
    label: str,
    delimiter: str,
    names: list[str],
    not_ids: dict[str, str],
) -> Sheet:
    """A data set without a header, whose format says what each column holds."""
    layout = TextLayout(delimiter, 0, 0, None, [])
    sheet = text_sheet(path, options, layout, names)
    sheet.not_ids, sheet.all_ids = not_ids, True
    sheet.notes.insert(0, label)
    return sheet
