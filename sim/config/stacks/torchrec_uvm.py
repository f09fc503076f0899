"""TorchRec's `fused_uvm_caching` kernel: whole tables in host memory, behind a cache in HBM."""

from collections.abc import Hashable, Iterator, Sequence
from decimal import Decimal

from sim.config.cache import WAYS, Cache, Part
from sim.config.sizes import TableShape
from sim.config.stacks.stack import CacheSettings, Components, Peaks, applying
from sim.config.stacks.torchrec import TRAINED_DTYPES, TorchRec
from ssdcache.planner.policies import FBGEMM_LFU, SIMULATED
from ssdcache.rows.optimizers import OPTIMIZERS

_UNPIPELINED = ("none", "lookahead:0")


class TorchRecUvm(TorchRec):
    name = "torchrec-uvm"
    basis = (
        "The model of the caches and their HBM is exact. Link traffic and timing follow "
        "FBGEMM's source, untested."
    )
    policies = tuple(SIMULATED)
    tiers = ("dram", "hbm")
    ignores = (
        *("l2", "l2_sizes", "l2_write_back", "init"),
        *("drives", "shards", "io_uring", "queue_depth"),
    )
    has_drive = False
    fbgemm_class = "SplitTableBatchedEmbeddingBagsCodegen"
    kernel = "fused_uvm_caching"

    def cache_key(self, shape: TableShape) -> Hashable:
        """Without the pipeline, pooled tables of all dims share a cache as wide as the widest."""
        return shape if self.scheme.depth or shape.pooling == "none" else shape._replace(dim=0)

    def rows_at(self, factor: Decimal, cache: Cache, job: Sequence[Cache]) -> int:
        return _rows_at(float(factor), cache.height)

    def rows_built(self, rows: int, unit: Sequence[Cache]) -> list[int]:
        wanted = min(max(rows // WAYS, 1) * WAYS, max(map(self.most_rows, unit)))
        return [rows and _rows_at(_load_factor(wanted, unit), cache.height) for cache in unit]

    def most_rows(self, cache: Cache) -> int:
        """TorchRec's planner takes only load factors below 1."""
        return _rows_at(1, max(cache.height, cache.rows) - 1)

    def refusals(self, parts: Sequence[Part]) -> Iterator[str]:
        yield from super().refusals(parts)
        for dtype in sorted({part.shape.dtype for part in parts} - set(TRAINED_DTYPES)):
            if dtype == "bf16":
                yield "has no bf16 rows: FBGEMM's UVM cache trains fp32 and fp16"
            elif self.workload.mode == "train":
                yield f"cannot train {dtype} rows: FBGEMM caches them for inference (--mode infer)"
        if self.scheme.policy == FBGEMM_LFU.name and self.scheme.prefetch.name not in _UNPIPELINED:
            yield f"runs {FBGEMM_LFU.name} only with --prefetch none: FBGEMM's LFU has no pipeline"

    def fbgemm_gaps(self, caches: Sequence[Cache]) -> list[str]:
        quantised = any(cache.shape.dtype not in TRAINED_DTYPES for cache in caches)
        whole = any(cache.cache_rows > _rows_at(1, cache.height - 1) for cache in caches)
        gaps = {
            "quantised rows in this kernel (quant_uvm_caching has them)": quantised,
            "a load factor of 1 or more": whole,
        }
        return super().fbgemm_gaps(caches) + applying(gaps)

    def memory(self, cache: Cache, peaks: Peaks) -> dict[str, Components]:
        rows, lfu = cache.cache_rows, self.scheme.policy == FBGEMM_LFU.name
        row_wise, element_wise = self.state_bytes(cache)
        return {
            "hbm": {
                "l1_bytes": rows * cache.row_bytes,
                "tags_bytes": rows * (8 if lfu else self.tag_bytes()),
                "lfu_counts_bytes": 8 * (cache.rows + 1) * lfu,
                "table_map_bytes": 4 * cache.rows,
                "optimizer_state_bytes": row_wise,
            },
            "dram": {
                "dram_tables_bytes": cache.table_bytes("dram"),
                "optimizer_state_bytes": element_wise,
            },
        }

    def host_state_bytes(self, shape: TableShape) -> int:
        return 4 * OPTIMIZERS[self.workload.optimizer].element_floats * shape.dim

    def settings(self, cache: Cache, unit: Sequence[Cache]) -> CacheSettings:
        algorithm = f"CacheAlgorithm.{'LFU' if self.scheme.policy == FBGEMM_LFU.name else 'LRU'}"
        pipelined = self.scheme.depth > 0
        return CacheSettings(
            cache.rank,
            cache.table_names(),
            fbgemm={
                "cache_sets": cache.cache_rows // WAYS,
                "cache_algorithm": algorithm,
                "prefetch_pipeline": pipelined,
            },
            torchrec={
                "load_factor": _load_factor(max(each.cache_rows for each in unit), unit),
                "algorithm": algorithm,
                "prefetch_pipeline": pipelined,
            },
        )


def _rows_at(factor: float, height: int) -> int:
    return max(-(-int(height * factor) // WAYS), 1) * WAYS


def _load_factor(rows: int, unit: Sequence[Cache]) -> float:
    """The shortest factor that gives the tallest cache `rows`, whatever TorchRec's mean rounds."""
    heights = [cache.height for cache in unit]
    tallest = max(*heights, 1)
    # Any count in the last set builds it, so aim at the middle of those below the height.
    fewest = 0 if rows == WAYS else rows - WAYS + 1
    aim = min(rows - WAYS / 2, (fewest + tallest) / 2 if fewest < tallest else rows)
    for digits in range(1, 18):
        factor = float(f"{aim / tallest:.{digits}g}")
        low, high = (
            [_rows_at(factor * error, h) for h in heights] for error in (1 - 1e-12, 1 + 1e-12)
        )
        if low == high and _rows_at(factor, tallest) == rows and (factor < 1) == (aim < tallest):
            break
    return factor


STACK = TorchRecUvm
