"""The eviction policies in plain Python, written from their rules and sharing no code with ours.

`take(misses, pinned)` returns the rows admitted and the victims. Lists run from old to new.
"""

import math
from collections import Counter


class Policy:
    selective = False

    def __init__(self, capacity, steps, window):
        self.capacity, self.steps, self.window = capacity, steps, window
        self.now = 0

    def resident(self):
        return set(self.rows)

    def tally(self, lookups):
        pass

    def use(self, key):
        self.hit(key)

    def hit(self, key):
        pass

    def settle(self, keys):
        pass

    def urgency(self, key):
        """Lowest for a row that the view does not use, and then for the one that it uses last."""
        coming = [k for step in self.steps[self.now + 1 : self.now + self.window] for k in step]
        return len(coming) - coming.index(key) if key in coming else 0


class Associative(Policy):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.rows, self.spared = [], []

    def resident(self):
        return {*self.rows, *self.spared}

    def use(self, key):
        if key in self.spared:
            self.spared.remove(key)
            self.insert(key)
        else:
            self.hit(key)

    def insert(self, key):
        self.rows.append(key)

    def victim(self, incoming, pinned):
        return next(key for key in self.rows if key not in pinned)

    def take(self, misses, pinned):
        admitted, victims = [], []
        for key in misses:
            if len(self.resident()) == self.capacity:
                if pinned >= self.resident():
                    break
                victims.append(self.unwanted(key, pinned))
            self.insert(key)
            admitted.append(key)
        return admitted, victims

    def unwanted(self, incoming, pinned):
        while not pinned.issuperset(self.rows):
            key = self.victim(incoming, pinned)
            self.rows.remove(key)
            if not self.urgency(key):
                return key
            self.spared.append(key)
        self.spared.sort(key=self.urgency)
        return self.spared.pop(0)

    def next_use(self, key):
        later = range(self.now + 1, len(self.steps))
        return next((step for step in later if key in self.steps[step]), math.inf)


class Fifo(Associative):
    pass


class Lru(Associative):
    def settle(self, keys):
        self.rows = [k for k in self.rows if k not in keys] + [k for k in keys if k in self.rows]


class Belady(Associative):
    def victim(self, incoming, pinned):
        return max((key for key in self.rows if key not in pinned), key=self.next_use)


class Counting(Associative):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.hits = {}

    def hit(self, key):
        self.hits[key] += 1

    def insert(self, key):
        self.hits[key] = 0
        super().insert(key)


class Clock(Counting):
    def victim(self, incoming, pinned):
        while self.hits[self.rows[0]] or self.rows[0] in pinned:
            self.hits[self.rows[0]] = 0
            self.rows.append(self.rows.pop(0))
        return self.rows[0]


class Sieve(Counting):
    hand = 0

    def victim(self, incoming, pinned):
        self.hand %= len(self.rows)
        while self.hits[self.rows[self.hand]] or self.rows[self.hand] in pinned:
            self.hits[self.rows[self.hand]] = 0
            self.hand = (self.hand + 1) % len(self.rows)
        key = self.rows[self.hand]
        if self.hand == len(self.rows) - 1:
            self.hand = 0
        return key


class Lfu(Counting):
    def hit(self, key):
        super().hit(key)
        self.rows.remove(key)
        self.rows.append(key)

    def victim(self, incoming, pinned):
        return min((key for key in self.rows if key not in pinned), key=self.hits.get)


