"""Prefetch policies. Each gives a depth and, optionally, extra rows or a view of the future."""

import re
from dataclasses import dataclass, field
from typing import Any, Protocol

from ssdcache.checks import whole_number
from ssdcache.errors import InputError

_FORMS = "none, lookahead:N, window:N or history:K"
_SPELLING = re.compile(r"(none|lookahead|window|history)(?::([0-9]{1,9}))?")
MAX_DEPTH = 10**9


class Prefetcher(Protocol):
    """Pass one in `prefetch=` to benchmark it beside the built-in ones. Each run gets a copy.

    It may also have `predict(keys)`, which is called with each step's distinct keys as that step
    is prefetched, and returns more keys to fetch, the most wanted first.
    """

    name: str
    depth: int
    """How many steps are prefetched ahead of the one that computes."""


@dataclass(frozen=True)
class Prefetch:
    name: str
    depth: int
    window: int = 0
    history_rows: int = 0
    custom: Any = field(default=None, compare=False)  # a `Prefetcher` with `predict`

    @property
    def predicts(self) -> bool:
        return bool(self.history_rows or self.custom)


def parse_prefetch(value: str | Prefetcher) -> Prefetch:
    if not isinstance(value, str):
        if not isinstance(getattr(value, "name", None), str):
            raise InputError(f"a prefetcher needs a `name` and a `depth`; {value!r} has no name")
        depth = whole_number(f"{value.name}'s depth", getattr(value, "depth", None), 0, MAX_DEPTH)
        return Prefetch(value.name, depth, custom=value if hasattr(value, "predict") else None)
    match = _SPELLING.fullmatch(value.strip().lower())
    kind, number = (match[1], match[2]) if match else (None, None)
    if kind == "none" and number is None:
        return Prefetch("none", 0)
    if kind == "lookahead":
        return Prefetch(f"lookahead:{int(number or 1)}", int(number or 1))
    if kind == "window" and number and int(number):
        return Prefetch(f"window:{int(number)}", 1, window=int(number))
    if kind == "history" and number and int(number):
        return Prefetch(f"history:{int(number)}", 0, history_rows=int(number))
    raise InputError(f"--prefetch cannot be {value!r}; give {_FORMS}")
