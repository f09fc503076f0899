"""The registry of prefetchers. Each has a depth and may add rows, or a view of coming steps."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ssdcache.checks import whole_number
from ssdcache.errors import InputError
from ssdcache.planner.policies import TTL, PolicySpec
from ssdcache.planner.spelling import Parameter, UsersFile, joined, split, users_create

if TYPE_CHECKING:
    from ssdcache.arrays import Array

MAX_DEPTH = 10**9


class Prefetcher(Protocol):
    """Pass one as `prefetch=`, in place of a built-in one. Each cache gets a copy.

    It may also have these methods, which are called in turn with each step's distinct keys, as that
    step is prefetched:

        observe(keys, hits)     `hits` says which of them L1 had
        keep(keys) -> keys      those that eviction is to spare from now on, the most wanted first
        predict(keys) -> keys   more to fetch, the most wanted first
    """

    name: str
    depth: int
    """How many steps are prefetched ahead of the one that computes."""


class Seen(NamedTuple):
    """A step that has just been planned, and what a predictor may do about it."""

    rows: "Array"
    misses: "Array"  # as positions in `rows`
    keys: "Array"  # by row
    rows_of: Callable[["Array"], "Array"]  # without repeats, and without keys that cannot be had
    keep: Callable[["Array"], None]


class Predictor(Protocol):
    def extras(self, step: Seen) -> tuple["Array", int]:
        """Rows to fetch, and the most to take of them. It is called for each step, in order."""


@dataclass(frozen=True)
class Kind:
    name: str  # if it predicts, also its module, which has `create(prefetch) -> Predictor`
    meaning: str
    amount: str = ""  # what the number after its colon is called
    parameters: Mapping[str, Parameter] = field(default_factory=dict, compare=False)
    predicts: bool = False
    policy: str = "fbgemm"  # where none is given
    software: str = ""  # that has it with that policy, beside this library

    @property
    def form(self) -> str:
        return f"{self.name}:{self.amount}" if self.amount else self.name


def _steps(default: int | None, least: int) -> Parameter:
    return Parameter(default=default, least=least, most=MAX_DEPTH)


PREFETCHERS = {
    kind.name: kind
    for kind in (
        Kind("none", "fetches them when the step starts, so the step waits"),
        Kind(
            "lookahead",
            "fetches them N steps early, while earlier steps compute",
            "N",
            {"": _steps(1, 0)},
        ),
        Kind(
            "window",
            "is lookahead:1 that also keeps the rows which the next N steps use",
            "N",
            {"": _steps(None, 1), "lookahead": _steps(1, 0)},
            policy="lru",
        ),
        Kind("scratchpipe", "is ScratchPipe: window:3:lookahead=3", policy="lru"),
        Kind(
            "bagpipe",
            "is BagPipe: it holds the rows of L steps, and no others",
            "L",
            {"": _steps(200, 1)},
            policy=TTL.name,
            software="BagPipe",
        ),
        Kind(
            "history",
            "sees no later batch, and guesses up to K rows a step from past ones",
            "K",
            {"": _steps(None, 1), "lookahead": _steps(0, 0)},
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
    view: int = 0  # the steps after the one being fetched that eviction sees
    custom: Any = field(default=None, compare=False)  # a `Prefetcher` that has methods, or its file
    guides: bool = False  # that prefetcher has `keep`
    spelled: bool = True  # its name is a way to ask for it, as that of a user's object is not

    @property
    def steps_ahead(self) -> int:
        """The batches after the one that computes, whose IDs must be known."""
        return self.depth + self.view

    @property
    def only_looks_ahead(self) -> bool:
        return self.kind.name in ("none", "lookahead")

    def policy_for(self, asked: str | None) -> str:
        """BagPipe evicts nothing, so it has no use for a policy."""
        return asked if asked and self.kind.policy != TTL.name else self.kind.policy

    def refusal(self, spec: PolicySpec) -> str | None:
        """Why it cannot run with that policy."""
        if spec == TTL and self.kind.policy != TTL.name:
            return f"{TTL.name} is BagPipe's policy, and runs only with the prefetcher bagpipe:L"
        if self.kind.predicts and spec.needs_future:
            return (
                f"{spec.name} knows the future, so it cannot run with {self.name}, which guesses it"
            )
        if spec.name == "static" and (self.view or self.kind.predicts):
            return f"static keeps the same rows for good, so it has no use for {self.name}"
        return None

    def ghosts(self, spec: PolicySpec) -> int | None:
        """As a policy's, with it. `history` knows every past row by its number."""
        return None if self.kind.name == "history" else spec.ghosts

    def software(self, spec: PolicySpec) -> str:
        """What runs it with that policy today, beside this library; empty if nothing does."""
        plain = self.only_looks_ahead and self.depth <= spec.software_depth
        return spec.software if plain else self.kind.software

    def predictor(self) -> Predictor | None:
        if not self.kind.predicts:
            return None
        made: Predictor = import_module(f"{__name__}.{self.kind.name}").create(self)
        return made


def lookahead(depth: int) -> Prefetch:
    return Prefetch(f"lookahead:{depth}", PREFETCHERS["lookahead"], depth, depth)


def parse_prefetch(value: str | os.PathLike[str] | Prefetcher) -> Prefetch:
    if not isinstance(value, str | os.PathLike):
        return _users_own(value, getattr(value, "name", None), value)
    spelled = split(text := os.fspath(value))
    if file := spelled.read_file():
        source = FromFile(file, spelled.given)
        return _users_own(source.create(), text.strip(), source)
    kind = PREFETCHERS.get(spelled.name.lower())
    arguments = spelled.arguments(kind.parameters) if kind else ()
    amount = dict(arguments).get("", 0)
    if not kind or amount is None:
        forms = ", ".join(kind.form for kind in PREFETCHERS.values())
        raise InputError(f"the prefetcher cannot be {text!r}; give one of {forms}, or a .py file")
    name, depth = joined(kind.name, arguments, kind.parameters), dict(arguments).get("lookahead", 0)
    own: dict[str, Any] = {
        "lookahead": {"depth": amount},
        "window": {"view": amount - 1},
        "scratchpipe": {"depth": 3, "view": 2},
        "bagpipe": {"depth": amount - 1},
    }
    return replace(Prefetch(name, kind, depth, amount), **own.get(kind.name, {}))


class FromFile(NamedTuple):
    """It stands for the prefetcher, whose class another process could not import."""

    file: UsersFile
    arguments: dict[str, Any]

    def create(self) -> Any:
        return users_create(self.file, **self.arguments)()


def _users_own(prefetcher: object, name: object, source: object) -> Prefetch:
    if not isinstance(name, str):
        raise InputError(f"a prefetcher needs a `name` and a `depth`; {prefetcher!r} has no name")
    depth = whole_number(f"{name}'s depth", getattr(prefetcher, "depth", None), 0, MAX_DEPTH)
    if any(hasattr(prefetcher, method) for method in ("observe", "keep", "predict")):
        made = Prefetch(name, _CUSTOM, depth, custom=source, guides=hasattr(prefetcher, "keep"))
    else:
        made = lookahead(depth)
    return replace(made, name=name, spelled=isinstance(source, FromFile))
