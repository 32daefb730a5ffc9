"""Where a dataset is written."""

import contextlib
from pathlib import Path

from mrcnn.outputs.folder import OutputFolder
from mrcnn.outputs.written import DATASET


def destination(out: Path) -> OutputFolder:
    return OutputFolder(out, DATASET, "name a new folder")


def replacing(out: Path) -> contextlib.AbstractContextManager[Path]:
    return destination(out).replacing()
