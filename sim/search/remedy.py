"""The least change that would hide one run's wait, at the size that it has."""

from dataclasses import replace
from typing import NamedTuple

from sim.config.setup import Change
from sim.layout.layout import Layout
from sim.layout.layouts import stack_of
from sim.model.ranking import KEEPS_UP
from sim.model.summary import cautious_efficiency
from sim.search.levers import Lever, can_become, deeper_lookaheads, io_levers, least_change, utmost
from sim.trials.simulator import Simulator, Trial


class Remedy(NamedTuple):
    change: Change  # the most of everything, if even that is not enough
    efficiency: float  # at the cautious end


def find_remedy(simulator: Simulator, trial: Trial) -> Remedy:
    """It times the same counters anew. A lookahead changes them little if its steps fit in L1."""
    layouts, layout, scheme = simulator.layouts, trial.layout, trial.setup.scheme
    job, known = simulator.records(layout, side=1), {}

    def retimed(change: Change) -> Layout:
        setup = trial.setup.changed(**change)
        return replace(layout, stack=stack_of(setup), hardware=setup.hardware)

    def efficiency_with(change: Change) -> float:
        if (key := tuple(change.items())) not in known:
            known[key] = cautious_efficiency(retimed(change), job)
        return known[key]

    def keeps_up(change: Change) -> bool:
        return efficiency_with(change) >= KEEPS_UP

    room = layout.cache_rows // max(layouts.rows_in_flight(layout, 0), 1)
    deeper = [
        Change(prefetch=prefetch)
        for prefetch in deeper_lookaheads(trial.setup)
        if scheme.prefetch.only_looks_ahead
        and prefetch.depth < room
        and can_become(layouts.trace, layout, retimed(Change(prefetch=prefetch)))
    ]
    ahead, hardware = Lever(0, len(deeper), lambda number: deeper[number - 1]), io_levers(layout)
    change = utmost([*hardware, ahead])
    if keeps_up(change):
        # One step ahead costs next to nothing. More are for where hardware is not enough.
        plain = [*hardware, ahead._replace(most=0 if scheme.depth else min(len(deeper), 1))]
        change = (
            least_change(plain, keeps_up) or least_change([ahead, *hardware], keeps_up) or change
        )
    return Remedy(change, efficiency_with(change))
