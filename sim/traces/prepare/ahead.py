"""Overlaps the stages of reading a trace."""

from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")


def one_ahead(items: Iterable[_Item]) -> Generator[_Item, None, None]:
    """Draw each item on another thread while the one before it is being used."""
    source = iter(items)
    with ThreadPoolExecutor(1, "ssdcache-trace") as thread:
        upcoming = thread.submit(next, source, None)
        while (item := upcoming.result()) is not None:
            upcoming = thread.submit(next, source, None)
            yield item
