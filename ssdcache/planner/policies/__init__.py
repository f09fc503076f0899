"""The registry of eviction policies. A policy's module is imported when it is first used."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ssdcache.checks import one_of, whole_number
from ssdcache.errors import InputError
from ssdcache.planner.spelling import (
    Arguments,
    Parameter,
    UsersFile,
    joined,
    split,
    users_create,
    users_module,
)

if TYPE_CHECKING:
    from ssdcache.planner.policies.protocol import Sizes


@dataclass(frozen=True)
class PolicySpec:
    name: str  # also its module, which has `create(sizes, **arguments)`
    # How many rows that have left it remembers, in capacities. With None it may be all, and no
    # row's number is ever lent to another.
    ghosts: int | None = None
    extra_bytes: int = 0  # for each row of its capacity, beyond FBGEMM's tags
    needs_future: bool = False  # it works on a whole trace only
    set_rows: int = 1  # its capacity is a multiple of this
    software: str = ""  # that has it, beside this library
    software_depth: int = 1  # the deepest lookahead of that software
    parameters: Mapping[str, Parameter] = field(default_factory=dict, compare=False)
    arguments: Arguments = ()
    file: UsersFile | None = None

    @property
    def text(self) -> str:
        return joined(self.name, self.arguments, self.parameters)

    @property
    def ranks_by_profile(self) -> bool:
        """By lookups that were counted once, and so it cannot run without them."""
        return self.name == "static" or (
            self.name == "colossal" and ("strategy", "dataset") in self.arguments
        )

    def profile(self, warm_start: int = 0) -> str | None:
        """Which steps of a trace are counted for it in advance: `skipped`, `all` or none."""
        asked = None if self.file else dict(self.arguments).get("profile")
        if asked == "skipped" and not warm_start:
            return "all" if self.ranks_by_profile else None
        return asked if isinstance(asked, str) else None

    def knows_future(self, warm_start: int = 0) -> bool:
        return self.needs_future or self.profile(warm_start) == "all"

    def capacity(self, cache_rows: int) -> int:
        """`cache_rows` rounded down to whole sets, at least one."""
        return max(cache_rows // self.set_rows, 1) * self.set_rows

    def create(self, sizes: "Sizes") -> Any:
        if self.file:
            made = users_create(self.file, sizes, **dict(self.arguments))()
            if not (isinstance(made, tuple) and hasattr(made, "place")):
                raise InputError(f"`create` in {self.file} must return a NamedTuple with @policy")
        else:
            module = import_module(f"{__name__}.{self.name.replace('-', '_')}")
            made = module.create(sizes, **dict(self.arguments))
        if sizes.viewed and not self.needs_future:
            return import_module(f"{__name__}.window").with_view(made, sizes)
        return made


_PROFILE = Parameter(("skipped", "all"), most=2**62)
POLICIES = {
    spec.name: spec
    for spec in (
        PolicySpec("fbgemm", ghosts=0, set_rows=32, software="FBGEMM/TorchRec"),
        PolicySpec("lru", ghosts=0),
        PolicySpec("fifo", ghosts=0),
        PolicySpec("clock", ghosts=0),
        PolicySpec("sieve", ghosts=0),
        PolicySpec("s3fifo", ghosts=1),
        PolicySpec("arc", ghosts=1),
        PolicySpec("lfu", ghosts=0),
        PolicySpec(
            "lrfu",
            ghosts=0,
            extra_bytes=16,
            parameters={"half_life": Parameter(default=4, most=10**6)},
        ),
        PolicySpec("tinylfu", ghosts=10),
        PolicySpec(
            "dynamicemb",
            ghosts=0,
            software="dynamicemb",
            parameters={
                "bucket": Parameter(default=1024, most=2**30),
                "score": Parameter(("time", "lookups")),
            },
        ),
        PolicySpec(
            "colossal",
            ghosts=0,
            software="ColossalAI",
            software_depth=0,
            parameters={"strategy": Parameter(("lfu", "dataset")), "profile": _PROFILE},
        ),
        PolicySpec("static", software="FAE", software_depth=0, parameters={"profile": _PROFILE}),
        PolicySpec("belady", ghosts=0, needs_future=True),
    )
}
# Only the planner alone can run it: it counts every row for ever, and evicts rows that are in use.
FBGEMM_LFU = PolicySpec(
    "fbgemm-lfu", ghosts=0, set_rows=32, software="FBGEMM/TorchRec", software_depth=0
)
SIMULATED = POLICIES | {FBGEMM_LFU.name: FBGEMM_LFU}
# What `bagpipe:L` has in place of a policy.
TTL = PolicySpec("ttl", ghosts=0)


def find_policy(value: object, known: Mapping[str, PolicySpec] = SIMULATED) -> PolicySpec:
    """`value` is `NAME:key=value`, where the name may be that of a Python file."""
    spelled = split(os.fspath(value) if isinstance(value, os.PathLike) else str(value))
    if file := spelled.read_file():
        users_create(file, None, **spelled.given)
        ghosts = getattr(users_module(file), "GHOSTS", None)
        return PolicySpec(
            spelled.name,
            ghosts=None if ghosts is None else whole_number(f"GHOSTS in {file}", ghosts, 0, 100),
            arguments=tuple(spelled.given.items()),
            file=file,
        )
    if spelled.name == TTL.name and not spelled.given:
        return TTL
    spec = known[one_of("policy", spelled.name, known)]
    spec = replace(spec, arguments=spelled.arguments(spec.parameters))
    if spec.ranks_by_profile or ("score", "lookups") in spec.arguments:
        return replace(spec, ghosts=None)
    if isinstance(spelled.given.get("profile"), int):
        raise InputError(
            f"{spec.name}'s lfu needs its profile before it starts: give profile=all, or "
            "strategy=dataset"
        )
    return spec
