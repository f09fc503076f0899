"""Streams the rows of delimited text, once its layout is known."""

import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

from sim.options import ReadOptions
from sim.support.parsers import typed_separator
from sim.support.units import counted
from sim.traces.formats.sheet import BATCH_CELLS, Batch, Sheet
from sim.traces.formats.text.duck import connect, literal, piped
from sim.traces.formats.text.lines import MAX_LINE_BYTES
from sim.traces.formats.text.sniffing import TextLayout
from ssdcache.errors import InputError

_DELIMITER_NAMES = {"\t": "tabs", " ": "spaces", ",": "commas", "": "nothing"}
# Neither appears in text. With the second as null, only a field that a short row lacks is NULL.
_NO_DELIMITER, _NULL = "\x1f", "\x1e"
# A last row of these is added. DuckDB silently drops all that follows an unclosed quote.
_END = "\x1d"
_LONG_ROW = re.compile(r"Line: (\d+).*Expected Number of Columns: (\d+)")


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
    is_sample = _is_sample(layout, fields, required)
    readings = _other_readings(layout)
    advice = "".join(f"; give {flags} {when}" for flags, when in readings.items())
    ending = f"\n{layout.delimiter.join([_END] * len(names))}\n"

    def read(positions: list[int]) -> Generator[Batch, None, None]:
        chosen = ", ".join(fields[position] for position in positions)
        rows, ended, text = 0, False, piped(path, options.encoding, ending)
        with _long_rows_explained(advice), text as pipe, connect() as duck:
            table = f"read_csv({pipe}, {source})"
            query = f"SELECT {fields[required - 1]}, {chosen} FROM {table} WHERE {is_sample}"
            for batch in duck.sql(query).to_arrow_reader(BATCH_CELLS // max(len(positions), 16)):
                last, *columns = batch.columns
                if last.null_count:
                    row = rows + last.to_pylist().index(None) + 1
                    raise InputError(
                        f"data row {row:,} has fewer than {required} fields; look for a file "
                        f"cut short or an unclosed quote, or check --delimiter{advice}"
                    )
                ended = last[-1].as_py() == _END
                samples = batch.num_rows - ended
                rows += samples
                yield Batch(samples, [column[:samples] for column in columns])
        if not ended:
            raise InputError(f"a quote is never closed; look near data row {rows:,}")

    delimiter = _DELIMITER_NAMES.get(layout.delimiter, repr(layout.delimiter))
    notes = [f"separated by {delimiter}" if layout.delimiter else "one column"]
    headers = "no header", "a header", "a header of several rows"
    notes.append(headers[min(len(layout.header_rows), 2)])
    if layout.titles:
        notes.append(f"{counted(layout.titles, 'title row')} skipped")
    sheet = Sheet(names=names, read=read, notes=notes, lines=layout.lines)
    sheet.headless, sheet.other_readings = not layout.header, readings
    return sheet


def _is_sample(layout: TextLayout, fields: list[str], required: int) -> str:
    """As SQL. In each CASE a cheap test settles nearly every row."""
    filled = f"trim(concat({', '.join(fields)}), ' \t') <> ''"
    no_sample = "true" if layout.has_comments else f"{fields[required - 1]} IS NULL"
    comment = f"starts_with(c0, '# ') AND {no_sample}"
    tests = [f"CASE WHEN c0 > '$' THEN true ELSE {filled} AND NOT ({comment}) END"]
    first = layout.rows[0] if layout.rows else []
    for header in layout.header_rows:
        # Files that were joined end to end repeat their header. Only over numbers is its spelling
        # loose: in a table of words, the same in another letter case could be a sample.
        columns = zip(fields, header, first, strict=False)
        numbers = next((at for at, name, cell in columns if name >= ":" and cell.isdigit()), None)
        form = "lower(trim({}, ' \ufeff'))" if numbers else "{}"
        cells = zip(fields, map(literal, header[:8]), strict=False)
        same = " AND ".join(f"{form.format(at)} = {form.format(name)}" for at, name in cells)
        has_number = f"{numbers} >= '0' AND {numbers} < ':'" if numbers else "false"
        tests.append(f"CASE WHEN {has_number} THEN true ELSE ({same}) IS NOT TRUE END")
    return " AND ".join(tests)


def _other_readings(layout: TextLayout) -> dict[str, str]:
    if layout.header or layout.delimiter not in ("", *" \t,;\uff0c"):
        return {}
    users = {"--format user-items": "if each line is a user and then their items"}
    if not layout.delimiter:
        return users | {"--format user-items --columns items": "if a label or a count comes first"}
    lists = f"--delimiter none --list-separator {typed_separator(layout.delimiter)}"
    return {lists: "if each line is one list of IDs"} | users


@contextmanager
def _long_rows_explained(advice: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if not (found := _LONG_ROW.search(str(error))):
            raise
        raise InputError(
            f"line {found[1]} has more than the {found[2]} fields of the other lines; look for a "
            f"separator in a cell without quotes, or check --delimiter{advice}"
        ) from error
