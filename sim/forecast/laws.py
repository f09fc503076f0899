"""Extends a table's rate of new rows past the end of the trace. docs/forecasts.md has the method.

A law is a distribution of the rates at which rows are used. No trace can tell how rare its unseen
rows are, so we average 25,000 laws, weighted by the likelihood of the trace's gaps.
"""

from functools import cache

import numpy as np

from ssdcache.arrays import Array

QUANTILES = (0.1, 0.5, 0.9)
# The logarithm of the uses that a row has in the length of the trace.
_LOG_USES = np.arange(-220, 81) / 10
_SHORTEST_GAP = 1 / 24  # of the trace's length; shorter ones tell of hot rows only
_MISFIT = 0.004  # no law is expected to give a count more closely, however large it is
_NOISE_PRIOR = 4  # how many counts the belief in Poisson's noise is worth
_DRIFT_PRIOR = _HOT_PRIOR = 0.3
_HOT_USES = np.geomspace(3, 72, 7)
# A table may well use all of its height, or any share of it.
_HEIGHT_SPREAD, _ANY_HEIGHT = 0.06, 0.02
_DRAWS = 128
_HOPELESS = 8  # times the best misfit
_FIT = np.dtype(
    [
        ("law", int),
        ("hot", int),
        *((name, float) for name in ("size", "hot_size", "passing", "evidence")),
    ]
)


class Laws:
    """What each law would show in a trace with those lags."""

    def __init__(self, lags: Array) -> None:
        steps = lags[-1]
        self._first = int(np.searchsorted(lags, _SHORTEST_GAP * steps, "right")) - 1
        self._rates = np.exp(_LOG_USES)[:, None] / steps
        self._lags = lags
        ages, rates = lags[self._first :], self._rates
        arrivals = np.exp(-rates * ages) * -np.expm1(-rates * (steps - ages)) / rates
        longer_gaps = (steps - ages) * self._new_rows(ages) - arrivals
        unseen = np.exp(-rates * steps) / rates
        traffic, self._log_priors = _laws()
        columns = np.hstack([-np.diff(longer_gaps), arrivals[:, :1], unseen])
        expected = (traffic @ columns.astype(np.float32)).astype(float, order="F") + 1e-30
        self._expected, self._unseen = expected[:, :-1], expected[:, -1]
        self._squares = self._expected**2
        self._hot = np.searchsorted(_LOG_USES, np.log(_HOT_USES))
        self._hot_expected = columns[self._hot, :-1]

    def extend(
        self, gaps: Array, edges: Array, height: float, declared: bool, ages: Array
    ) -> Array:
        """New rows a step at `ages`, as a share of those at the first, for each of `QUANTILES`."""
        counts = np.append(gaps[self._first :], edges[self._first :].sum())
        fits = np.concatenate([self._fits(counts, drifting) for drifting in (False, True)])
        rows = edges.sum() + fits["size"] * self._unseen[fits["law"]]
        excess = np.log((rows + 1) / (height + 1))
        uses_all = np.exp(-0.5 * (excess / _HEIGHT_SPREAD) ** 2)
        plausible = uses_all + _ANY_HEIGHT * np.where(declared & (excess > 0), 1e-9, 1)
        drawn = fits[_draw(fits["evidence"] + np.log(plausible))]
        new_rows = self._new_rows(ages)
        curves = (
            drawn["size"][:, None] * (_laws()[0][drawn["law"]] @ new_rows)
            + drawn["hot_size"][:, None] * new_rows[self._hot[drawn["hot"]]]
            + drawn["passing"][:, None] / (self._lags[-1] - self._lags[self._first])
        )
        shares: Array = np.quantile(curves / curves[:, :1].clip(1e-300), QUANTILES, axis=0)
        return shares

    def _fits(self, counts: Array, drifting: bool) -> Array:
        """By least squares: each law alone, and beside each class of hot rows.

        If rows drift, some first uses are of rows that arrive at a steady rate and soon go, so
        that count tells nothing. Each added freedom costs the share of its range that fits.
        """
        precision = 1 / (counts + 1 + (_MISFIT * counts) ** 2)
        priors = self._log_priors
        if drifting:
            priors = priors + np.log(_DRIFT_PRIOR * _leeway(precision[-1], counts[-1] + 1))
            precision[-1] = 0
        norms = np.sqrt(self._hot_expected**2 @ precision).clip(1e-100)[:, None]
        # The first line is for no hot rows.
        hot = np.vstack([np.zeros(len(counts)), self._hot_expected / norms])
        shared = (hot * precision) @ self._expected.T
        hot_counts = (hot @ (precision * counts))[:, None]
        overlap = self._expected @ (precision * counts) - shared * hot_counts
        own = self._squares @ precision
        apart = np.maximum(own - shared**2, 1e-9 * own)
        sizes = overlap / apart
        hot_sizes = hot_counts - sizes * shared
        passing = drifting * (counts[-1] - sizes * self._expected[:, -1] - hot_sizes * hot[:, -1:])
        misfits = (precision @ counts**2 - hot_counts**2 - sizes * overlap).clip(0)
        misfits[(sizes < 0) | (hot_sizes < 0) | (passing < 0)] = np.inf
        at = lines, laws = np.nonzero(misfits < _HOPELESS * (misfits.min() + _NOISE_PRIOR))
        free_counts = np.count_nonzero(precision) - 1 - (lines > 0)
        hot_prior = (
            _HOT_PRIOR / len(norms) * _leeway(apart[at] / own[laws], hot_counts[lines, 0] + 1)
        )
        fits = np.empty(len(laws), _FIT)
        fits["law"], fits["size"], fits["passing"] = laws, sizes[at], passing[at]
        fits["hot"], fits["hot_size"] = lines - 1, hot_sizes[at] / norms[lines - 1, 0]
        fits["evidence"] = (
            priors[laws]
            + np.log(np.where(lines, hot_prior, 1))
            - (free_counts + _NOISE_PRIOR) / 2 * np.log1p(misfits[at] / _NOISE_PRIOR)
        )
        return fits

    def _new_rows(self, ages: Array) -> Array:
        """By rate and age, for each use that rows of that rate have in a step."""
        new: Array = np.exp(-self._rates * ages) * -np.expm1(-self._rates) / self._rates
        return new


