"""Turns the chosen columns of each sheet into blocks of IDs, and learns the trace's tables."""

import unicodedata
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from sim.support.names import find_name, match_all, unknown_name
from sim.support.units import listing
from sim.traces.formats.sheet import Batch, Sheet, batch_slices
from sim.traces.options import ReadOptions
from sim.traces.prepare import mlperf
from sim.traces.prepare.ahead import one_ahead
from sim.traces.prepare.block import Block, Feature
from sim.traces.prepare.columns import Text, flatten, take
from sim.traces.prepare.ids import BadCellError, IdParser
from sim.traces.prepare.ordering import SortKeys
from sim.traces.prepare.selection import select
from sim.traces.tables import MAX_HEIGHT, MAX_TABLES, TableSpec, read_tables_file
from ssdcache.arrays import Array
from ssdcache.checks import whole_number
from ssdcache.errors import InputError


class Extractor:
    """The first sheet settles the columns, and every later one must have them too."""

    def __init__(self, first: Sheet, options: ReadOptions) -> None:
        self._options = options
        self._first = first
        from_file = read_tables_file(options.tables) if options.tables else None
        wanted = options.columns or [name for spec in from_file or () for name in spec.features]
        self.selection = select(first, options, wanted)
        self.sort_keys = None
        if self.selection.order:
            self.sort_keys = SortKeys(self.selection.order, options.date_format)
        self.parsers: dict[str, IdParser] = {}
        self.expanded = False
        self._declared = from_file is not None
        self._log_names: dict[int, str] = {}
        self._spellings: dict[str, str] = {}
        if self.selection.table:
            self.tables = from_file or []
        elif from_file:
            self.tables = self._with_columns(from_file)
        else:
            self.tables = _declared_tables(self.selection.features, first, options)
        if options.model:
            self._apply_model()

    def blocks(self, sheet: Sheet) -> Generator[Block, None, None]:
        chosen = self.selection
        roles = [chosen.step, chosen.order, chosen.table]
        names = list(dict.fromkeys([*chosen.features, *filter(None, roles)]))
        positions = []
        for name in names:
            if (found := find_name(sheet.names, name)) is None:
                raise unknown_name(name, sheet.names)
            positions.append(sheet.names.index(found))
        samples = 0
        with closing(sheet.read(positions)) as read, closing(one_ahead(read)) as batches:
            for batch in batches:
                try:
                    if batch.samples:
                        yield from self._convert(
                            batch, dict(zip(names, batch.columns, strict=True))
                        )
                except BadCellError as error:
                    raise InputError(f"data row {samples + error.sample + 1:,}, {error}") from error
                samples += batch.samples

    def _convert(self, batch: Batch, columns: dict[str, Any]) -> Iterator[Block]:
        chosen = self.selection
        if self.sort_keys and chosen.order:
            self.sort_keys.add(columns[chosen.order], batch.samples)
        steps = _labels(chosen.step, columns[chosen.step], batch.samples) if chosen.step else None
        if chosen.table:
            features = self._split_log(
                columns[chosen.table], columns[chosen.features[0]], batch.samples
            )
        else:
            features = {name: self._parser(name).parse(columns[name]) for name in chosen.features}
        block = Block(batch.samples, features, steps)
        if self._options.model and not any(parser.multi_hot for parser in self.parsers.values()):
            self.expanded = True
            yield from _expand(block)
        else:
            yield block

    def _parser(self, feature: str) -> IdParser:
        if feature not in self.parsers:
            options, sheet = self._options, self._first
            height = next((spec.height for spec in self.tables if feature in spec.features), None)
            separator = options.list_separator
            self.parsers[feature] = IdParser(
                feature,
                height=height,
                padding_id=options.padding_id or sheet.pruned_id,
                separator=sheet.list_separators.get(feature) if separator is None else separator,
                hexadecimal=options.model is not None,
            )
        return self.parsers[feature]

    def _split_log(self, table_column: Any, id_column: Any, samples: int) -> dict[str, Feature]:
        labels = _labels(self.selection.table or "", table_column, samples)
        order = np.argsort(labels, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
        written = flatten(table_column).values
        groups.sort(key=lambda lines: lines[0])
        names = [self._log_feature(int(labels[lines[0]]), written, lines[0]) for lines in groups]
        if not self._declared:
            self._declare_log_tables()
        features = {}
        for name, lines in zip(names, groups, strict=True):
            try:
                feature = self._parser(name).parse(take(id_column, lines))
            except BadCellError as error:
                error.sample = int(lines[error.sample])
                raise
            if name in features:
                raise InputError(f"table {name!r} is spelled in more than one way")
            features[name] = Feature(feature.ids, lines[feature.each_sample()])
        return features

    def _log_feature(self, label: int, written: Array | Text, line: int) -> str:
        if label not in self._log_names:
            name = (
                written.cell(line).strip()
                if isinstance(written, Text) and label < 0
                else str(label)
            )
            if self._declared:
                known = [feature for spec in self.tables for feature in spec.features]
                if (found := find_name(known, name)) is None:
                    raise BadCellError(line, "table", name, "is not in the --tables file")
                name = found
            if self._spellings.setdefault(_folded(name), name) != name:
                first = self._spellings[_folded(name)]
                raise InputError(
                    f"the tables {first!r} and {name!r} look like one; spell it one way"
                )
            if len(self._log_names) == MAX_TABLES:
                raise InputError(f"a trace may have at most {MAX_TABLES:,} tables")
            self._log_names[label] = name
        return self._log_names[label]

    def _declare_log_tables(self) -> None:
        """Numbered tables go in their numbers' order, and named ones by first appearance."""
        labels = sorted(self._log_names, key=lambda label: label if label >= 0 else 2**63)
        heights = list(self._options.table_rows or [0])
        self.tables = []
        for place, label in enumerate(labels):
            name, number = self._log_names[label], label if label >= 0 else place
            if len(heights) > 1 and number >= len(heights):
                raise InputError(f"--table-rows has no height for table {name!r}; see --tables")
            height = heights[number if len(heights) > 1 else 0] or self._first.heights.get(name)
            self.tables.append(TableSpec(name, (name,), height, self._first.dims.get(name)))

    def _with_columns(self, specs: list[TableSpec]) -> list[TableSpec]:
        """Spell the features as the sheet does, and check that they are the chosen columns."""
        chosen = self.selection.features
        specs = [
            replace(spec, features=tuple(match_all(self._first.names, spec.features)))
            for spec in specs
        ]
        listed = [feature for spec in specs for feature in spec.features]
        if sorted(listed) != sorted(chosen):
            raise InputError(f"--tables must place each of these in one table: {listing(chosen)}")
        return specs

    def _apply_model(self) -> None:
        if len(self.tables) != len(mlperf.HEIGHTS) or self._declared or self._options.table_rows:
            raise InputError(
                f"--model {mlperf.NAME} sets the heights of {len(mlperf.HEIGHTS)} ID "
                "columns, so it "
                f"takes no --tables or --table-rows; {len(self.tables)} columns were chosen"
            )
        self.tables = [
            replace(spec, height=height, dim=mlperf.DIM)
            for spec, height in zip(self.tables, mlperf.HEIGHTS, strict=True)
        ]


def _declared_tables(features: list[str], sheet: Sheet, options: ReadOptions) -> list[TableSpec]:
    """A table for each feature, with the heights of `--table-rows` or those that the file gives."""
    if len(features) > MAX_TABLES:
        raise InputError(f"a trace may have at most {MAX_TABLES:,} tables")
    specs = [
        TableSpec(name, (name,), sheet.heights.get(name), sheet.dims.get(name)) for name in features
    ]
    heights = list(options.table_rows or ())
    if not heights:
        return specs
    if len(heights) not in (1, len(specs)):
        raise InputError(
            f"--table-rows has {len(heights)} heights for {len(specs)} tables "
            f"({listing(features)}); give one for each, or one for all"
        )
    return [
        replace(spec, height=whole_number("--table-rows", height, 1, MAX_HEIGHT))
        for spec, height in zip(specs, heights * len(specs), strict=False)
    ]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def _labels(name: str, column: Any, samples: int) -> Array:
    """One int64 for each sample, equal where the cells are. Times count as their ticks."""
    values, sample_of, _ = flatten(column)
    if not isinstance(values, Text) and values.dtype.kind in "Mm":
        feature = Feature(values.view(np.int64), sample_of)
    else:
        feature = IdParser(name, separator="").parse(column)
    if feature.sample_of is not None:
        wrong = np.bincount(feature.sample_of, minlength=samples) != 1
        if wrong.any():
            raise BadCellError(int(wrong.argmax()), name, "", "is not one value, as it must be")
    return feature.ids


def _expand(block: Block) -> Iterator[Block]:
    for part in batch_slices(block.samples, sum(mlperf.MULTI_HOT_SIZES)):
        samples = part.stop - part.start
        features = {
            name: mlperf.expand(feature.part(part), samples, table)
            for table, (name, feature) in enumerate(block.features.items())
        }
        yield Block(samples, features, None if block.steps is None else block.steps[part])
