"""The `replay` command that runs the very caches which `tune` chose."""

from collections.abc import Mapping
from typing import Any

from sim.commands.command_line import command_line
from sim.config.cache import Cache
from sim.layout.checks import beyond_replays
from sim.layout.layouts import Layouts
from sim.options import Replay, Tune
from sim.support.units import unit_of_bytes
from sim.trials.simulator import Trial

# They only led to the layout, which the command spells out.
_SPENT = ("job_steps", "job_length", "hbm_budget", "dram_budget", "l2", "place")
_NO_PART_OF_A_SETUP = ("details", "progress")


def replay_command(
    layouts: Layouts, options: Tune, best: Trial, chosen: Mapping[str, Any]
) -> str | None:
    """`chosen` has the settings that the search changed, or picked from a list."""
    setup, given, scheme = best.setup, options.given(), best.setup.scheme
    if beyond_replays(best.layout) or not scheme.prefetch.spelled:
        return None
    passed_on = Replay.declared.keys() - {*_SPENT, *_NO_PART_OF_A_SETUP}
    flags = {name: value for name, value in given.items() if name in passed_on}
    flags |= {
        **chosen,
        "stack": setup.stack,
        "policy": scheme.policy if scheme.policy != scheme.prefetch.kind.policy else None,
        "prefetch": scheme.prefetch.name,
        "device": setup.hardware.device.name,
        "drives": setup.hardware.drives if setup.hardware.drives > 1 else None,
    }
    if len(options.values("stack")) > 1:  # which then share one default
        flags["optimizer"] = setup.workload.optimizer
    flags |= {**_layout(layouts, best), "store_dir": "."}
    return command_line(Replay, options.trace, layouts.trace, flags)


def _layout(layouts: Layouts, best: Trial) -> dict[str, Any]:
    """It must not depend on a sample, a forecast, or how many of the steps are then read."""
    setup, layout, trace = best.setup, best.layout, layouts.trace
    flags: dict[str, Any] = {"job_steps": layout.steps if layout.steps < trace.steps else None}
    unlimited = setup.changed(hbm_budget=None, dram_budget=None)
    if setup.place and trace.declared_rows and layouts.placed(unlimited).tiers == setup.tiers:
        flags["place"] = [rule.text for rule in setup.place]
    elif setup.place:
        flags["table_tiers"] = [tier.name for tier in setup.tiers]
    if setup.sharding == "table" and setup.hardware.ranks > 1:
        ranks = {part.span.table: cache.rank for cache in layout.holders for part in cache.parts}
        flags["table_ranks"] = [ranks[table] for table in sorted(ranks)]
    caches = [layout.caches[unit[0]] for unit in layout.units]
    flags["cache_sizes"] = [cache.cache_rows for cache in caches]
    if layout.l2_rows:
        flags["l2_sizes"] = [_l2_size(cache, layout.stack.l2_granule_bytes) for cache in caches]
    return flags


def _l2_size(cache: Cache, granule_bytes: int) -> str:
    if not (granule_bytes and cache.l2_bytes) or cache.l2_bytes % granule_bytes:
        return str(cache.l2_rows)
    unit, size = unit_of_bytes(granule_bytes)
    return f"{cache.l2_bytes // size}{unit}"
