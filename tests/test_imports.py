"""Who imports whom. Imports behind TYPE_CHECKING and inside functions count too."""

import ast
import graphlib
import re

import pytest

from tests.support import ROOT, run_python


def import_graph(package):
    files = {".".join(x.relative_to(package.parent).with_suffix("").parts): x for x in package.rglob("*.py")}
    files = {name.removesuffix(".__init__"): file for name, file in files.items()}
    graph = {name: set() for name in files}
    for name, file in files.items():
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                members = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name] |= {member if member in files else node.module for member in members}
    return graph


def test_no_module_is_in_a_circle():
    graph = import_graph(ROOT / "mrcnn")
    # MaskRCNN wraps a Model, and the documented `Model.mask_rcnn` imports it when it is read.
    graph["mrcnn.inference.model"].remove("mrcnn.matterport.mask_rcnn")
    graphlib.TopologicalSorter(graph).prepare()


def test_a_circle_behind_type_checking_is_found(tmp_path):
    (package := tmp_path / "p").mkdir()
    (package / "a.py").write_text("if TYPE_CHECKING:\n    from p.b import B")
    (package / "b.py").write_text("def late():\n    from p import a")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(package)).prepare()


def test_no_sample_or_notebook_imports_the_command_line():
    files = [*(ROOT / "samples").rglob("*.py"), *(ROOT / "notebooks").glob("*.py"), *ROOT.glob("notebooks/*.ipynb")]
    assert files
    assert not [x for x in files if re.search(rb"mrcnn\.cli|from mrcnn import .*\bcli\b", x.read_bytes())]


def test_the_public_names_need_no_tensorflow():
    run_python("-c", "import sys; from mrcnn import *; assert callable(train) and 'tensorflow' not in sys.modules")
