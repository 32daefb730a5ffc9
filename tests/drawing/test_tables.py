import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

from mrcnn import visualize


class Layer:
    def __init__(self, name, arrays):
        self.name = name
        self.weights = [SimpleNamespace(name=key) for key in arrays]
        self.get_weights = lambda: [np.float32(values) for values in arrays.values()]


class Conv2D(Layer):
    pass


def model_of(*layers):
    return SimpleNamespace(get_trainable_layers=lambda: layers)


@pytest.fixture
def notebook(monkeypatch):
    """Pretend that a shell is running, and list the cells of each HTML table it is sent."""
    ipython = pytest.importorskip("IPython")
    tables = []
    monkeypatch.setattr(ipython, "get_ipython", object)
    monkeypatch.setattr(
        ipython.display, "display", lambda data, raw: tables.append(ElementTree.fromstring(data["text/html"]))
    )
    return tables


def test_plain_tables_are_aligned(capsys):
    visualize.display_table(iter([["name", "n"], ("猫", 10, "extra"), iter(["<b>", None])]))
    assert capsys.readouterr().out.splitlines() == ["name  n", "猫    10    extra", "<b>   None"]
    visualize.display_table([])
    assert not capsys.readouterr().out.strip()


def test_notebook_cells_are_text(notebook, capsys):
    row = ["<b>cat</b>", "salt & pepper", "$5 or $6"]
    visualize.display_table([row])
    assert ["".join(cell.itertext()) for cell in notebook[0].iter("td")] == row
    assert notebook[0].find(".//b") is None
    assert all(text.count("$") < 2 for text in notebook[0].itertext())
    assert not capsys.readouterr().out


def test_weight_stats_and_their_flags(capsys):
    visualize.display_weight_stats(
        model_of(
            Conv2D("conv1", {"conv1/kernel:0": [[-1, 3]], "conv1/bias:0": [0, 0]}),
            Layer("dense", {"kernel": [-2000, 0], "bias": [0, 0], "gain": [np.nan, 1]}),
        )
    )
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert rows[1:] == [
        "conv1/kernel:0 (1, 2) -1.0000 +3.0000 +2.0000",
        "conv1/bias:0 (2,) +0.0000 +0.0000 +0.0000",
        "dense/kernel *** Overflow? (2,) -2000.0000 +0.0000 +1000.0000",
        "dense/bias *** dead? (2,) +0.0000 +0.0000 +0.0000",
        "dense/gain *** NaN (2,) +nan +nan +nan",
    ]
    with pytest.raises(TypeError, match="expected a MaskRCNN"):
        visualize.display_weight_stats(object())


def test_flags_are_red_in_a_notebook(notebook):
    visualize.display_weight_stats(model_of(Layer("<a>", {"kernel": [1, 1]})))
    cell = notebook[0][1][0]
    assert (cell.text.strip(), cell[0].text, cell[0].get("style")) == ("<a>/kernel", "*** dead?", "color:red")


def test_a_script_needs_no_display_ipython_or_tensorflow(tmp_path):
    script = """
import sys
sys.modules.update(IPython=None, tensorflow=None, keras=None)
from mrcnn import visualize
visualize.display_table([["a", 1]])
visualize.display_instances([[0.5]], [[0, 0, 1, 1]], [[[1]]], [1], ["BG", "a"], figsize=(1, 1))
visualize.plt.gca().add_patch(visualize.patches.Circle((0, 0)))
visualize.plt.savefig(sys.argv[1])
"""
    env = {key: value for key, value in os.environ.items() if key not in ("DISPLAY", "WAYLAND_DISPLAY", "MPLBACKEND")}
    if sys.platform != "linux":  # elsewhere there is always a display, and its window would block
        env["MPLBACKEND"] = "agg"
    command = [sys.executable, "-c", script, str(tmp_path / "out.png")]
    done = subprocess.run(command, env=env, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "a  1\n"), done.stderr
    assert (tmp_path / "out.png").stat().st_size
