"""`make test` takes a sample of the slow cases, and `CI=true make test` takes them all.

A whole test that is for CI alone is marked `@pytest.mark.exhaustive`.
"""

import os

EXHAUSTIVE = bool(os.environ.get("CI"))


def all_in_ci(cases, otherwise):
    """For a loop, a parametrisation or a count: `all_in_ci(lines, otherwise=lines[::7])`."""
    return cases if EXHAUSTIVE else otherwise
