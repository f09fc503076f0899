"""From (table, ID) to the key that the cache takes."""

from collections.abc import Mapping

from numpy.typing import ArrayLike

from ssdcache.arrays import Array, as_integers
from ssdcache.checks import whole_number
from ssdcache.errors import InputError


class TableKeys:
    """Lays tables end to end, as FBGEMM does: a key is an ID plus the heights before its table.

    >>> TableKeys({"user": 1000, "item": 50}).keys("item", [0, 7]).tolist()
    [1000, 1007]
    """

    def __init__(self, heights: Mapping[str, int]) -> None:
        self._spans: dict[str, range] = {}
        start = 0
        for table, height in heights.items():
            stop = start + whole_number(f"the height of {table!r}", height, 1)
            self._spans[table] = range(start, stop)
            start = whole_number("the sum of the heights", stop, 1)

    def keys(self, table: str, ids: ArrayLike) -> Array:
        """The int64 keys of `ids`, each of which must be below its table's height."""
        if table not in self._spans:
            raise InputError(f"unknown table {table!r}; there are {', '.join(self._spans)}")
        span = self._spans[table]
        rows = as_integers("ids", ids)
        if rows.size and rows.max() >= len(span):
            raise InputError(f"ID {rows.max()} is outside {table!r}, which has {len(span)} rows")
        rows += span.start
        return rows
