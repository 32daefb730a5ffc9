import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from mrcnn import visualize
from tests.support import TRAINED_BY_RECIPE

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
LEAST_FIGURES = {
    "colab_kaggle": 1,
    "demo": 3,
    "inspect_data": 9,
    "inspect_model": 7,
    "inspect_weights": 3,
    "keypoints": 3,
    "multi_gpu": 2,
    "train_shapes": 6,
}
# Each runs as a last cell, on the notebook's own variables.
CLAIMS = {
    "colab_kaggle": "assert _exit_code == 0 and scores.mask['AP50'] > 0.3 and len(found), (_exit_code, scores, found)",
    "demo": "assert len(rows) >= 2 and cut_out.any()",
    "inspect_data": "assert ious.min() > 0.95 and len(positive) > 0",
    "inspect_model": (
        "assert len(survivors) > 0\n"
        "np.testing.assert_allclose(np.sort(scores[survivors]), np.sort(detections[:, 5]), rtol=1e-5)"
    ),
    "inspect_weights": "assert 0 < min(change.values()) and max(change.values()) < 1",
    "keypoints": "assert history['mrcnn_keypoint_loss'][-1] < history['mrcnn_keypoint_loss'][0]",
    "multi_gpu": "np.testing.assert_allclose(on_several[:2], on_one[:2], rtol=1e-4)",
    "train_shapes": "assert history['loss'][-1] < history['loss'][0]",
}
# This is added to a cell with the tag "parameters". It spares the download and most of the training.
PARAMETERS = f"""
import os
OPTIONS = dict(weights={str(TRAINED_BY_RECIPE)!r}, size=64, epochs=1, STEPS_PER_EPOCH=2, layers="mrcnn_mask.*")
OPTIONS["out"] = os.environ["MRCNN_NOTEBOOK_RUNS"]
"""

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@each_notebook
def test_stored_without_outputs(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert not any(cell.outputs or cell.execution_count for cell in code_cells(notebook))


def test_together_they_call_every_drawing_function():
    assert {path.stem for path in NOTEBOOKS} == set(LEAST_FIGURES)
    code = "\n".join(cell.source for path in NOTEBOOKS for cell in code_cells(nbformat.read(path, 4)))
    own = [name for name, value in vars(visualize).items() if getattr(value, "__module__", "").startswith("mrcnn.")]
    assert own
    assert [name for name in own if f"visualize.{name}(" not in code] == []


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Shared, so that only the first notebook to need a model trains it."""
    return tmp_path_factory.mktemp("runs")


@pytest.mark.parametrize(
    "path",
    [pytest.param(x, marks=pytest.mark.slow if x.stem == "colab_kaggle" else pytest.mark.full) for x in NOTEBOOKS],
    ids=lambda path: path.stem,
)
def test_runs_from_top_to_bottom(path, runs, tmp_path, monkeypatch):
    folder = tmp_path / "notebooks"
    folder.mkdir()
    shutil.copy(path.with_name("shapes_model.py"), folder)
    environment = {
        # These two always train, so they get a short run that the others do not load.
        "MRCNN_NOTEBOOK_RUNS": tmp_path if path.stem in ("colab_kaggle", "train_shapes") else runs,
        "MRCNN_NOTEBOOK_STEPS": 20 if path.stem in ("keypoints", "train_shapes") else 200,
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        "PYTHONPATH": ROOT,
        # Where TensorFlow was installed without bytecode, only the first kernel has to compile it.
        "PYTHONDONTWRITEBYTECODE": "",
        # Away from the user's own kernels and start-up files.
        "JUPYTER_DATA_DIR": tmp_path / "jupyter",
        "IPYTHONDIR": tmp_path / "ipython",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))

    notebook = nbformat.read(path, 4)
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", ()):
            cell.source += PARAMETERS
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[path.stem]))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()

    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= LEAST_FIGURES[path.stem]
    assert {file.name for file in folder.iterdir()} - {"__pycache__"} == {"shapes_model.py"}
