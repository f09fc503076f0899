"""Notes and warnings about a trace's IDs, once they have all been read."""

from collections.abc import Iterator

from sim.options import ReadOptions
from sim.support.units import counted, listing, show_share
from sim.traces.prepare import mlperf
from sim.traces.prepare.extraction import Extractor

_MOST_COLUMNS_SHOWN = 8


def notes_on(extractor: Extractor, options: ReadOptions) -> Iterator[str]:
    parsers = extractor.parsers.values()
    for parser in parsers:
        if parser.lists:
            yield f"{counted(parser.lists, 'cell')} of {parser.column!r} split as lists"
        if (suffix := parser.suffix) and suffix.dropped:
            kept = suffix.example.rpartition(suffix.mark)[0]
            yield f"{suffix.example} in {parser.column!r} read as {kept}"
    folded = sorted((p for p in parsers if p.folded), key=lambda p: -p.folded / p.lookups)
    if folded and not options.model:
        shares = [f"{show_share(p.folded / p.lookups)} of {p.column!r}" for p in folded]
        yield (
            "lookups beyond their table's height were folded into it "
            f"({listing(shares, _MOST_COLUMNS_SHOWN)})"
        )
    if options.order_by:
        yield f"sorted by {extractor.selection.order!r}"


def warnings_on(extractor: Extractor, options: ReadOptions) -> Iterator[str]:
    parsers = extractor.parsers.values()
    yield from extractor.selection.warnings
    if extractor.expanded:
        yield (
            f"Synthetic: --model expanded each sample from 26 lookups to MLPerf's "
            f"{sum(mlperf.MULTI_HOT_SIZES)}. The added rows are a hash of the real ones."
        )
    pruned = []
    for parser in parsers:
        if parser.has_stray_text():
            yield (
                f"Column {parser.column!r} holds integers, but for "
                f"{counted(parser.others, 'cell')} read as "
                "other IDs. Check for a row of totals or units."
            )
        if padding := parser.likely_padding():
            yield (
                f"ID {padding[0]} is {show_share(padding[1])} of the lookups in {parser.column!r}. "
                f"If it is padding, drop it with --padding-id={padding[0]}."
            )
        elif parser.may_be_pruned():
            pruned.append(repr(parser.column))
        if (suffix := parser.suffix) and suffix.doubtful:
            yield (
                f"Column {parser.column!r} has words such as {suffix.example}, which were "
                f"{'cut short' if suffix.dropped else 'kept whole'}. Give --drop-suffix if their "
                "last part is a weight or a label, or --no-drop-suffix if it belongs to the ID."
            )
    if pruned:
        yield (
            f"The only negative ID in {listing(pruned, _MOST_COLUMNS_SHOWN)} is -1, and it was "
            "looked up like any other. If it stands for no lookup, drop it with --padding-id=-1."
        )
    if options.drop_suffix and not any(parser.suffix for parser in parsers):
        yield "--drop-suffix is not used: no column begins with IDs such as 5:0.25 or N3-1."
