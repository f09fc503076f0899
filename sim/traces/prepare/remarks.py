"""Notes and warnings about a trace's IDs, once they have all been read."""

from collections import Counter
from collections.abc import Iterator

from sim.options import ReadOptions
from sim.support.parsers import typed_separator
from sim.support.units import counted, listing, show_share
from sim.traces.formats.sheet import Sheet, guess_warning
from sim.traces.prepare import mlperf
from sim.traces.prepare.column_names import promises_ids, promises_lists
from sim.traces.prepare.extraction import Extractor

_MOST_COLUMNS_SHOWN = 8


def notes_on(extractor: Extractor, options: ReadOptions) -> Iterator[str]:
    parsers = extractor.parsers.values()
    for parser in parsers:
        if lists := parser.met["lists"]:
            yield f"{counted(lists, 'cell')} of {parser.column!r} split as lists"
        if (suffix := parser.suffix) and suffix.dropped:
            kept = suffix.example.rpartition(suffix.mark)[0]
            yield f"{suffix.example} in {parser.column!r} read as {kept}"
    folded = {p.column: p.met["folded"] / p.lookups for p in parsers if p.met["folded"]}
    if folded and not options.model:
        shares = (f"{show_share(part)} of {name!r}" for name, part in Counter(folded).most_common())
        shown = listing(shares, _MOST_COLUMNS_SHOWN)
        yield f"lookups beyond their table's height were folded into it ({shown})"
    if extractor.expanded:
        yield f"synthetic: expanded from 26 lookups a sample to {sum(mlperf.MULTI_HOT_SIZES)}"
    if options.order_by:
        yield f"sorted by {extractor.selection.order!r}"


def warnings_on(extractor: Extractor, sheet: Sheet, options: ReadOptions) -> Iterator[str]:
    parsers = list(extractor.parsers.values())
    yield from extractor.warnings
    yield from extractor.selection.warnings
    if options.list_separator is None:
        yield from _of_lists(extractor, sheet, options)
    for parser in parsers:
        if parser.has_stray_text():
            cells = f"{counted(parser.met['texts'], 'cell')} of {parser.column!r}"
            yield f"Among integers, {cells} read as text IDs. Remove any row of totals or units."
    if padded := next((p for p in parsers if p.likely_padding() is not None), None):
        padding = padded.likely_padding()
        guess = f"ID {padding} in {padded.column!r} was looked up, though it looks like padding"
        choices = {
            f"--padding-id={padding}": "if it is no lookup",
            "--padding-id=NA": "if it is one",
        }
        yield guess_warning(guess, choices)
    suffixes = [(parser.column, parser.suffix) for parser in parsers if parser.suffix]
    for column, suffix in [each for each in suffixes if each[1].guessed][:1]:
        fate = "cut short" if suffix.dropped else "kept whole"
        choices = {
            "--drop-suffix": "if their last part is a weight or a label",
            "--no-drop-suffix": "if it belongs to the ID",
        }
        yield guess_warning(f"Words such as {suffix.example} in {column!r} were {fate}", choices)
    if options.drop_suffix and not suffixes:
        yield "--drop-suffix is not used: no column begins with IDs such as 5:0.25 or N3-1."


def _of_lists(extractor: Extractor, sheet: Sheet, options: ReadOptions) -> Iterator[str]:
    """Brackets say that a cell is a list. A column's name may say that it is, or that it is not."""
    parsers, chosen = extractor.parsers.values(), extractor.selection
    split, whole = {}, {}
    for parser in parsers:
        name, cell = chosen.features[0] if chosen.table else parser.column, parser.split_cell
        of_lists = promises_lists(name) or name.lower() == "ids"
        of_ids = promises_ids(name) or name.lower() == "id"
        # As in set([1, 2]), brackets within a cell show that it is no plain list.
        said = cell[:1] in ("[({" if of_ids else "[") or (of_lists and "[" not in cell)
        if not said and options.delimiter != "":
            split[name] = cell
        elif parser.whole_cell and (of_lists or not of_ids):
            whole[name] = parser.whole_cell
    as_it_is = "--list-separator " + ("auto" if any(p.met["lists"] for p in parsers) else "none")
    if split:
        name, cell = next(iter(split.items()))
        lines = sheet.other_readings if len(sheet.names) == 1 and " " in cell else {}
        others = lines or {"--list-separator none": "if each cell is one ID"}
        guess = f"That cells such as {cell[:40]!r} in column {name!r} are lists of IDs is a guess"
        yield guess_warning(guess, {as_it_is: "to confirm it"} | others)
    if whole:
        name, (mark, cell) = next(iter(whole.items()))
        lists = {f"--list-separator {typed_separator(mark)}": "if they are lists"}
        guess = f"That cells such as {cell[:40]!r} in column {name!r} are one ID each is a guess"
        yield guess_warning(guess, lists | {as_it_is: "if they are not"})
