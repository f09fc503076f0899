"""ColossalAI's frequency-aware cache: fully associative, and the rows with the fewest lookups go.

`lfu` counts a row's lookups while it stays, and `dataset` goes by those of a profile.
"""

from ssdcache.planner.policies.lookups import new_lookups
from ssdcache.planner.policies.protocol import Sizes
from ssdcache.planner.policies.scored import Scored, new_scored


def create(sizes: Sizes, strategy: str = "lfu", profile: int | str = "skipped") -> Scored:
    lfu = strategy == "lfu"
    return new_scored(sizes, new_lookups(sizes, steps=profile, forgets=lfu, fixed=not lfu))
