"""Variables that outlive a call of a kernel."""

import numpy as np

from ssdcache.arrays import Array

# A field by which the compiler tells `scalars` from other arrays of records.
SCALARS_MARK = "is_scalars"


def scalars(*names: str) -> Array:
    """Named int64 variables, all zero, that a kernel can change: `values[0].name`."""
    return np.zeros(1, np.dtype([(name, np.int64) for name in (*names, SCALARS_MARK)], align=True))
