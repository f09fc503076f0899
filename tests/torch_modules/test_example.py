"""examples/dlrm.py, as its user runs it."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "dlrm.py"


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    def output(flags):
        monkeypatch.setattr(sys, "argv", ["dlrm.py", *flags.split()])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return output


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_its_loss_falls_and_a_resumed_run_equals_an_unbroken_one(run):
    flags = "--every 20 --cache-rows 512"
    unbroken = run(f"{flags} --steps 60 --folder unbroken")
    assert losses(unbroken)[-1] < 0.8 * losses(unbroken)[0]
    assert len(re.findall(r"cache: hit rate \d+.* writes [1-9]", unbroken)) == 3
    first, second = run(f"{flags} --steps 40"), run(f"{flags} --steps 60")
    assert "resumed from step 40" in second and losses(first + second) == losses(unbroken)
    ends = [torch.load(f"{name}/model.pt")["model"] for name in ("unbroken", "dlrm-run")]
    assert torch.equal(*(end["top.0.weight"] for end in ends))


@pytest.mark.parametrize("kind", ["csv", "criteo"])
def test_it_learns_from_a_file(run, kind):
    users = np.random.default_rng(0).integers(0, 40, 500)
    if kind == "csv":
        lines = ["Label,user,shop", *(f"{user % 2},u{user}," for user in users)]
    else:
        lines = [f"{user % 2}\t-1\t\t7" + "\t" * 11 + f"{user:08x}" + "\t" * 25 for user in users]
    Path("clicks").write_text("\n".join(lines))
    found = losses(run("--data clicks --batch-size 128 --steps 40 --every 20"))
    assert found[1] < 0.5 * found[0]


@pytest.mark.parametrize("text", ["user,item\n1,2\n", "label,user\n3,2\n", "label,user\n", ""])
def test_a_file_without_labels_is_refused(run, capsys, text):
    Path("clicks").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        run("--data clicks")
    assert capsys.readouterr().err.startswith("error: ") and not Path("dlrm-run").exists()