class S3Fifo(Counting):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.small, self.main, self.ghosts = [], [], []
        self.evicted = self.returning = False

    def take(self, misses, pinned):
        self.passed = set()
        return super().take(misses, pinned)

    def insert(self, key):
        filling = not self.evicted and len(self.small) >= self.capacity // 10
        (self.main if self.returning or filling else self.small).append(key)
        super().insert(key)

    def victim(self, incoming, pinned):
        self.evicted, self.returning = True, incoming in self.ghosts
        if self.returning:
            self.ghosts.remove(incoming)
        while True:
            over = len(self.main) > self.capacity - self.capacity // 10
            from_main = (over and self.waiting(self.main)) or not self.waiting(self.small)
            queue = self.main if from_main else self.small
            while waiting := self.waiting(queue):
                key = waiting[0]
                if self.hits[key] >= (1 if from_main else 2):
                    self.hits[key] = min(self.hits[key], 3) - 1 if from_main else 0
                    queue.remove(key)
                    self.main.append(key)
                elif key in pinned:
                    self.passed.add(key)
                else:
                    queue.remove(key)
                    self.ghosts += [] if from_main else [key]
                    del self.ghosts[: max(len(self.ghosts) - self.capacity * 9 // 10, 0)]
                    return key

    def waiting(self, queue):
        return [key for key in queue if key not in self.passed]


class Arc(Associative):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.t1, self.t2, self.b1, self.b2 = [], [], [], []
        self.p, self.returning = 0.0, False

    def hit(self, key):
        (self.t1 if key in self.t1 else self.t2).remove(key)
        self.t2.append(key)

    def insert(self, key):
        (self.t2 if self.returning else self.t1).append(key)
        super().insert(key)

    def victim(self, incoming, pinned):
        t1, t2, b1, b2, c = self.t1, self.t2, self.b1, self.b2, self.capacity
        in_b2, self.returning = incoming in b2, incoming in b1 + b2
        if incoming in b1:
            self.p = min(self.p + max(len(b2) / len(b1), 1), c)
            b1.remove(incoming)
        elif in_b2:
            self.p = max(self.p - max(len(b1) / len(b2), 1), 0)
            b2.remove(incoming)
        elif len(t1) == c:
            return t1.pop(next(at for at, key in enumerate(t1) if key not in pinned))
        elif len(t1) + len(b1) == c:
            del b1[0]
        elif len(t1 + t2 + b1 + b2) == 2 * c:
            del b2[0]
        lists = [(t1, b1), (t2, b2)]
        if not (len(t1) > self.p or (in_b2 and len(t1) == self.p)):
            lists.reverse()
        key, rows, ghosts = next((k, t, b) for t, b in lists for k in t if k not in pinned)
        rows.remove(key)
        ghosts.append(key)
        return key


class TinyLfu(Associative):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.recent, self.probation, self.protected = [], [], []
        self.main = math.floor(0.99 * self.capacity)
        self.counts, self.additions = Counter(), 0

    def tally(self, lookups):
        for key in lookups:
            if self.counts[key] < 15:
                self.counts[key] += 1
                self.additions += 1
            if self.additions == 10 * self.capacity:
                self.counts = Counter({k: count // 2 for k, count in self.counts.items()})
                self.additions //= 2

    def queue_of(self, key):
        return next(q for q in (self.recent, self.probation, self.protected) if key in q)

    def hit(self, key):
        queue = self.queue_of(key)
        queue.remove(key)
        (self.recent if queue is self.recent else self.protected).append(key)
        if len(self.protected) > 4 * self.main // 5:
            self.probation.append(self.protected.pop(0))

    def insert(self, key):
        self.recent.append(key)
        super().insert(key)

    def victim(self, incoming, pinned):
        new, old, safe = (
            [key for key in queue if key not in pinned][:1]
            for queue in (self.recent, self.probation, self.protected)
        )
        if old and len(self.recent) < self.capacity - self.main:
            new = []
        if new and old and self.counts[new[0]] > self.counts[old[0]]:
            self.recent.remove(new[0])
            self.probation.append(new.pop())
        key = (new + old + safe)[0]
        self.queue_of(key).remove(key)
        return key

    def take(self, misses, pinned):
        taken = super().take(misses, pinned)
        for key in [key for key in self.recent if key not in pinned]:
            if len(self.recent) > self.capacity - self.main:
                self.recent.remove(key)
                self.probation.append(key)
        return taken


class Scored(Policy):
    """Parameters are attributes, and come as text."""

    bucket, profile, forgets = math.inf, math.inf, False

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.rows, self.counts = [], Counter()

    def tally(self, lookups):
        if self.now < float(self.profile):
            self.counts += lookups

    def take_profile(self, hottest, counts):
        self.rows, self.profile = hottest, math.inf if self.forgets else 0
        self.counts = Counter({key: counts[key] for key in hottest}) if self.forgets else counts

    def rank(self, key):
        return self.counts[key]

    def missed(self, key):
        pass

    def left(self, key):
        if self.forgets:
            del self.counts[key]

    def settle(self, keys):
        self.rows = [k for k in self.rows if k not in keys] + [k for k in keys if k in self.rows]

    def bucket_of(self, key):
        return finalise(key) % 2**63 % self.capacity // float(self.bucket)

    def take(self, misses, pinned):
        admitted, victims = [], []
        for key in misses:
            self.missed(key)
        for key in misses:
            own = [k for k in self.rows if self.bucket_of(k) == self.bucket_of(key)]
            slots = sum(
                s // float(self.bucket) == self.bucket_of(key) for s in range(self.capacity)
            )
            free = [k for k in own if k not in pinned] if len(own) == slots else [None]
            free.sort(key=lambda k: (self.urgency(k), k is None or self.rank(k)))
            if not free or (self.selective and self.rank(key) <= self.rank(free[0])):
                continue
            if free[0] is not None:
                victims.append(free[0])
                self.rows.remove(free[0])
            self.rows.append(key)
            admitted.append(key)
        for key in victims + [key for key in misses if key not in admitted]:
            self.left(key)
        return admitted, victims


class Dynamicemb(Scored):
    bucket, score = 1024, "time"

    def rank(self, key):
        return self.counts[key] if self.score == "lookups" else 0


class Colossal(Scored):
    strategy = "lfu"

    @property
    def forgets(self):
        return self.strategy == "lfu"


class Static(Scored):
    selective = True


class Lrfu(Scored):
    """Scores are in 64ths of a doubling. A bucket of the departed has four (tag, score) or None."""

    half_life, clock, uses, misses = 4, 0, 0, 0

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.departed = [[None] * 4 for _ in range(self.capacity)]

    def tally(self, lookups):
        self.clock += min(self.uses, 4 * self.misses)
        self.uses, self.misses = len(lookups), 0

    def one_use(self):
        return 64 * self.clock // (int(self.half_life) * self.capacity)

    def hit(self, key):
        low, high = sorted([self.counts[key], self.one_use()])
        self.counts[key] = high + round(64 * math.log2(1 + 2 ** ((low - high) / 64)))

    def place_of(self, key):
        number, tag = divmod(finalise(key) // 2, 2**14 - 1)
        return self.departed[number % self.capacity], tag

    def missed(self, key):
        self.misses += 1
        bucket, tag = self.place_of(key)
        self.counts[key] = self.one_use()
        if entry := next((entry for entry in bucket if entry and entry[0] == tag), None):
            self.counts[key], bucket[bucket.index(entry)] = entry[1], None
            self.hit(key)

    def left(self, key):
        bucket, tag = self.place_of(key)
        lowest = min(bucket, key=lambda entry: entry[1] if entry else -1)
        bucket[bucket.index(lowest)] = tag, self.counts[key]


def bagpipe_fetches(steps, window):
    """Each row of a step gets the last step of the window that uses it as its expiry."""
    expiry, fetches = {}, []
    for now, step in enumerate(steps):
        fetches.append({key for key in step if expiry.get(key, -1) < now})
        for key in step:
            expiry[key] = max(t for t, s in enumerate(steps[: now + window]) if key in s)
    return fetches


def finalise(word):
    for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        word = (word ^ word >> 33) * multiplier % 2**64
    return word ^ word >> 33


def network_order(costs):
    ways = list(range(32))
    for mask in (1, 3, 1, 7, 2, 1, 15, 4, 2, 1, 31, 8, 4, 2, 1):
        for i in range(32):
            j = i ^ mask
            if i < j and costs[ways[i]] > costs[ways[j]]:
                ways[i], ways[j] = ways[j], ways[i]
    return ways


class Fbgemm(Policy):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.tags = [[None] * 32 for _ in range(self.capacity // 32)]
        self.stamps = {None: 0}

    @property
    def rows(self):
        return [key for tags in self.tags for key in tags if key is not None]

    def hit(self, key):
        self.stamps[key] = self.now + 1

    def take(self, misses, pinned):
        admitted, victims, t = [], [], self.now + 1
        for number, tags in enumerate(self.tags):
            own = sorted(key for key in misses if finalise(key) % len(self.tags) == number)
            costs = [t if key in pinned else self.stamps[key] for key in tags]
            ways = sorted(
                network_order(costs), key=lambda w: (costs[w] == t, self.urgency(tags[w]))
            )
            for key, way in zip(own, ways, strict=False):
                if costs[way] < t:
                    victims += [] if tags[way] is None else [tags[way]]
                    tags[way], self.stamps[key] = key, t
                    admitted.append(key)
        return admitted, victims


MODELS = {
    model.__name__.lower(): model
    for model in (
        *(Fbgemm, Lru, Fifo, Clock, Sieve, S3Fifo, Arc, Lfu, Belady),
        *(Lrfu, TinyLfu, Dynamicemb, Colossal, Static),
    )
}
