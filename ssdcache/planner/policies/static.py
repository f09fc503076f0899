"""A static hot set, as in FAE: the rows with the most lookups in a profile, and no others.

A profile of the first N steps is counted as they run. A hot row then enters at its next use.
"""

from ssdcache.planner.policies.lookups import new_lookups
from ssdcache.planner.policies.protocol import Sizes
from ssdcache.planner.policies.scored import Scored, new_scored


def create(sizes: Sizes, profile: int | str = "skipped") -> Scored:
    return new_scored(sizes, new_lookups(sizes, steps=profile, fixed=True), selective=True)
