"""Make docs/pictures/serving.jpg: the page of `mrcnn serve` after scikit-image's coins were dropped on it.

python -m docs.tools.serving_picture CHECKPOINT

CHECKPOINT is the coins model that make_pictures.py trains. It needs Chromium.
"""

import io
import sys
from pathlib import Path

from PIL import Image
from skimage import data

import mrcnn
from mrcnn.serving import create_app
from tests.browser import browser_page
from tests.serving.clients import running

PICTURE = Path(__file__).parents[1] / "pictures/serving.jpg"

if __name__ == "__main__":
    # The crop comes from the photo's lower half, which the model was not trained on.
    photo = io.BytesIO()
    Image.fromarray(data.coins()[158:, 80:]).resize((608, 290), Image.Resampling.LANCZOS).save(photo, "PNG")
    app = create_app(mrcnn.load(sys.argv[1], IMAGE_MIN_DIM=256, IMAGE_MAX_DIM=640, DETECTION_MIN_CONFIDENCE=0.9))
    with running(app) as port, browser_page(viewport={"width": 900, "height": 500}) as page:
        page.goto(f"http://127.0.0.1:{port}/")
        page.set_input_files("#file", {"name": "coins.png", "mimeType": "image/png", "buffer": photo.getvalue()})
        page.wait_for_selector("#result")
        page.screenshot(path=PICTURE, quality=85)
