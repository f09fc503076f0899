"""A program written against a release keeps working: nothing that it could name has gone."""

from pathlib import Path

import pytest

from tests.support.surface import surface

# Defaults that change only how fast a program runs.
RETUNED = {"ssdcache.StoreSettings(read_threads=8)"}


@pytest.fixture(scope="module")
def today():
    return surface()


@pytest.mark.parametrize(
    "pinned", sorted(Path(__file__).parent.glob("*.txt")), ids=lambda path: path.stem
)
def test_the_surface_of_a_release_is_still_there(today, pinned):
    assert sorted(set(pinned.read_text().splitlines()) - today - RETUNED) == []
