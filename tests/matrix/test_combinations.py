"""Everything that repeats the tested combinations agrees with mrcnn/compatibility.py."""

import re

import pytest
import yaml

from mrcnn.compatibility import DEVELOPMENT, TESTED_COMBINATIONS
from tests.support import ROOT


def test_there_is_one_lock_file_for_each_combination():
    assert {path.stem for path in (ROOT / "locks").iterdir()} == {
        "runtime",
        *(combination.name for combination in TESTED_COMBINATIONS),
    }


@pytest.mark.parametrize("combination", TESTED_COMBINATIONS, ids=lambda combination: combination.name)
def test_a_lock_file_pins_everything_and_has_its_combinations_versions(combination):
    header, *lines = (ROOT / "locks" / f"{combination.name}.txt").read_text().splitlines()
    assert f"Python {combination.python}." in header
    assert set(combination.pins) <= set(lines)
    assert [line for line in lines if not re.fullmatch(r"[\w.-]+==[\w.]+( ; .*)?", line)] == []


def test_the_manuals_table_has_the_combinations():
    lines = (ROOT / "docs/compatibility.md").read_text().splitlines()
    table = [[cell.strip(" `") for cell in line.split("|")[1:8]] for line in lines if line.startswith("| `tf2.")]
    assert table == [[combination.name, *combination] for combination in TESTED_COMBINATIONS]


def test_the_workflow_runs_every_combination():
    steps = yaml.safe_load((ROOT / ".github/workflows/tests.yml").read_text())["jobs"]["full"]["steps"]
    assert steps[-1]["run"].split()[:2] == [".ci/run", "--full"]
    assert steps[1]["with"]["python-version"] == DEVELOPMENT.python


def test_the_dockerfile_defaults_to_the_newest_combination():
    defaults = dict(re.findall(r"^ARG (\w+)=(.*)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE))
    assert defaults == {"PYTHON": TESTED_COMBINATIONS[-1].python, "COMBINATION": TESTED_COMBINATIONS[-1].name}


def test_the_gpu_extra_and_the_dockerfile_hold_cudnn_to_what_runs_on_a_v100():
    limits = {
        re.search(r"nvidia-cudnn-cu12<([\d.]+)", (ROOT / x).read_text())[1] for x in ("pyproject.toml", "Dockerfile")
    }
    assert limits == {"9.11"}
    assert max(tuple(map(int, combination.cudnn.split("."))) for combination in TESTED_COMBINATIONS) < (9, 11)
