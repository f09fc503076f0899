"""A pass over all the rows of a store."""

from collections.abc import Iterator

from ssdcache.arrays import Array
from ssdcache.store.shard import Shard


class Scan(Iterator[tuple[Array, Array]]):
    """It sees the rows as they were when it was made, whatever is written later."""

    def __init__(self, shards: list[Shard], piece_rows: int) -> None:
        self._cursors = [(shard, shard.cursor()) for shard in shards]
        self._piece_rows = piece_rows

    def __next__(self) -> tuple[Array, Array]:
        for shard, cursor in self._cursors:
            keys, rows = shard.scan(cursor, self._piece_rows)
            if len(keys):
                return keys, rows
        raise StopIteration

    def close(self) -> None:
        for shard, cursor in self._cursors:
            shard.release(cursor)