def _leeway(precision: Array, span: Array) -> Array:
    leeway: Array = np.minimum(np.sqrt(2 * np.pi / precision) / span, 1)
    return leeway


def _draw(log_weights: Array) -> Array:
    """Evenly spaced along the weights, so that no forecast depends on a seed."""
    cumulative = np.cumsum(np.exp(log_weights - log_weights.max()))
    drawn: Array = np.searchsorted(cumulative, (np.arange(_DRAWS) + 0.5) / _DRAWS * cumulative[-1])
    return drawn


@cache
def _laws() -> tuple[Array, Array]:
    """Each law's traffic at each of `_LOG_USES`, and its prior. The families are equally likely."""

    def grid(shapes: Array, scales: Array) -> tuple[Array, Array]:
        above = (_LOG_USES - scales[:, None]).astype(np.float32)
        return shapes.astype(np.float32)[:, None, None], above

    # Zipf's law in a table of finite height, from exponential popularity to uniform.
    slopes = np.concatenate([np.arange(0, 1.5, 0.025), np.geomspace(1.5, 30, 16)])
    slope, above = grid(slopes, _LOG_USES[60:260])
    zipf = np.where(above >= 0, (1 - slope) * above, -np.inf)
    spread, above = grid(np.geomspace(0.2, 5, 40), np.linspace(-8, 10, 120))
    lognormal = -0.5 * (above / spread) ** 2
    # Gamma-distributed rates, under which new rows fall as a shifted power law.
    power, above = grid(np.geomspace(0.05, 8, 48), np.linspace(-5, 6, 74))
    gamma = power * above - np.exp(above)
    # Stacy's generalisation, whose hot end falls off more slowly, as Weibull's does, or abruptly.
    power, above = grid(np.geomspace(0.2, 4, 24), np.linspace(-8, 5, 64))
    stacy = np.stack([power * above - np.exp(np.minimum(k * above, 9)) for k in (0.3, 0.55, 2, 8)])
    families = [family.reshape(-1, len(_LOG_USES)) for family in (zipf, lognormal, gamma, stacy)]
    traffic = np.concatenate(families)
    # The floor keeps clear of denormal numbers, which are slow.
    traffic = np.exp(np.maximum(traffic - traffic.max(axis=1, keepdims=True), -40))
    return traffic, np.concatenate([np.full(len(f), -np.log(len(f))) for f in families])
