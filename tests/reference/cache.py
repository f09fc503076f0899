"""The step semantics in plain Python: pins, the pad, dirty rows, L2 and predicted rows."""

import math
from collections import Counter, OrderedDict

from tests.reference.policies import MODELS


class Reference:
    def __init__(
        self, steps, policy, capacity, *, window=1, l2=0, write_all=False, admit_after=1, train=True
    ):
        self.steps, self.train, self.admit_after = steps, train, admit_after
        name, *parameters = policy.split(":")
        self.policy = MODELS[name](capacity, [list(dict.fromkeys(step)) for step in steps], window)
        vars(self.policy).update(parameter.split("=") for parameter in parameters)
        self.l2, self.l2_capacity, self.write_all = OrderedDict(), l2, write_all
        self.in_flight, self.pad, self.dirty, self.guessed = [], set(), set(), set()
        self.seen = Counter()

    def run(self, depth, predict=None):
        """Each step's counters."""
        records = [Counter() for _ in self.steps]
        for tick in range(len(self.steps) + depth + 1):
            if tick > depth:
                self.end(records[tick - depth - 1])
            if tick < len(self.steps):
                self.policy.now = tick
                self.prefetch(self.steps[tick], records[tick])
                if predict:
                    self.speculate(predict(self.in_flight[-1]), records[tick])
        return records

    def warm(self, profile, share=1):
        """Load the rows with the most lookups in those steps, which the policy then goes by."""
        counts = Counter(key for step in profile for key in step)
        hottest = sorted(counts, key=lambda key: (-counts[key], key))
        self.policy.take_profile(hottest[: math.ceil(share * self.policy.capacity)][::-1], counts)
        self.seen.update(self.policy.rows)
        return self

    def prefetch(self, lookups, record):
        keys, lookups = list(dict.fromkeys(lookups)), Counter(lookups)
        self.in_flight.append(keys)
        resident, pinned = self.policy.resident(), self.pinned()
        self.policy.tally(lookups)
        misses = [key for key in keys if key not in resident]
        reads = [key for key in misses if key not in self.pad]
        record["cold_misses"] = sum(not self.seen[key] for key in misses)
        self.seen.update(keys)
        for key in keys:
            if key in resident:
                self.policy.use(key)
        allowed = [key for key in misses if self.seen[key] >= self.admit_after]
        admitted, victims = self.policy.take(allowed, pinned)
        self.policy.settle(keys)
        self.pad = (self.pad | set(misses)) - set(admitted)
        allowed = admitted if self.policy.selective else allowed
        conflicts = set(allowed) - set(admitted)
        record.update(
            requested_indices=lookups.total(),
            unique_indices=len(keys),
            unique_misses=len(misses),
            missed_indices=sum(lookups[key] for key in misses),
            conflict_unique_misses=len(conflicts),
            conflict_misses=sum(lookups[key] for key in conflicts),
            bypassed=len(misses) - len(allowed),
            handed_over=len(misses) - len(reads),
            evictions=len(victims),
            pad_rows=len(self.pad),
            pinned_rows=len(pinned),
            useful_prefetches=len(self.guessed & set(keys)),
        )
        self.guessed -= set(keys)
        self.move(reads, victims, record)

    def speculate(self, extras, record):
        held = {*self.policy.resident(), *self.pad, *self.l2}
        wanted = [key for key in dict.fromkeys(extras) if key not in held]
        admitted, victims = self.policy.take(wanted, self.pinned() | set(wanted))
        self.policy.settle(admitted)
        self.guessed |= set(admitted)
        record.update(speculative_reads=len(admitted), evictions=len(victims))
        self.move(admitted, victims, record)

    def end(self, record):
        keys = self.in_flight.pop(0)
        self.dirty |= set(keys) if self.train else set()
        released = [key for key in keys if key in self.pad - self.pinned()]
        self.pad -= set(released)
        record["released_rows"] = len(released)
        self.move([], released, record)

    def pinned(self):
        return set().union(*self.in_flight)

    def move(self, reads, leaving, record):
        hits = [key for key in reads if key in self.l2]
        for key in hits:
            self.l2.move_to_end(key)
        record.update(l2_hits=len(hits), rows_read=len(reads) - len(hits))
        record["wasted_prefetches"] += len(self.guessed & set(leaving))
        self.guessed -= set(leaving)
        arriving = [(key, False) for key in reads if key not in hits]
        for key, dirty in arriving + [(key, key in self.dirty) for key in leaving]:
            self.l2[key] = self.l2.pop(key, False) or dirty
            if len(self.l2) > self.l2_capacity:
                _, dirty = self.l2.popitem(last=False)
                record["rows_written"] += dirty or self.write_all
                if self.l2_capacity:
                    record.update(l2_evictions=1, l2_clean_evictions=not dirty)
        self.dirty -= set(leaving)

    def dirty_at_end(self):
        return len(self.dirty | {key for key, dirty in self.l2.items() if dirty})
