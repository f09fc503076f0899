"""The first values of a sheet's columns, from which their roles are guessed."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sim.tables import check_table_count
from sim.traces.formats.sheet import Sheet, first_batch
from sim.traces.prepare.columns import Text, flatten
from sim.traces.prepare.ids import BadCellError, IdParser
from ssdcache.arrays import Array

HEAD_SAMPLES = 1000
_NOTHING = np.zeros(0, np.int64)


class Head(NamedTuple):
    values: Array | Text = _NOTHING
    ids: Array = _NOTHING  # none if some value is no ID
    multi_hot: bool = False

    @property
    def distinct(self) -> int:
        return len(np.unique(self.ids))

    @property
    def counts_up(self) -> bool:
        return len(self.ids) > 2 and not self.multi_hot and bool((np.diff(self.ids) == 1).all())

    def lies_within(self, low: int, high: int) -> bool:
        return len(self.ids) > 0 and low <= self.ids.min() and self.ids.max() <= high


def read_heads(sheet: Sheet, names: list[str], separator: str | None = None) -> dict[str, Head]:
    check_table_count(len(names))
    columns = first_batch(sheet, names).columns if names else []
    heads = (_head(n, c[:HEAD_SAMPLES], separator) for n, c in zip(names, columns, strict=False))
    return {name: next(heads, Head()) for name in names}


def _head(name: str, column: Any, separator: str | None) -> Head:
    try:
        values = flatten(column).values
    except pa.ArrowNotImplementedError:
        return Head()
    parser = IdParser(name, separator=separator)
    try:
        return Head(values, parser.parse(column).ids, parser.multi_hot)
    except BadCellError:
        return Head(values)
