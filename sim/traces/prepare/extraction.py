"""Turns the chosen columns of each sheet into blocks of IDs, and learns the trace's tables."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from itertools import cycle
from typing import Any

from sim.options import ReadOptions
from sim.support.cores import one_ahead, spread
from sim.support.names import Names
from sim.support.units import listing
from sim.tables import TableSpec
from sim.traces.formats.files import errors_naming
from sim.traces.formats.sheet import Batch, Input, Sheet, batch_slices, read_named
from sim.traces.prepare import mlperf
from sim.traces.prepare.block import Block, Feature
from sim.traces.prepare.ids import BadCellError, IdParser, labels_of
from sim.traces.prepare.long_log import LongLog
from sim.traces.prepare.ordering import SortKeys
from sim.traces.prepare.selection import select, separator_of
from ssdcache.errors import InputError


class UnfitColumnsError(Exception):
    """Columns that were only guessed to hold IDs do not. The trace can be read without them."""

    def __init__(self, faults: Mapping[str, object]) -> None:
        super().__init__(faults := {name: str(error) for name, error in faults.items()})
        self.faults = {n: str(why).removeprefix(f"column {n!r}: ") for n, why in faults.items()}


class Extractor:
    """The first sheet settles the columns, and every later one must have them too."""

    def __init__(self, first: Sheet, options: ReadOptions, unfit: Mapping[str, str]) -> None:
        self._options = options
        # Without its readers, so that a worker can be sent it.
        self._first = replace(first, read=_unread, for_ranks=None)
        chosen = self.selection = select(first, options, unfit)
        self.sort_keys = SortKeys(chosen.order, options.date_format) if chosen.order else None
        self.parsers: dict[str, IdParser] = {}
        self.expanded = self._multi_hot = False
        self.warnings = first.warnings  # of the first file that has any
        self._log = LongLog(chosen.table, self._first, options) if chosen.table else None
        self._tables = [] if self._log else _declared_tables(chosen.features, first, options)
        self._model_order: dict[str, int] = {}
        if options.model:
            self._apply_model()

    @property
    def tables(self) -> list[TableSpec]:
        """A long log's are known only as far as it has been read."""
        return self._log.tables if self._log else self._tables

    @property
    def columns(self) -> list[str]:
        """Those that it reads."""
        chosen = self.selection
        own = {name for table in self._tables for name in table.features}
        features = [name for name in chosen.features if self._log or name in own]
        roles = [chosen.step, chosen.order, chosen.table]
        return list(dict.fromkeys([*features, *filter(None, roles)]))

    def shares(self, first: Input, most: int) -> "list[Extractor]":
        """Copies that each read some of the tables. A long log's all lie in one column."""
        if self._options.model:
            # Whether to expand depends on all the columns.
            trial = deepcopy(self)
            with errors_naming(first.name), closing(trial.blocks(first.open())) as blocks:
                next(blocks, None)
            self._multi_hot = trial._multi_hot
        shares = [deepcopy(self) for _ in range(min(most, len(self._tables)) or 1)]
        for at, share in enumerate(shares):
            share._tables = self._tables[at :: len(shares)]
        return shares

    def join(self, shares: "list[Extractor]") -> None:
        """Learn what they have met."""
        parsers = {name: parser for share in shares for name, parser in share.parsers.items()}
        order = [name for table in self._tables for name in table.features if name in parsers]
        self.parsers = {name: parsers[name] for name in order or parsers}
        self.warnings = shares[0].warnings
        self._log, self.expanded = shares[0]._log, any(share.expanded for share in shares)
        if self.expanded and len(shares) > 1 and any(share._multi_hot for share in shares):
            raise InputError(
                "the trace begins with one ID in each cell and later has lists, which --model "
                "cannot expand on a cluster"
            )

    def blocks(self, sheet: Sheet) -> Generator[Block, None, None]:
        names, self.warnings = self.columns, self.warnings or sheet.warnings
        samples = 0
        with read_named(sheet, names) as read, closing(one_ahead(read)) as batches:
            for size, columns in (batch for batch in batches if batch.samples):
                try:
                    yield from self._convert(size, dict(zip(names, columns, strict=True)))
                except BadCellError as error:
                    raise InputError(f"data row {samples + error.sample + 1:,}, {error}") from error
                samples += size

    def finish(self) -> None:
        """Some faults show only once a whole column has been read."""
        faults = {}
        for name, parser in self.parsers.items():
            try:
                parser.check_lists()
            except InputError as error:
                faults[name] = error
        self._raise_any(faults)

    def _convert(self, samples: int, columns: dict[str, Any]) -> Iterator[Block]:
        chosen = self.selection
        if self.sort_keys and chosen.order:
            self.sort_keys.add(columns[chosen.order], samples)
        steps = labels_of(chosen.step, columns[chosen.step], samples) if chosen.step else None
        if self._log:
            ids = columns[chosen.features[0]]
            features = self._log.split(columns[self._log.column], ids, samples, self._parser)
        else:
            features = self._features(columns, samples)
        block = Block(samples, features, steps)
        self._multi_hot |= any(parser.multi_hot for parser in self.parsers.values())
        if self._options.model and not self._multi_hot:
            self.expanded = True
            yield from _expand(block, self._model_order)
        else:
            yield block

    def _features(self, columns: dict[str, Any], samples: int) -> dict[str, Feature]:
        def parse(parser: IdParser) -> Feature | BadCellError:
            try:
                return parser.parse(columns[parser.column])
            except BadCellError as error:
                return error

        parsers = [self._parser(name, own.height) for own in self._tables for name in own.features]
        found = dict(zip(self.parsers, spread(parse, parsers, samples * len(parsers)), strict=True))
        self._raise_any({name: own for name, own in found.items() if isinstance(own, InputError)})
        return {name: own for name, own in found.items() if isinstance(own, Feature)}

    def _raise_any(self, faults: dict[str, InputError]) -> None:
        chosen = self.selection
        for name, error in faults.items():
            if name not in chosen.dispensable or len(faults) == len(chosen.features):
                if chosen.guessed and len(chosen.features) > 1:
                    error.args = (f"{error}; to leave the column out, choose with --columns",)
                raise error
        if faults:
            raise UnfitColumnsError(faults)

    def _parser(self, feature: str, height: int | None) -> IdParser:
        if feature not in self.parsers:
            options, sheet = self._options, self._first
            separator = separator_of(options)
            self.parsers[feature] = IdParser(
                feature,
                height=height,
                padding_id=options.padding_id,
                prunes=sheet.prunes or self._log is not None,
                drop_suffix=options.drop_suffix,
                separator=sheet.list_separators.get(feature) if separator is None else separator,
                hexadecimal=options.model is not None,
            )
        return self.parsers[feature]

    def _apply_model(self) -> None:
        options = self._options
        if len(self.tables) != len(mlperf.HEIGHTS) or options.tables or options.table_rows:
            raise InputError(
                f"--model {mlperf.NAME} sets the heights of {len(mlperf.HEIGHTS)} ID columns, so "
                f"it takes no --tables or --table-rows; {len(self.tables)} columns were chosen"
            )
        self._tables = [
            replace(spec, height=height, dim=mlperf.DIM)
            for spec, height in zip(self.tables, mlperf.HEIGHTS, strict=True)
        ]
        self._model_order = {spec.features[0]: at for at, spec in enumerate(self._tables)}


