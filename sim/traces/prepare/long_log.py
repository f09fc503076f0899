"""A long log: a line for each lookup, with a column that names its table."""

import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np

from sim.options import ReadOptions
from sim.support.names import Names
from sim.tables import TableSpec, check_table_count
from sim.traces.formats.sheet import Sheet
from sim.traces.prepare.block import Feature
from sim.traces.prepare.columns import Text, flatten, take
from sim.traces.prepare.ids import BadCellError, IdParser, labels_of
from ssdcache.arrays import Array
from ssdcache.errors import InputError


class LongLog:
    """Learns the tables as they appear, unless `--tables` declares them."""

    def __init__(self, column: str, sheet: Sheet, options: ReadOptions) -> None:
        self.column = column
        self.tables = options.tables.specs if options.tables else []
        self._sheet = sheet
        self._heights = options.table_rows or [0]
        self._declared = Names(options.tables.features) if options.tables else None
        self._features: dict[int, str] = {}  # by label
        self._spellings: dict[str, str] = {}

    def split(
        self,
        table_column: Any,
        id_column: Any,
        lines: int,
        parser_of: Callable[[str, int | None], IdParser],
    ) -> dict[str, Feature]:
        labels = labels_of(self.column, table_column, lines)
        order = np.argsort(labels, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
        written = flatten(table_column).values
        groups.sort(key=lambda own: own[0])
        names = [self._feature(int(labels[own[0]]), written, own[0]) for own in groups]
        if not self._declared:
            self.tables = self._tables_so_far()
        heights = {feature: spec.height for spec in self.tables for feature in spec.features}
        features = {}
        for name, own in zip(names, groups, strict=True):
            try:
                feature = parser_of(name, heights[name]).parse(take(id_column, own))
            except BadCellError as error:
                error.sample = int(own[error.sample])
                raise
            if name in features:
                raise InputError(f"table {name!r} is spelled in more than one way")
            features[name] = Feature(feature.ids, own[feature.each_sample()])
        return features

    def _feature(self, label: int, written: Array | Text, line: int) -> str:
        if label not in self._features:
            name = str(label)
            if isinstance(written, Text) and label < 0:
                name = written.cell(line).strip()
            if self._declared:
                if (found := self._declared.find(name)) is None:
                    raise BadCellError(line, "table", name, "is not in the --tables file")
                name = found
            if (first := self._spellings.setdefault(_folded(name), name)) != name:
                raise InputError(
                    f"the tables {first!r} and {name!r} look like one; spell it one way"
                )
            check_table_count(len(self._features) + 1)
            self._features[label] = name
        return self._features[label]

    def _tables_so_far(self) -> list[TableSpec]:
        """Numbered tables go in their numbers' order, and named ones by first appearance."""
        heights, tables = self._heights, []
        labels = sorted(self._features, key=lambda label: label if label >= 0 else 2**63)
        for place, label in enumerate(labels):
            name, number = self._features[label], label if label >= 0 else place
            if len(heights) > 1 and number >= len(heights):
                raise InputError(f"--table-rows has no height for table {name!r}; see --tables")
            height = heights[number if len(heights) > 1 else 0] or self._sheet.heights.get(name)
            tables.append(TableSpec(name, (name,), height, self._sheet.dims.get(name)))
        return tables


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")
