"""From sheets to numbered steps. The stages overlap, and each divides its work by table."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple, TypeVar

from sim.support.cores import one_ahead, spread
from sim.traces.formats.files import errors_naming
from sim.traces.formats.sheet import Input
from sim.traces.prepare.batching import StepCutter
from sim.traces.prepare.block import Block, Chunk
from sim.traces.prepare.deduplication import Distinct, deduplicate
from sim.traces.prepare.extraction import Extractor
from sim.traces.prepare.numbering import Numbered, Numbering
from sim.traces.prepare.ordering import sort_blocks

_Item = TypeVar("_Item")
NumberedChunk = tuple[int, dict[str, Numbered]]  # a count of steps, and each table's part of them


class Stages(NamedTuple):
    """Afterwards, the extractor and the cutter know what they have met."""

    extractor: Extractor
    cutter: StepCutter
    rate: float | None

    def run(self, inputs: Sequence[Input]) -> Generator[NumberedChunk, None, None]:
        with ExitStack() as stack:

            def ahead(items: Generator[_Item, None, None]) -> Iterator[_Item]:
                stack.enter_context(closing(items))
                return stack.enter_context(closing(one_ahead(items)))

            blocks = ahead(self._blocks(inputs))
            if keys := self.extractor.sort_keys:
                blocks = sort_blocks(blocks, keys)
            yield from ahead(_numbered(ahead(self._distinct(self.cutter.chunks(blocks)))))

    def _blocks(self, inputs: Sequence[Input]) -> Generator[Block, None, None]:
        for each in inputs:
            with errors_naming(each.name):
                yield from self.extractor.blocks(each.open())

    def _distinct(
        self, chunks: Iterable[Chunk]
    ) -> Generator[tuple[int, dict[str, Distinct]], None, None]:
        for steps, features in chunks:
            tables = {
                table.name: own
                for table in self.extractor.tables
                if (own := [features[name] for name in table.features if name in features])
            }
            lookups = sum(int(feature.bounds[-1]) for feature in features.values())
            found = spread(lambda item: deduplicate(*item, self.rate), [*tables.items()], lookups)
            yield steps, dict(zip(tables, found, strict=True))


def _numbered(
    chunks: Iterable[tuple[int, dict[str, Distinct]]],
) -> Generator[NumberedChunk, None, None]:
    numberings: defaultdict[str, Numbering] = defaultdict(Numbering)
    for steps, tables in chunks:
        pairs = [(numberings[name], own) for name, own in tables.items()]
        ids = sum(len(own.ids) for own in tables.values())
        numbered = spread(lambda pair: pair[0].number(pair[1]), pairs, ids)
        yield steps, dict(zip(tables, numbered, strict=True))
