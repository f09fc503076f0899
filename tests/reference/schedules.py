"""The least stall of any schedule, by trying them all. It shares no code with the product."""

from itertools import combinations


def least_stall(steps, capacity, *, step, read, write=0, warmup=0, lazy=False):
    """Times are whole numbers. With a `write` above 0, each step updates its rows."""
    steps = [frozenset(rows) for rows in steps]
    return min(
        stall
        for depth in range(3)
        for stall in _stalls(steps, capacity, depth, step, read, write, warmup, lazy)
    )


def _stalls(steps, capacity, depth, step, read, write, warmup, lazy):
    """A prefetch reads its step's misses, writes any victims, and reads any other rows."""
    every, none = frozenset().union(*steps), frozenset()
    # The rows held and the dirty ones; the times at which the queue is free and each step in
    # flight is ready, both counted from now. Each has the least stall that leads to it.
    states = {(none, none, 0, ()): 0}
    for fetched in range(len(steps) + depth):
        if fetched < len(steps):
            rows, before, states = steps[fetched], states, {}
            pinned = none.union(*steps[max(fetched - depth, 0) : fetched + 1])
            stored = every if not lazy else none.union(*steps[:fetched]) if write else none
            for (held, dirty, free, ready), stall in before.items():
                own = free + read * len((rows - held) & stored)
                for size in range(capacity - len(pinned) + 1):
                    for others in combinations(every - pinned, size):
                        kept = pinned.union(others)
                        after = write * len(dirty - kept)
                        after += read * len((kept - held - rows) & stored)
                        state = kept, (dirty & kept) | rows, own + after, (*ready, own)
                        states[state] = min(states.get(state, stall), stall)
        if fetched >= depth:
            before, states = states, {}
            for (held, dirty, free, (wait, *ready)), stall in before.items():
                free, *ready = (max(time - wait - step, 0) for time in (free, *ready))
                state, stall = (
                    (held, dirty, free, tuple(ready)),
                    stall + wait * (fetched - depth >= warmup),
                )
                states[state] = min(states.get(state, stall), stall)
    return states.values()
