"""The least change that would hide one run's wait, at the size that it has."""

from dataclasses import replace
from typing import NamedTuple

from sim.config.setup import Change
from sim.layout.layout import Layout
from sim.layout.layouts import stack_of
from sim.model.ranking import KEEPS_UP
from sim.model.summary import efficiency
from sim.search.levers import Lever, can_become, deeper_lookaheads, io_levers, least_change, utmost
from sim.trials.simulator import Simulator, Trial


class Remedy(NamedTuple):
    change: Change  # the most of everything, if even that is not enough
    efficiency: float


def find_remedy(simulator: Simulator, trial: Trial) -> Remedy:
    """It times the same counters anew. A lookahead changes them little if its steps fit in L1."""
    layouts, layout, scheme = simulator.layouts, trial.layout, trial.setup.scheme
    job, known = simulator.records(layout), {}

    def retimed(change: Change) -> Layout:
        setup = trial.setup.changed(**change)
        return replace(layout, stack=stack_of(setup), hardware=setup.hardware)

    def efficiency_with(change: Change) -> float:
        if (key := tuple(change.items())) not in known:
            known[key] = efficiency(retimed(change), job)
        return known[key]

    def switch(change: Change) -> list[Lever]:
        return [Lever(0, 1, lambda _: change)]

    room = layout.cache_rows // max(layouts.rows_in_flight(layout, 0), 1)
    lookaheads = [
        switch(change)
        for prefetch in (
            deeper_lookaheads(scheme.depth) if scheme.prefetch.only_looks_ahead else []
        )
        if prefetch.depth < room
        and can_become(layouts.trace, layout, retimed(change := Change(prefetch=prefetch)))
    ]
    # One step ahead costs next to nothing. More are tried only where hardware is not enough.
    for ahead in lookaheads if lookaheads and not scheme.depth else [[], *lookaheads]:
        levers = io_levers(layout) + ahead
        if found := least_change(levers, lambda change: efficiency_with(change) >= KEEPS_UP):
            return Remedy(found, efficiency_with(found))
    return Remedy(utmost(levers), efficiency_with(utmost(levers)))
