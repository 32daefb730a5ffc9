"""Pickles: what is read from them, and that none runs."""

import contextlib
import os
import pickle
import sys
import types
import zipfile
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mrcnn.weights.foreign.tensor_files import read_tensor_file
from mrcnn.weights.sniffing import sniff
from mrcnn.weights.sources import open_weights


class Call:
    """Pickles as a call."""

    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.fixture
def read(tmp_path):
    def write_and_read(value, protocol=2):
        (tmp_path / "w").write_bytes(value if isinstance(value, bytes) else pickle.dumps(value, protocol))
        return read_tensor_file(tmp_path / "w", sniff(tmp_path / "w"))

    return write_and_read


@pytest.fixture
def old_tensor(monkeypatch):
    """Makes what PyTorch 0.4 gave pickle.dump: a call of its function on a storage that is a list of numbers."""
    torch, helpers = types.ModuleType("torch"), types.ModuleType("torch._utils")
    torch.FloatStorage = type("FloatStorage", (), {"__module__": "torch"})
    helpers._rebuild_tensor_v2 = type("_rebuild_tensor_v2", (), {"__module__": "torch._utils"})
    for module in (torch, helpers):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    return lambda values, *view: Call(helpers._rebuild_tensor_v2, Call(torch.FloatStorage, values), *view, False, None)


@pytest.mark.parametrize("protocol", range(6))
def test_arrays_of_every_protocol_order_and_type(read, protocol):
    values = np.arange(24).reshape(2, 3, 4)
    arrays = {"c": values.astype("<f4"), "f": np.asfortranarray(values, ">f8"), "scalar": np.float16(3), "i": values}
    arrays["permuted"] = values.transpose(2, 0, 1)
    found = read({"blobs": {**arrays, "words": np.array(["a"], object)}, "model": defaultdict(list)}, protocol)
    assert found.others == ["model", "words"]
    assert {key: x.tolist() for key, x in found.arrays.items()} == {key: x.tolist() for key, x in arrays.items()}


def test_python_2s_byte_strings(read):
    python_2 = b"(dp0\nS'w'\ncnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR(I1\n(I1\ntcnumpy\n"
    python_2 += b"dtype\n(S'f4'\nI0\nI1\ntR(I3\nS'<'\nNNNI-1\nI-1\nI0\ntbI00\nS'\\x00\\x00\\xc0\\xbf'\ntbs."
    assert read(python_2).arrays["w"].tolist() == pickle.loads(python_2, encoding="latin-1")["w"].tolist() == [-1.5]


def test_a_tensor_of_pytorch_0_4(read, old_tensor):
    transposed = old_tensor([0.0, 1, 2, 3, 4, 5, 6], 1, (3, 2), (1, 3))
    assert read({"state_dict": {"w": transposed}}).arrays["w"].tolist() == [[1, 4], [2, 5], [3, 6]]


@pytest.mark.parametrize("view", [(5, (2,), (1,)), (0, (2, 2), (4, 2)), (0, (2,), (-1,)), (-1, (1,), (1,))])
def test_a_tensor_that_reaches_past_its_storage(read, old_tensor, view):
    with pytest.raises(ValueError, match="damaged"):
        read({"w": old_tensor([0.0] * 6, *view)})


@pytest.mark.parametrize("zipped", [False, True])
def test_a_call_is_refused_by_name_and_not_made(tmp_path, zipped):
    content = pickle.dumps({"w": np.zeros(1), "x": Call(os.mkdir, str(tmp_path / "made"))})
    (tmp_path / "w.pth").write_bytes(content)
    if zipped:
        with zipfile.ZipFile(tmp_path / "w.pth", "w") as archive:
            archive.writestr("archive/data.pkl", content)
    with pytest.raises(ValueError, match=r"w\.pth asks for \w+\.mkdir.*Nothing was run"):
        open_weights(tmp_path / "w.pth")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(("value", "words"), [([1], "a list"), ({"ema": {}}, r"has \[ema\]")])
def test_a_pickle_of_something_else(read, value, words):
    with pytest.raises(ValueError, match=f"holds no named tensors.*{words}"):
        read(value)


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(2, 150), st.integers(0, 255))
def test_a_changed_byte_gives_arrays_or_a_value_error(read, place, byte):
    content = bytearray(pickle.dumps({"a": np.ones((2, 3), np.float32), "b": np.arange(3)}, 4))
    content[place] = byte
    with contextlib.suppress(ValueError):
        assert all(isinstance(array, np.ndarray) for array in read(bytes(content)).arrays.values())
