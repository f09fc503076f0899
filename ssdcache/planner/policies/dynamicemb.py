"""NVIDIA's dynamicemb as a cache: buckets that each evict their lowest score.

That is the time of last use or, with `score=lookups`, a count that outlives the row's stay.
"""

from ssdcache.planner.policies.lookups import new_lookups
from ssdcache.planner.policies.protocol import ENDLESS_STEPS, Sizes
from ssdcache.planner.policies.scored import Scored, new_scored


def create(sizes: Sizes, bucket: int = 1024, score: str = "time") -> Scored:
    # Where nothing is counted all scores tie, and the time decides.
    counts = new_lookups(sizes, steps=ENDLESS_STEPS if score == "lookups" else 0)
    return new_scored(sizes, counts, set_rows=bucket)