def _declared_tables(features: list[str], sheet: Sheet, options: ReadOptions) -> list[TableSpec]:
    """Those of `--tables`, or else the file's own and one for each other feature."""
    if options.tables:
        spelled = Names(sheet.names).match_all
        specs = [replace(s, features=tuple(spelled(s.features))) for s in options.tables.specs]
        if sorted(name for spec in specs for name in spec.features) != sorted(features):
            raise InputError(f"--tables must place each of these in one table: {listing(features)}")
        return specs
    chosen = set(features)
    specs = [
        replace(spec, features=own)
        for spec in sheet.tables
        if (own := tuple(name for name in spec.features if name in chosen))
    ]
    placed = {name for spec in specs for name in spec.features}
    specs += [
        TableSpec(name, (name,), sheet.heights.get(name), sheet.dims.get(name))
        for name in features
        if name not in placed
    ]
    heights = list(options.table_rows or ())
    if not heights:
        return specs
    if len(heights) not in (1, len(specs)):
        raise InputError(
            f"--table-rows has {len(heights)} heights for {len(specs)} tables "
            f"({listing(spec.name for spec in specs)}); give one for each, or one for all"
        )
    return [
        replace(spec, height=height) for spec, height in zip(specs, cycle(heights), strict=False)
    ]


def _unread(positions: list[int]) -> Generator[Batch, None, None]:
    yield from ()


def _expand(block: Block, tables: dict[str, int]) -> Iterator[Block]:
    for part in batch_slices(block.samples, sum(mlperf.MULTI_HOT_SIZES)):
        samples = part.stop - part.start
        features = {
            name: mlperf.expand(feature.part(part), samples, tables[name])
            for name, feature in block.features.items()
        }
        yield Block(samples, features, None if block.steps is None else block.steps[part])
