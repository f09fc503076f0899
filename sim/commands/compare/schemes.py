"""Which schemes are compared. All that the registries have take part, and any that a user names."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from sim.commands.compare.fitting import Fitter
from sim.config.setup import Scheme
from sim.config.stacks import find_stack
from sim.config.sweep import Sweep
from sim.options import Compare, SetupOptions
from sim.support.units import in_rows
from sim.traces.trace import Trace
from ssdcache.planner.policies import FBGEMM_LFU, TTL, find_policy
from ssdcache.planner.prefetchers import PREFETCHERS, Kind, Prefetch, lookahead, parse_prefetch

# A view takes memory from the rows, so which length is best depends on the trace.
_WINDOWS = {"lrfu": (4, 16, 64), "lru": (16, 64), "fbgemm": (16,)}
_PROFILED_SHARE = 0.1  # of the steps


def built_in(trace: Trace, fitter: Fitter) -> Iterator[Scheme]:
    """None of them knows the future."""
    baseline, steps = fitter.baseline.setup, fitter.baseline.layout.steps

    def scheme(policy: str, prefetch: Prefetch) -> Scheme:
        return replace(baseline.scheme, policy=policy, prefetch=prefetch)

    def ahead(depth: int) -> Prefetch:
        return lookahead(depth) if depth else parse_prefetch("none")

    def sized(kind: Kind, amount: int) -> Scheme:
        return scheme(kind.policy, parse_prefetch(f"{kind.name}:{amount}"))

    yield scheme(baseline.scheme.policy, ahead(0))
    for name in find_stack(baseline.stack).policies:
        if (spec := find_policy(name)).needs_future:
            continue
        if spec.knows_future(baseline.scheme.warm_start):
            name += f":profile={max(round(_PROFILED_SHARE * steps), 1)}"
        depths = {spec.software_depth} if spec.software else set()
        if spec != FBGEMM_LFU:
            # A server cannot see its next request, and a small memory may hold only one step.
            blind = baseline.workload.mode == "infer" or not fitter.largest(scheme(name, ahead(1)))
            depths |= {0, 1} if blind else {1}
        yield from (scheme(name, ahead(depth)) for depth in sorted(depths))
    for kind in PREFETCHERS.values():
        if kind.name == "window":
            for policy, lengths in _WINDOWS.items():
                yield from (replace(sized(kind, n), policy=policy) for n in lengths)
        elif kind.policy == TTL.name:
            yield fitter.longest(partial(sized, kind))
        elif kind.predicts:
            yield sized(kind, max(trace.unique_indices() // trace.steps, 1))
        elif kind.name not in ("none", "lookahead"):
            yield scheme(kind.policy, parse_prefetch(kind.name))


def named(trace: Trace, options: Compare) -> list[Scheme]:
    """Each of `--policy` with each of `--prefetch`, as a sweep pairs them."""
    if options.policy is None and options.prefetch is None:
        return []
    lists = options.only(SetupOptions).changed(policy=options.policy, prefetch=options.prefetch)
    return [setup.scheme for setup in Sweep(trace, lists).setups(lambda *_: [in_rows(1)])]
