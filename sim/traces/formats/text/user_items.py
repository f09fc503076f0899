"""A user and then their items on each line, as the data sets of LightGCN and NGCF are written."""

from collections.abc import Generator
from pathlib import Path

import pyarrow.compute as pc

from sim.options import ReadOptions
from sim.support.parsers import typed_separator
from sim.support.units import counted
from sim.traces.formats.nested import as_numpy
from sim.traces.formats.sheet import Batch, Sheet, guess_warning
from sim.traces.formats.text.lines import head_lines
from sim.traces.formats.text.words import filled, split_head, split_lines
from ssdcache.recorder import as_arrow


def open_sheet(path: Path, options: ReadOptions) -> Sheet:
    blanks = f',;:"{options.delimiter or ""}'
    head = head_lines(path, options.encoding)
    skipped = len(split_head(head, blanks)[0]) if options.header is None else int(options.header)

    def read(positions: list[int]) -> Generator[Batch, None, None]:
        for words in split_lines(path, options.encoding, skipped, blanks):
            users = words.values.take(as_arrow(as_numpy(words.offsets)[:-1]))
            columns = users, pc.list_slice(words, 1)
            yield Batch(len(words), [columns[position] for position in positions])

    sheet = Sheet(
        names=["user", "items"], read=read, all_ids=True, lines=filled(head, blanks)[skipped:]
    )
    sheet.notes.append("a user and then their items on each line")
    if skipped:
        sheet.notes.append(f"{counted(skipped, 'title row')} skipped")
    if not options.format:
        mark = typed_separator(max(" \t,;", key="".join(sheet.lines).count))
        choices = {
            "--format user-items": "to confirm it",
            "--format user-items --columns items": "if it is a label or a count",
            f"--delimiter none --list-separator {mark}": "if it is an item like the rest",
        }
        sheet.warnings.append(guess_warning("That each first word is a user is a guess", choices))
    return sheet
