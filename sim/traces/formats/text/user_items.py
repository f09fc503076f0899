"""A user and then their items on each line, as the data sets of LightGCN and NGCF are written."""

from collections.abc import Generator
from pathlib import Path

import pyarrow.compute as pc

from sim.options import ReadOptions
from sim.support.units import counted
from sim.traces.formats.nested import as_numpy
from sim.traces.formats.sheet import Batch, Sheet
from sim.traces.formats.text.lines import head_lines
from sim.traces.formats.text.word_forms import ENOUGH_LINES
from sim.traces.formats.text.words import split_head, split_lines
from ssdcache.recorder import as_arrow


def open_sheet(path: Path, options: ReadOptions) -> Sheet:
    blanks = f',;:"{options.delimiter or ""}'
    titles, lines = split_head(head_lines(path, options.encoding), blanks)
    skipped = len(titles) if options.header is None else int(options.header)

    def read(positions: list[int]) -> Generator[Batch, None, None]:
        for words in split_lines(path, options.encoding, skipped, blanks):
            users = words.values.take(as_arrow(as_numpy(words.offsets)[:-1]))
            columns = users, pc.list_slice(words, 1)
            yield Batch(len(words), [columns[position] for position in positions])

    sheet = Sheet(names=["user", "items"], read=read, all_ids=True)
    sheet.notes.append("a user and then their items on each line")
    if skipped:
        sheet.notes.append(f"{counted(skipped, 'title row')} skipped")
    if not options.format and len(lines) < ENOUGH_LINES:
        sheet.warnings.append(
            "The first word of each line was taken for a user, on the evidence of only "
            f"{counted(len(lines), 'line')}. If it is an item like the rest, give --delimiter none."
        )
    return sheet
