from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest


@pytest.fixture(autouse=True)
def shown(monkeypatch):
    """Draw off screen, and list the figure that was current at each plt.show()."""
    plt.switch_backend("agg")
    figures = []
    monkeypatch.setattr(plt, "show", lambda: figures.append(plt.gcf()))
    with plt.rc_context({"figure.dpi": 40}):
        yield figures
    plt.close("all")


@pytest.fixture
def scene():
    """A grey 120 x 160 picture with a cat and a dog, each a rectangle 6 pixels inside its box."""
    masks = np.zeros((120, 160, 2), dtype=bool)
    masks[36:64, 16:54, 0] = True
    masks[66:104, 96:144, 1] = True
    return {
        "image": np.full((120, 160, 3), 100, dtype=np.uint8),
        "boxes": np.array([[30, 10, 70, 60], [60, 90, 110, 150]]),
        "masks": masks,
        "class_ids": np.array([1, 2]),
        "class_names": ["BG", "cat", "dog"],
    }


@pytest.fixture
def drawn():
    """Return a function that renders an axes' figure and reports what the axes hold."""

    def report(ax=None):
        ax = ax or plt.gca()
        ax.figure.canvas.draw()
        screen = np.asarray(ax.figure.canvas.buffer_rgba())
        rectangles = [patch for patch in ax.patches if isinstance(patch, plt.Rectangle)]

        def color_at(y, x):
            across, up = ax.transData.transform((x, y))
            return screen[len(screen) - 1 - int(up), int(across), :3].tolist()

        return SimpleNamespace(
            ax=ax,
            rectangles=rectangles,
            boxes=[r.get_bbox().get_points()[:, ::-1].ravel().tolist() for r in rectangles],
            polygons=[patch.get_xy() for patch in ax.patches if isinstance(patch, plt.Polygon)],
            texts=[text.get_text() for text in ax.texts],
            color_at=color_at,
        )

    return report
