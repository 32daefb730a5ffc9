import re
import warnings

import pytest

from mrcnn.compatibility import BrokenStackError, UntestedStackWarning, check_versions
from tests.support import finish, start_python


def stack(python, tensorflow, keras, numpy, **others):
    return {"python": python, "tensorflow": tensorflow, "keras": keras, "numpy": numpy, **others}


@pytest.mark.parametrize(
    "versions",
    [
        stack("3.10.4", "2.10.0", "2.10.0", "1.23.5", protobuf="3.19.6"),
        stack("3.10.4", "2.10.0", "2.10.0", "1.23.5", protobuf="4.21.12", installer="conda"),
        stack("3.11.7", "2.15.0.post1", "2.15.0", "1.26.4"),
        stack("3.11.7", "2.22.0", "3.16.1", "2.4.6"),
    ],
)
def test_a_combination_is_silent_whatever_its_patch_versions(versions):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_versions(versions)
    assert caught == []


@pytest.mark.parametrize(
    ("versions", "nearest"),
    [
        (stack("3.10.1", "2.11.0", "2.11.0", "1.24.0"), "tf2.10"),
        (stack("3.11.1", "2.14.1", "2.14.0", "1.26.0"), "tf2.15"),
        (stack("3.10.1", "2.15.1", "2.15.0", "1.26.4"), "tf2.15"),
        (stack("3.12.1", "2.16.2", "3.3.3", "1.26.4"), "tf2.16"),
        (stack("3.12.1", "2.18.0", "3.16.0", "2.0.2"), "tf2.19"),
        (stack("3.13.1", "2.23.0rc1", "3.16.0", "2.5.5"), "tf2.22"),
        ({"python": "3.13.1"}, "tf2.22"),
    ],
)
def test_an_untested_stack_names_the_nearest_combination(versions, nearest):
    with pytest.warns(UntestedStackWarning, match=f"combination is {nearest}:"):
        check_versions(versions)


@pytest.mark.parametrize(
    ("versions", "fix"),
    [
        (stack("3.10.1", "2.8.0", "2.8.0", "1.22.0"), '"tensorflow==2.10.1" "keras==2.10.0" "numpy==1.26.4"'),
        (
            stack("3.12.1", "2.16.2", "3.16.0", "2.1.0"),
            '"numpy<2" "opencv-python-headless<4.12" "scikit-image" "matplotlib"',
        ),
        (stack("3.10.1", "2.10.1", "2.10.0", "1.26.4", protobuf="5.29.0"), '"protobuf<3.20"'),
        (
            stack("3.10.1", "2.10.1", "2.2.4", "2.0.0"),
            '"numpy<2" "opencv-python-headless<4.12" "scikit-image" "matplotlib" "keras==2.10.*"',
        ),
        (stack("3.11.1", "2.15.1", "3.16.0", "1.26.4"), '"keras==2.15.*"'),
        (stack("3.12.1", "2.19.1", "2.2.4", "2.1.3"), '"keras>=3"'),
    ],
)
def test_a_broken_stack_gets_the_pip_line(versions, fix):
    with pytest.raises(BrokenStackError, match=re.escape(f"pip install {fix}") + "$"):
        check_versions(versions)


def python_that_believes_in(folder, package, version, code):
    """Run `code` where the metadata of `package` gives another version."""
    (folder / f"{package}-{version}.dist-info").mkdir()
    metadata = f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"
    (folder / f"{package}-{version}.dist-info/METADATA").write_text(metadata)
    return finish(start_python("-W", "always", "-c", code, cwd=folder))


def test_importing_stops_before_a_broken_tensorflow_is_loaded(tmp_path):
    (tmp_path / "tensorflow.py").write_text("import os; os.abort()")
    code, output = python_that_believes_in(tmp_path, "keras", "2.2.4", "import mrcnn.model")
    assert code == 1
    assert "Keras is 2.2.4. To fix that, run:\n  python -m pip install" in output


@pytest.mark.slow
def test_importing_warns_once(tmp_path):
    code, output = python_that_believes_in(tmp_path, "tensorflow", "2.40.0", "import mrcnn.model, mrcnn.parallel_model")
    assert code == 0, output
    assert output.count("The nearest tested combination is") == 1


@pytest.mark.slow
def test_another_keras_backend_is_refused():
    code = "import keras; keras.backend.backend = lambda: 'jax'; import mrcnn.model"
    code, output = finish(start_python("-c", code))
    assert code == 1
    assert "KERAS_BACKEND=tensorflow" in output
