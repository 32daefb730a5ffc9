from tests.support import run_python

_PROGRAM = """
import sys, pathlib, pytest
sys.modules["av"] = None
from mrcnn.io.video import VideoReader, video_writer

with pytest.raises(OSError, match=r"read the video a.mp4.*pip install '.\\[video\\]'"):
    VideoReader(pathlib.Path("a.mp4"))
with pytest.raises(OSError, match=r"write the video.*\\[video\\]"), video_writer(pathlib.Path("a.mp4"), 9, (8, 8)):
    pass
"""


def test_the_module_imports_and_its_errors_name_the_extra():
    run_python("-c", _PROGRAM)
