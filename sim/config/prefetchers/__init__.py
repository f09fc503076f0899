"""The registry of prefetchers. Each has a depth and may add rows, or a view of the future."""

import re
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

from ssdcache.checks import whole_number
from ssdcache.errors import InputError
from ssdcache.planner.policies import SIMULATED, WINDOW, PolicySpec

if TYPE_CHECKING:
    from sim.traces.trace import Trace
    from ssdcache.arrays import Array

MAX_DEPTH = 10**9


class Prefetcher(Protocol):
    """Pass one in `prefetch=` to benchmark it beside the built-in ones. Each run gets a copy.

    It may also have `predict(keys)`, which is called with each step's distinct keys as that step
    is prefetched, and returns more keys to fetch, the most wanted first.
    """

    name: str
    depth: int
    """How many steps are prefetched ahead of the one that computes."""


class Predictor(Protocol):
    unknown_keys: int

    def extras(self, step: int) -> tuple["Array", int]:
        """Rows to fetch, and the most to take of them. It is called for each step, in order."""


@dataclass(frozen=True)
class Kind:
    name: str  # if it predicts, also its module, which has `create(trace, prefetch) -> Predictor`
    meaning: str
    amount: str = ""  # what the number after its colon is called
    depth: int | None = None  # None if that number is the depth
    predicts: bool = False
    variant: tuple[str, PolicySpec] | None = None  # the policy that it needs, and runs as

    @property
    def form(self) -> str:
        return f"{self.name}:{self.amount}" if self.amount else self.name


PREFETCHERS = {
    kind.name: kind
    for kind in (
        Kind("none", "fetches them when the step starts, so the step waits", depth=0),
        Kind("lookahead", "fetches them N steps early, while earlier steps compute", "N"),
        Kind(
            "window",
            "is lookahead:1 that also keeps the rows which the next N steps use",
            "N",
            1,
            variant=("lru", WINDOW),
        ),
        Kind(
            "history",
            "sees no later batch, and guesses up to K rows a step from past ones",
            "K",
            0,
            predicts=True,
        ),
    )
}
_CUSTOM = Kind("custom", "a user's own", predicts=True)


@dataclass(frozen=True)
class Prefetch:
    name: str
    kind: Kind
    depth: int
    amount: int = 0
    custom: Any = field(default=None, compare=False)  # a `Prefetcher` with `predict`

    @property
    def only_looks_ahead(self) -> bool:
        return not (self.kind.predicts or self.kind.variant)

    def policy_spec(self, policy: str) -> PolicySpec:
        return self.kind.variant[1] if self.kind.variant else SIMULATED[policy]

    def refusal(self, policy: str) -> str | None:
        """Why it cannot run with that policy."""
        if self.kind.variant and policy != (base := self.kind.variant[0]):
            return f"{self.name} is a variant of {base}, and cannot run with {policy}"
        if self.kind.predicts and SIMULATED[policy].needs_future:
            return f"{policy} knows the future, so it cannot run with {self.name}, which guesses it"
        return None

    def predictor(self, trace: "Trace") -> Predictor | None:
        if not self.kind.predicts:
            return None
        made: Predictor = import_module(f"{__name__}.{self.kind.name}").create(trace, self)
        return made


def lookahead(depth: int) -> Prefetch:
    return Prefetch(f"lookahead:{depth}", PREFETCHERS["lookahead"], depth, depth)


def parse_prefetch(value: str | Prefetcher) -> Prefetch:
    if not isinstance(value, str):
        if not isinstance(getattr(value, "name", None), str):
            raise InputError(f"a prefetcher needs a `name` and a `depth`; {value!r} has no name")
        depth = whole_number(f"{value.name}'s depth", getattr(value, "depth", None), 0, MAX_DEPTH)
        if hasattr(value, "predict"):
            return Prefetch(value.name, _CUSTOM, depth, custom=value)
        return Prefetch(value.name, PREFETCHERS["lookahead"], depth, depth)
    match = re.fullmatch(r"(\w+)(?::([0-9]{1,9}))?", value.strip().lower())
    if match and (kind := PREFETCHERS.get(match[1])):
        amount = int(match[2] or (kind.depth is None))
        if kind.depth is None:
            return lookahead(amount)
        if amount if kind.amount else match[2] is None:
            return Prefetch(
                f"{kind.name}:{amount}" if amount else kind.name, kind, kind.depth, amount
            )
    forms = ", ".join(kind.form for kind in PREFETCHERS.values())
    raise InputError(f"--prefetch cannot be {value!r}; give one of {forms}")
