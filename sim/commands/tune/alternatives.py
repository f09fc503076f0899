"""Changes that the user did not ask about, and that would make a recommendation cheaper."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from sim.commands.tune.resident import resident_rule
from sim.commands.tune.search import Search
from sim.commands.tune.targets import Trial
from sim.config.prefetchers import parse_prefetch
from sim.config.setup import Setup
from sim.support.units import in_rows
from ssdcache.errors import InputError

Change = tuple[str, Trial]
_OTHER_POLICIES = ("lru", "s3fifo", "arc")
_TOO_SERIAL, _MORE_IN_FLIGHT = ("queue depth", "shard threads"), 8
# The search cannot tell sizes apart that are closer than this.
_WORTH_NAMING = 0.97


def listed(search: Search, best: Trial, bests: list[Trial]) -> Iterator[Change]:
    """The others that the user asked about, unless they come to the same."""
    for trial in bests:
        old, new = best.setup, trial.setup
        flags = {
            "--stack": (old.stack.name, new.stack.name),
            "--policy": (old.policy, new.policy),
            "--prefetch": (old.prefetch.name, new.prefetch.name),
            "--device": (old.device.name, new.device.name),
        }
        if search.targets.order(trial) != search.targets.order(best):
            yield (
                " ".join(f"{flag} {now}" for flag, (was, now) in flags.items() if was != now),
                trial,
            )


def improvements(search: Search, best: Trial) -> list[Change]:
    setups = {}
    for change, setup in _candidates(search, best):
        with suppress(InputError):
            search.rungs(setup).at(setup, 0).check()
            setups[change] = setup

    def outlay(trial: Trial) -> list[float]:
        cost = search.targets.cost(trial) if search.targets.minimize == "cost" else None
        return [cost["total"]] if cost else [trial.run.totals.hbm_bytes, trial.run.config.l1_bytes]

    def saves(trial: Trial, than: Trial) -> bool:
        return trial.met and all(
            new < _WORTH_NAMING * old for new, old in zip(outlay(trial), outlay(than), strict=True)
        )

    own, *leads = search.scout.pursue(map(search.lead, [best.setup, *setups.values()]))
    hopeful = {
        c: lead for c, lead in zip(setups, leads, strict=True) if saves(lead.trial, own.trial)
    }
    trials = search.confirmed(loose=hopeful.values())
    return [pair for pair in zip(hopeful, trials, strict=True) if saves(pair[1], best)]


def deeper(search: Search, setup: Setup, times: int = 2) -> tuple[str, Setup]:
    prefetch = parse_prefetch(f"lookahead:{max(times * setup.prefetch.depth, times // 2)}")
    return f"--prefetch {prefetch.name}", search.sweep.changed(setup, prefetch=prefetch)


def can_build(setup: Setup) -> bool:
    """Somebody who runs TorchRec has no use for what it cannot build."""
    return not (setup.stack.kernel and setup.fbgemm_gaps())


def _candidates(search: Search, best: Trial) -> Iterator[tuple[str, Setup]]:
    sweep, setup = search.sweep, best.setup
    others = [(f"--policy {p}", sweep.changed(setup, policy=p)) for p in _OTHER_POLICIES]
    for change, other in (*others, deeper(search, setup)):
        if (other.policy, other.prefetch) not in sweep.pairs(setup.stack) and can_build(other):
            yield change, other
    if "offload_efficiency" in search.targets.least and best.run.totals.limited_by in _TOO_SERIAL:
        (name, most), now = setup.stack.depth_option, setup.io_depth
        if now and (more := min(_MORE_IN_FLIGHT * now, most)) > now:
            run = setup.run.changed(**{name: more})
            yield f"{run.declared[name].flag} {more}", replace(setup, run=run)
    if rule := resident_rule(sweep.trace, setup):
        with suppress(InputError):  # those tables are over the budget
            place = (*setup.place, rule)
            yield f"--place {rule}", sweep.placed(replace(setup, l1=in_rows(0), place=place))
