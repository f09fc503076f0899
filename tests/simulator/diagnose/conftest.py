import pytest

import sim


@pytest.fixture
def saved(tmp_path):
    def save(lines, name="train.log"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
        return tmp_path / name

    return save


@pytest.fixture
def diagnosed(saved):
    return lambda lines, **options: sim.diagnose(saved(lines), **options)
