"""The eviction policies in plain Python, written from their rules and sharing no code with ours.

`take(misses, pinned)` returns the rows admitted and the victims. Lists run from old to new.
"""

import math


class Associative:
    def __init__(self, capacity, steps, window):
        self.capacity, self.steps, self.window = capacity, steps, window
        self.rows, self.now = [], 0

    def hit(self, key):
        pass

    def insert(self, key):
        self.rows.append(key)

    def settle(self, keys):
        pass

    def victim(self, incoming, pinned):
        return next(key for key in self.rows if key not in pinned)

    def take(self, misses, pinned):
        admitted, victims = [], []
        for key in misses:
            if len(self.rows) == self.capacity:
                if pinned.issuperset(self.rows):
                    break
                victims.append(self.victim(key, pinned))
                self.rows.remove(victims[-1])
            self.insert(key)
            admitted.append(key)
        return admitted, victims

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


class Window(Lru):
    def victim(self, incoming, pinned):
        free = [key for key in self.rows if key not in pinned]
        unwanted = [key for key in free if self.next_use(key) >= self.now + self.window]
        return unwanted[0] if unwanted else max(free, key=self.next_use)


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


class Fbgemm:
    def __init__(self, capacity, steps, window):
        self.tags = [[None] * 32 for _ in range(capacity // 32)]
        self.stamps, self.now = {None: 0}, 0

    @property
    def rows(self):
        return [key for tags in self.tags for key in tags if key is not None]

    def hit(self, key):
        self.stamps[key] = self.now + 1

    def settle(self, keys):
        pass

    def take(self, misses, pinned):
        admitted, victims, t = [], [], self.now + 1
        for number, tags in enumerate(self.tags):
            own = sorted(key for key in misses if finalise(key) % len(self.tags) == number)
            costs = [t if key in pinned else self.stamps[key] for key in tags]
            for key, way in zip(own, network_order(costs), strict=False):
                if costs[way] < t:
                    victims += [] if tags[way] is None else [tags[way]]
                    tags[way], self.stamps[key] = key, t
                    admitted.append(key)
        return admitted, victims


MODELS = {
    model.__name__.lower(): model
    for model in (Fbgemm, Lru, Fifo, Clock, Sieve, S3Fifo, Arc, Lfu, Belady, Window)
}
