"""Hit rates at the sizes around a recommendation, for its chart."""

from collections import defaultdict
from itertools import product
from typing import Any

from sim.commands.simulate import simulate_setups
from sim.commands.tune.search import Search
from sim.commands.tune.size_grid import l1_rows, resized, rows_of_job
from sim.config.setup import Setup
from sim.config.sweep import Sweep, ladder
from sim.counting.executors import open_executor
from sim.options import ExecutorOptions
from sim.support.ratios import complement
from sim.support.units import in_rows

# For each policy, points with `cache_rows` and `hit_rate`.
HitRates = dict[str, list[dict[str, Any]]]


def already_known(search: Search, found: Setup) -> HitRates:
    """Of setups like that one. It costs no further simulation."""
    uses = sum(search.guide.of(cache).uses for cache in found.caches)
    rows, enough = l1_rows(found), rows_of_job(found)
    rates: defaultdict[str, dict[int, float | None]] = defaultdict(dict)
    for size in ladder(min(rows // 4, enough // 16), max(enough, rows), 16):
        setup = resized(search.sweep, found, size)
        misses = sum(search.guide.of(cache).misses(cache.cache_rows) for cache in setup.caches)
        rates["lru without lookahead"][setup.cache_rows] = complement(misses, uses)
    for setup, trial in search.judge.trials.items():
        if (setup.stack, setup.prefetch, setup.tiers) == (found.stack, found.prefetch, found.tiers):
            rates[setup.policy][setup.cache_rows] = trial.run.totals.hit_rate
    return {
        name: [{"cache_rows": rows, "hit_rate": rate} for rows, rate in points.items()]
        for name, points in rates.items()
    }


def simulated(sweep: Sweep, setup: Setup, where: ExecutorOptions) -> HitRates:
    found, distinct = setup.cache_rows, setup.most_on_a_rank(lambda cache: cache.used_rows)
    sizes = sorted({found, *ladder(min(found // 4, distinct // 16), max(distinct, found))})
    policies = dict.fromkeys([*(policy for policy, _ in sweep.pairs(setup.stack)), "belady"])
    setups = [
        sweep.changed(setup, policy=policy, l1=in_rows(size), l2=in_rows(0))
        for policy, size in product(policies, sizes)
    ]
    curves = defaultdict(list)
    with open_executor(sweep.traces, where) as executor:
        for run in simulate_setups(sweep.trace, setups, executor):
            if not run.error:
                curves[run.config.policy].append(
                    {"cache_rows": run.config.cache_rows, "hit_rate": run.totals.hit_rate}
                )
    return dict(curves)
