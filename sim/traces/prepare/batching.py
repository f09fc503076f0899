"""Regroups blocks of samples into chunks of whole steps."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from sim.traces.prepare.block import Block, Chunk, Steps
from ssdcache.arrays import Array

# Epochs end in a short batch, so not every step need have the batch size.
_USUAL = 0.75


class StepCutter:
    """A step is `batch_size` samples or, where blocks have step labels, a run of equal ones."""

    def __init__(self, batch_size: int, max_steps: int | None) -> None:
        self.samples = 0
        self.labels: list[Array] = []  # one for each step
        self.max_steps = max_steps
        self._batch_size = batch_size
        self._sizes: Counter[int] = Counter()  # of the steps that have ended
        self._ended_at = 0
        self._steps_left = max_steps or 2**63
        self._open: defaultdict[str, list[Array]] = defaultdict(list)  # the unfinished step

    def chunks(self, blocks: Iterable[Block]) -> Iterator[Chunk]:
        for block in blocks:
            ends = self._step_ends(block)[: self._steps_left]
            self._steps_left -= len(ends)
            if len(ends) and self.labels:
                sizes = np.diff(self.samples + ends, prepend=self._ended_at)
                self._sizes.update(dict(zip(*np.unique(sizes, return_counts=True), strict=True)))
                self._ended_at = self.samples + int(ends[-1])
            self.samples += block.samples if self._steps_left else int(ends[-1])
            if len(ends):
                yield self._close(block, ends)
            else:
                for name, feature in block.features.items():
                    self._open[name].append(feature.ids)
            if not self._steps_left:
                return
        if self.samples:
            yield self._close(Block(0, {}, None), np.zeros(1, np.int64))

    def usual_size(self) -> int | None:
        """The samples in a step, unless the steps have no common size."""
        if not self.labels:
            return self._batch_size
        size, steps = (self._sizes or Counter([self.samples])).most_common(1)[0]
        return int(size) if steps >= _USUAL * self._sizes.total() else None

    def _step_ends(self, block: Block) -> Array:
        """The samples of the block before which a step ends."""
        if block.steps is None:
            first = -self.samples % self._batch_size if self.samples else self._batch_size
            return np.arange(min(first, block.samples), block.samples, self._batch_size)
        before = self.labels[-1][-1:] if self.labels else block.steps[:1]
        ends = np.flatnonzero(
            np.append(block.steps[:1] != before, block.steps[1:] != block.steps[:-1])
        )
        if not self.labels:
            self.labels.append(before)
        if len(ends):
            self.labels.append(block.steps[ends])
        return ends

    def _close(self, block: Block, ends: Array) -> Chunk:
        features = {}
        finished, self._open = self._open, defaultdict(list)
        for name in dict.fromkeys([*finished, *block.features]):
            parts, cuts = finished[name], np.zeros(len(ends), np.int64)
            carried = sum(map(len, parts))
            if name in block.features:
                feature = block.features[name]
                cuts = feature.cuts(ends)
                parts.append(feature.ids[: cuts[-1]])
                self._open[name].append(feature.ids[cuts[-1] :])
            features[name] = Steps(parts, np.concatenate([[0], carried + cuts]))
        return Chunk(len(ends), features)
