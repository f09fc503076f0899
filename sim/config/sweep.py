"""From a command's options to its setups: one for each combination of the values listed."""

import math
from collections.abc import Callable, Iterator
from itertools import product

import numpy as np

from sim.config.device import DEFAULT_CLASS, find_device
from sim.config.estimable import job_steps_of
from sim.config.placement import parse_rule
from sim.config.setup import Hardware, Scheme, Setup, Storage, Workload
from sim.config.stacks import find_stack
from sim.config.stacks.stack import Stack
from sim.config.tiers import TIERS
from sim.options import DEFAULT_STEP_MS, MAX_RANKS, RANKS_PER_HOST, SetupOptions
from sim.support.declaring import Swept
from sim.support.names import Names
from sim.support.units import Size, in_rows
from sim.traces.trace import Trace
from ssdcache.checks import one_of, whole_number
from ssdcache.errors import InputError
from ssdcache.planner.policies import FBGEMM_LFU, TTL
from ssdcache.planner.prefetchers import lookahead, parse_prefetch

MAX_RUNS = 10_000
SETTINGS = [name for name, option in SetupOptions.declared.items() if isinstance(option, Swept)]
# Runs are in this order: the stack, all other settings, the scheme and L1, and then these.
_FASTEST = ("l2", "device", "drives", "step_time")
_SCHEME_AND_L1 = ("policy", "prefetch", "cache", "load_factor")
_OTHERS = [name for name in SETTINGS if name not in ("stack", *_SCHEME_AND_L1, *_FASTEST)]
# Each option that spells a layout out, and those that it takes the place of.
_IN_PLACE_OF = {
    "cache_sizes": ("cache", "load_factor"),
    "l2_sizes": ("l2",),
    "table_tiers": ("place",),
}

# Given a setup without an L1, and whether a whole range is asked for: the sizes that suit it.
ChooseSizes = Callable[[Setup, bool], list[Size]]


def ladder(smallest: int, largest: int, sizes: int = 8) -> list[int]:
    steps = np.geomspace(max(smallest, 1), max(largest, 1), sizes)
    return sorted({round(size) for size in steps})


