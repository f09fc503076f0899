"""From `generate`'s options to a workload: by flags, a preset, or FBGEMM's TBEDataConfig JSON."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from sim.options import DEFAULT_BATCH_SIZE, MAX_POOLING, MAX_SKEW, GenerateOptions
from sim.support.files import read_settings
from sim.support.parsers import number
from sim.tables import MAX_HEIGHT, MAX_TABLES
from sim.traces.prepare import mlperf
from sim.traces.prepare.deduplication import MAX_STEP_LOOKUPS
from sim.traces.synthetic.generator import FeatureModel, SyntheticJob
from ssdcache.arrays import Array
from ssdcache.checks import one_of, whole_number
from ssdcache.errors import InputError
from ssdcache.rows.shape import MAX_DIM

PRESETS = {"mlperf-one-hot": (1,), "mlperf-multi-hot": mlperf.MULTI_HOT_SIZES}


def workload_of(options: GenerateOptions) -> SyntheticJob:
    sources = [options.preset, options.config, options.table_rows]
    if sum(source is not None for source in sources) > 1:
        raise InputError(
            "--preset, --config and --table-rows each give the tables; use one of them"
        )
    features, batch_size = (
        _from_config(Path(options.config))
        if options.config
        else (_from_flags(options), DEFAULT_BATCH_SIZE)
    )
    batch_size = options.batch_size or batch_size
    # No bag is shorter than empty, so a spread alone gives a mean of 0.39 times itself.
    pooling = max(max(each.pooling, 0.39 * each.pooling_spread) for each in features)
    if batch_size * pooling > MAX_STEP_LOOKUPS:
        raise InputError(
            f"a step may have at most {MAX_STEP_LOOKUPS:,} lookups of one table, and these would "
            f"have {batch_size * pooling:,.0f}; lower --batch-size or the pooling"
        )
    return SyntheticJob(
        features=features,
        steps=options.steps,
        batch_size=batch_size,
        drift=options.drift,
        shift_at=options.shift_at,
        scatter=not options.config,
        seed=options.seed,
    )


def _from_flags(options: GenerateOptions) -> list[FeatureModel]:
    preset = one_of("--preset", options.preset or "mlperf-one-hot", PRESETS)
    pooled = [1] if options.table_rows else list(PRESETS[preset])
    heights = options.table_rows or mlperf.HEIGHTS
    poolings = _each("--pooling", options.pooling or pooled, len(heights))
    skews = _each("--skew", options.skew, len(heights))
    return [
        FeatureModel(
            name=f"C{at + 1}",
            height=height,
            skew=skews[at],
            pooling=poolings[at],
            pooling_spread=options.pooling_spread,
            dim=None if options.table_rows else mlperf.DIM,
        )
        for at, height in enumerate(heights)
    ]


def _from_config(path: Path) -> tuple[list[FeatureModel], int]:
    try:
        config = json.loads(read_settings(path))
        return _config_features(config), whole_number("B", config["batch_params"]["B"], 1, 2**30)
    except KeyError as error:
        raise InputError(f"--config {path} is not a TBEDataConfig: it lacks {error}") from error
    except (OSError, ValueError, TypeError, AttributeError, IndexError, RecursionError) as error:
        raise InputError(f"--config {path}: {error}") from error


def _config_features(config: dict[str, Any]) -> list[FeatureModel]:
    """Features that share a table are generated as one, with their pooling factors added."""
    lengths = config["pooling_params"]
    tables_of = config.get("feature_table_map") or range(
        whole_number("T", config["T"], 1, MAX_TABLES)
    )
    poolings = _each("Ls", lengths.get("Ls") or [lengths["L"]], len(tables_of))
    laws = config.get("indices_params_list") or [config["indices_params"]]
    laws = _each("indices_params_list", laws, len(tables_of))
    specs = config.get("embedding_specs")
    models = []
    for table in sorted(set(tables_of)):
        own = [feature for feature, owner in enumerate(tables_of) if owner == table]
        law = laws[own[0]]
        sizes = ((config.get(f"{key}s") or {table: config[key]})[table] for key in "ED")
        height, dim = specs[table][:2] if specs else sizes
        heavy = tuple(_number("heavy_hitters", share, 1) for share in law["heavy_hitters"] or ())
        offset = _number("zipf_q", law["zipf_q"], 1e12)
        if sum(heavy) > 1 + 1e-6 or offset + len(heavy) <= 0:
            raise InputError(
                "heavy_hitters must add up to at most 1, and without any, zipf_q must be positive"
            )
        models.append(
            FeatureModel(
                name=f"T{table}",
                height=whole_number("E", height, 1, MAX_HEIGHT),
                dim=whole_number("D", dim, 1, MAX_DIM),
                skew=_number("zipf_s", law["zipf_s"], MAX_SKEW),
                offset=offset,
                heavy_hitters=heavy,
                **_pooling(lengths, [poolings[feature] for feature in own]),
            )
        )
    return models


def _pooling(lengths: dict[str, Any], factors: list[Any]) -> dict[str, Any]:
    """The lengths of a table's bags as FBGEMM draws them, summed over the table's features."""
    factors = [_number("L", factor, MAX_POOLING) for factor in factors]
    if lengths.get("Ls") or lengths.get("sigma_L") is None:
        return {"pooling": sum(map(int, factors))}
    length, sigma = factors[0], _number("sigma_L", lengths["sigma_L"], MAX_POOLING)
    uniform = lengths.get("length_distribution") == "uniform"
    if uniform and sigma < length:
        raise InputError(
            f"uniform lengths run from L up to sigma_L, so sigma_L must be at least {length:g}"
        )

    def draw(random: np.random.Generator, samples: int) -> Array:
        shape = len(factors), samples
        drawn = (
            random.integers(int(length), int(sigma), shape, endpoint=True)
            if uniform
            else random.normal(length, sigma, shape).astype(np.int64)
        )
        return np.asarray(drawn.clip(0).sum(0))

    mean = (length + sigma) / 2 if uniform else length
    return {"pooling": len(factors) * mean, "draw_lengths": draw}


def _each(name: str, values: list[Any], count: int) -> list[Any]:
    if len(values) not in (1, count):
        raise InputError(
            f"{name} has {len(values)} values for {count} tables; give one each, or one"
        )
    return values * (count // len(values))


def _number(name: str, value: Any, most: float) -> float:
    return number(0, most)(name, value)
