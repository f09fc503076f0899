import pytest


@pytest.fixture(autouse=True)
def project(tmp_path_factory, monkeypatch):
    """A working directory of the test's own, for tables without a path."""
    monkeypatch.delenv("SSDCACHE_DIR", raising=False)
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("project"))
    return folder


@pytest.fixture(scope="module")
def on():
    from tests.support.ranks import Ranks

    yield (ranks := Ranks())
    ranks.close()