class Sweep:
    """It refuses bad options. What is wrong with one setup alone is left to its run."""

    def __init__(self, trace: Trace, options: SetupOptions) -> None:
        self._trace = trace
        self._options = options
        self.devices = {
            name: find_device(name or DEFAULT_CLASS) for name in options.values("device")
        }
        names = [table.name for table in trace.tables]
        self._frozen = frozenset(Names(names, "table").match_all(options.frozen or []))
        self._place = tuple(map(parse_rule, options.place))
        _check_layout(options, len(names))
        self._tiers = tuple(TIERS[one_of("tier", n, TIERS)] for n in options.table_tiers or ())
        declared = 1 + max(options.table_ranks or [table.rank or 0 for table in trace.tables])
        self._declared_ranks = max(declared, trace.world_size or 1)
        # Stacks are compared under one optimizer: the default that is not merely SGD.
        defaults = (find_stack(name).optimizer for name in options.values("stack"))
        self._optimizer = next((o for o in defaults if o != Stack.optimizer), Stack.optimizer)

    def setups(self, choose_sizes: ChooseSizes) -> list[Setup]:
        setups: list[Setup] = []
        for options in self._by_stack():
            _check_count(len(setups) + math.prod(len(options.values(name)) for name in SETTINGS))
            for job in options.combinations(*_OTHERS):
                machines = list(job.combinations(*_FASTEST))
                schemes = self._schemes(job, [self._workload(each) for each in machines])
                # One size for all the prefetchers, so that they can be compared.
                deepest = max(schemes, key=lambda scheme: scheme.depth)
                unsized = self._setup(machines[0], deepest, in_rows(0)).changed(l2=in_rows(0))
                sizes = list(self._l1_sizes(job, unsized, choose_sizes))
                setups += [
                    self._setup(machine, scheme, l1)
                    for scheme, l1, machine in product(schemes, sizes, machines)
                ]
                _check_count(len(setups))
        return setups

    def _by_stack(self) -> Iterator[SetupOptions]:
        """A stack is swept over only those lists that mean something in it."""
        for options in self._options.combinations("stack"):
            yield next(options.combinations(*find_stack(options.stack).ignores))

    def _setup(self, options: SetupOptions, scheme: Scheme, l1: Size) -> Setup:
        stack = find_stack(options.stack)
        ranks = options.ranks or whole_number("--ranks", self._declared_ranks, 1, MAX_RANKS)
        on_a_host = options.ranks_per_host or self._trace.ranks_per_host or RANKS_PER_HOST
        return Setup(
            stack=stack.name,
            workload=self._workload(options),
            hardware=Hardware(
                device=self.devices[options.device],
                drives=options.drives if stack.has_drive else 0,
                ranks=ranks,
                ranks_per_host=min(on_a_host, ranks),
                hbm_budget=options.hbm_budget,
                dram_budget=options.dram_budget,
                link=options.link,
            ),
            scheme=scheme,
            storage=Storage(
                init=options.init,
                shards=options.shards,
                io_uring=options.io_uring,
                queue_depth=options.queue_depth,
                l2_write_back=options.l2_write_back,
            ),
            l1=l1,
            l2=in_rows(0) if "l2" in stack.ignores else self._resolved(options.l2),
            sharding=options.sharding or self._sharding(stack, options),
            place=self._place,
            table_tiers=self._tiers,
            table_ranks=tuple(options.table_ranks or ()),
            cache_sizes=tuple(map(self._resolved, options.cache_sizes or ())),
            l2_sizes=tuple(map(self._resolved, options.l2_sizes or ())),
        )

    def _sharding(self, stack: type[Stack], options: SetupOptions) -> str:
        """As recorded, where that can hold: TorchRec has no sharding by hash."""
        recorded = self._trace.sharding
        unfit = options.table_ranks or (recorded == "hash" and stack.kernel)
        return recorded if recorded and not unfit else "table"

    def _workload(self, options: SetupOptions) -> Workload:
        step_ms, basis = options.step_time, "given"
        if step_ms is None:
            recorded = self._trace.step_time_ms
            step_ms, basis = (recorded, "recorded") if recorded else (DEFAULT_STEP_MS, "assumed")
        known = options.optimizer or self._trace.optimizer
        return Workload(
            dim=options.dim,
            dtype=options.dtype,
            optimizer=known or self._optimizer,
            optimizer_assumed=known is None,
            mode=options.mode,
            frozen=self._frozen,
            step_time_ms=step_ms,
            step_time_basis=basis,
            backward_time_ms=options.backward_time,
            job_steps=job_steps_of(options, step_ms),
            warmup=options.warmup,
        )

    def _schemes(self, options: SetupOptions, workloads: list[Workload]) -> list[Scheme]:
        """Each policy with each prefetcher. `all` is those policies that can run with it."""
        recorded = self._trace.steps
        lengths = [workload.job_steps or recorded for workload in workloads]
        if options.warm_start >= (steps := min(recorded, *lengths)):
            raise InputError(
                f"--warm-start {options.warm_start} leaves none of the trace's {steps} steps"
            )
        given = [parse_prefetch(each) for each in options.values("prefetch") if each is not None]
        custom = [prefetch for prefetch in given if prefetch.custom]
        if len({prefetch.name for prefetch in custom}) < len({id(p.custom) for p in custom}):
            raise InputError("each of your prefetchers needs a name of its own")
        policies = options.values("policy")
        blind = options.mode == "infer"  # a server cannot see its next request
        schemes = [
            Scheme(
                policy=prefetch.policy_for(policy),
                prefetch=prefetch,
                admit_after=options.admit_after,
                warm_start=options.warm_start,
            )
            for policy in (find_stack(options.stack).policies if "all" in policies else policies)
            for prefetch in given
            or [parse_prefetch("none") if blind or policy == FBGEMM_LFU.name else lookahead(1)]
        ]
        # BagPipe takes no policy, and so runs once whichever are listed.
        schemes = [
            scheme
            for at, scheme in enumerate(schemes)
            if scheme.policy != TTL.name or scheme not in schemes[:at]
        ]
        possible = [
            scheme
            for scheme in schemes
            if not scheme.prefetch.refusal(scheme.spec)
            and not (scheme.policy == FBGEMM_LFU.name and scheme.depth)
        ]
        return (possible or schemes[:1]) if "all" in policies else schemes

    def _l1_sizes(
        self, options: SetupOptions, unsized: Setup, choose_sizes: ChooseSizes
    ) -> Iterator[Size]:
        if unsized.cache_sizes:  # --place leaves room for it in a budget
            yield max(unsized.cache_sizes, key=lambda size: size.amount)
            return
        declared, default = self._trace.declared_rows, find_stack(options.stack).load_factor
        for size, factor in product(options.values("cache"), options.values("load_factor")):
            if factor and size:
                raise InputError("--cache and --load-factor both size L1; use one of them")
            if factor and declared is None:
                raise InputError("--load-factor needs the tables' heights; give --table-rows")
            if isinstance(size, Size):
                yield self._resolved(size)
            elif not size and declared is not None and (share := factor or default):
                yield Size(share, "factor")
            else:
                yield from choose_sizes(unsized, size == "auto")

    def _resolved(self, size: Size) -> Size:
        return size.resolved(self._trace.distinct_rows)


def _check_layout(options: SetupOptions, tables: int) -> None:
    given, flags = options.given(), {name: each.flag for name, each in options.declared.items()}
    for name, others in _IN_PLACE_OF.items():
        if name in given and (other := next((o for o in others if o in given), None)):
            raise InputError(f"{flags[name]} takes the place of {flags[other]}; use one of them")
    for name in ("table_ranks", "table_tiers"):
        if name in given and (count := len(getattr(options, name))) != tables:
            raise InputError(f"{flags[name]} needs one for each table: {tables:,}, not {count:,}")
    if options.table_ranks and not {*options.values("sharding")} <= {"table", None}:
        raise InputError("--table-ranks is for whole tables, and so for --sharding table")


def _check_count(runs: int) -> None:
    if runs > MAX_RUNS:
        raise InputError(f"a sweep may have at most {MAX_RUNS:,} runs")
