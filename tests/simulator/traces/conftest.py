import pytest

import sim


@pytest.fixture
def read(tmp_path):
    def run(content, name="trace.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return sim.read_trace(tmp_path / name, **{"batch_size": 2} | options)

    return run
