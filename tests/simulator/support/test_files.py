"""The files that commands write."""

import os

import numpy as np
import pytest

from sim.support.files import share_like, writing


def mode(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize("before", [0o600, 0o640, 0o400, 0o664])
def test_every_output_that_replaces_a_file_keeps_its_permissions(cli, tmp_path, before):
    np.save(tmp_path / "ids.npy", np.arange(5000) % 700)
    commands = {
        "out.npz": ("convert", tmp_path / "ids.npy", "--out"),
        "out.parquet": ("generate", "--table-rows", 99, "--steps", 2, "--batch-size", 4, "--out"),
        "steps.csv": ("simulate", tmp_path / "ids.npy", "--policy", "lru", "--steps-out"),
        "page.html": ("inspect", tmp_path / "ids.npy", "--html"),
    }
    for name, command in commands.items():
        out = tmp_path / name
        out.touch()
        out.chmod(before)
        os.utime(out, (0, 0))
        cli(*command, out)
        assert out.stat().st_size and out.stat().st_mtime and mode(out) == before, name


def test_a_draft_is_private_until_it_has_the_owner_of_what_it_replaces(tmp_path):
    out = tmp_path / "out"
    out.touch(0o640)
    owner = (1234, 4321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(out, *owner)
    with writing(out) as draft:
        draft.write_text("new")
        assert mode(draft) == 0o600
    assert (out.stat().st_uid, out.stat().st_gid, mode(out)) == (*owner, 0o640)


def test_a_copy_of_what_came_from_no_file_is_private(tmp_path):
    (tmp_path / "copy").touch(0o644)
    share_like(tmp_path, [])
    assert (mode(tmp_path), mode(tmp_path / "copy")) == (0o700, 0o600)
