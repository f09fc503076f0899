"""`--order-by`: sorts samples by a column of numbers or times. Equal ones keep their order."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from sim.support.scratch import Spool
from sim.traces.formats.sheet import batch_slices
from sim.traces.formats.text.duck import connect, literal
from sim.traces.prepare.block import Block, Feature
from sim.traces.prepare.columns import Text, flatten
from sim.traces.prepare.ids import BadCellError
from ssdcache.arrays import Array
from ssdcache.errors import InputError

_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_CALENDARS = {
    "year first": ["%Y/%m/%d", "%Y.%m.%d"],
    "month first": [f"%m{mark}%d{mark}{year}" for year in ("%y", "%Y") for mark in "/-"],
    "day first": [f"%d{mark}%m{mark}{year}" for year in ("%y", "%Y") for mark in "/-."],
    "month names": ["%d-%b-%y", "%d-%b-%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"],
}


class SortKeys:
    """Reads the column every way that fits. The whole column decides, or shows it ambiguous."""

    def __init__(self, column: str, date_format: str | None) -> None:
        self._column = column
        self._parts: defaultdict[str, list[Array]] = defaultdict(list)
        self._readings = _readings(date_format)

    def add(self, column: Any, samples: int) -> None:
        values, sample_of, nested = flatten(column)
        if nested:
            raise InputError(f"--order-by needs one value a sample, and {self._column!r} has lists")
        filled = np.isin(np.arange(samples), sample_of) if sample_of is not None else None
        if filled is None and not isinstance(values, Text):
            filled = values == values
        if filled is not None and not filled.all():
            raise BadCellError(int(filled.argmin()), self._column, "", "cannot be sorted")
        if isinstance(values, Text):
            self._add_text(values)
        else:
            self._parts["typed"].append(values)

    def order(self) -> Array:
        if "typed" in self._parts and len(self._parts) > 1:
            raise InputError(f"column {self._column!r} is text in some files and not in others")
        orders = {
            name: np.argsort(np.concatenate(parts), kind="stable")
            for name, parts in self._parts.items()
        }
        if len(orders.keys() & {"month first", "day first"}) == 2 and not np.array_equal(
            orders["month first"], orders["day first"]
        ):
            raise InputError(
                f"the dates in {self._column!r} may have the month or the day first; "
                "say which, as in --date-format '%d/%m/%Y %H:%M'"
            )
        return next(iter(orders.values()), np.zeros(0, np.int64))

    def _add_text(self, text: Text) -> None:
        cells, furthest = text.to_arrow(pa.large_string()), 0
        with connect() as duck:
            duck.register("cells", pa.Table.from_arrays([cells], ["cell"]))
            for name, expression in list(self._readings.items()):
                # Trying the first cell alone spares most readings a slow failure on all the rest.
                for limit in (1, len(cells)):
                    rows = f"SELECT trim(cell) AS x FROM cells LIMIT {limit}"
                    query = f"SELECT {expression} FROM ({rows})"
                    keys = duck.sql(query).to_arrow_table().column(0).combine_chunks()
                    if keys.null_count:
                        furthest = max(furthest, keys.to_pylist().index(None))
                        del self._readings[name]
                        self._parts.pop(name, None)
                        break
                else:
                    self._parts[name].append(np.from_dlpack(keys))
        if not self._readings:
            problem = "is not a number or a time like the rest; see --date-format"
            raise BadCellError(furthest, self._column, text.cell(furthest), problem)


def _readings(date_format: str | None) -> dict[str, str]:
    """SQL for each way to read a cell `x`, which gives NULL where it does not fit."""

    def times(formats: list[str]) -> str:
        return f"epoch_us(try_strptime(x, [{', '.join(map(literal, formats))}]))"

    if date_format:
        return {"given": times([date_format])}
    return {
        "integers": "CASE WHEN regexp_full_match(x, '-?[0-9]+') THEN TRY_CAST(x AS BIGINT) END",
        "numbers": "nullif(TRY_CAST(x AS DOUBLE), 'nan')",
        "iso": "CASE WHEN x ~ '[0-9]{4}-.*' THEN epoch_us(TRY_CAST(x AS TIMESTAMPTZ)) END",
        **{
            name: times([day + clock for day in days for clock in _CLOCKS])
            for name, days in _CALENDARS.items()
        },
    }


def sort_blocks(blocks: Iterable[Block], keys: SortKeys) -> Iterator[Block]:
    """`keys` fills as `blocks` is drawn. The IDs wait in temporary files; the keys, in memory.

    It draws them all before it returns: on a later stage's thread, Ctrl-C could not stop that.
    """
    spools: defaultdict[str, tuple[Spool, Spool]] = defaultdict(
        lambda: (Spool(np.int64), Spool(np.int64))
    )
    labels, samples = Spool(np.int64), 0
    for block in blocks:
        for name, feature in block.features.items():
            spools[name][0].append(feature.ids)
            spools[name][1].append(samples + feature.each_sample())
        if block.steps is not None:
            labels.append(block.steps)
        samples += block.samples
    order = keys.order()
    place = np.empty_like(order)
    place[order] = np.arange(samples)
    features = {
        name: _sorted(ids.finish(), place[sample_of.finish()])
        for name, (ids, sample_of) in spools.items()
    }
    steps = labels.finish()
    lookups = sum(len(feature.ids) for feature in features.values())

    def block_of(part: slice) -> Block:
        cut = {name: feature.part(part) for name, feature in features.items()}
        return Block(part.stop - part.start, cut, steps[order[part]] if len(steps) else None)

    return map(block_of, batch_slices(samples, lookups / max(samples, 1)))


def _sorted(ids: Array, sample_of: Array) -> Feature:
    order = np.argsort(sample_of, kind="stable")
    arrays = []
    for values in (ids, sample_of):
        spool = Spool(np.int64)
        spool.append(values[order])
        arrays.append(spool.finish())
    return Feature(*arrays)
