"""`make test` takes a sample of the slow cases, and `CI=true make test` takes them all.

`@pytest.mark.exhaustive` leaves a whole test to CI. With `every=3`, every third case runs anyway.
"""

import os

EXHAUSTIVE = bool(os.environ.get("CI"))


def all_in_ci(cases, otherwise):
    """For a loop, a parametrisation or a count: `all_in_ci(lines, otherwise=lines[::7])`."""
    return cases if EXHAUSTIVE else otherwise
