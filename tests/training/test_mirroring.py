"""The recipe does not mirror one class into another."""

import numpy as np
import pytest

from mrcnn.config import Config
from mrcnn.datasets import Dataset, Shapes
from mrcnn.training import recipe

HOOK = np.ones((20, 14), bool)
HOOK[:13, 5:] = False


class Stamps(Dataset):
    """Each class is a mask with a darker pattern inside it, at random sizes and places."""

    def __init__(self, names, stamps):
        super().__init__()
        self.stamps = stamps
        for number, name in enumerate(names, 1):
            self.add_class("stamps", number, name)
        for seed in range(24):
            self.add_image("stamps", seed, None)
        self.prepare()

    def _draw(self, seed):
        rng, index = np.random.RandomState(seed), seed % len(self.stamps)
        image, masks = rng.randint(0, 30, (96, 96, 3)).astype(np.uint8), np.zeros((96, 96, 1), bool)
        mask, dark = (np.kron(x, np.ones((1 + seed // 12 * 2,) * 2, bool)) for x in self.stamps[index])
        y, x = rng.randint(0, 30, 2)
        window = np.s_[y : y + mask.shape[0], x : x + mask.shape[1]]
        masks[window] = mask[..., None]
        image[window][mask] += np.uint8(200)
        image[window][dark] = 40
        return image, masks, np.array([index + 1], np.int32)

    def load_image(self, image_id):
        return self._draw(image_id)[0]

    def load_mask(self, image_id):
        return self._draw(image_id)[1:]


def reason(dataset):
    config = Config()
    config.NUM_CLASSES = dataset.num_classes
    return recipe.reason_not_to_mirror(dataset, config)


PLATE, PLAIN = np.ones_like(HOOK), np.zeros_like(HOOK)


@pytest.mark.parametrize(
    "names",
    [
        ("lefteye", "righteye"),
        ("LeftGlove", "box"),
        ("kidney L", "kidney R"),
        ("b", "d"),
        ("Pfeil links", "Pfeil rechts"),
        ("(", ")"),
    ],
)
def test_names_with_sides_are_not_mirrored(names):
    assert names[0] in reason(Stamps(names, [(PLATE, PLAIN)] * 2))


@pytest.mark.parametrize("names", [("light", "bright"), ("size L", "size M"), ("type b", "type d"), ("leftover", "r")])
def test_other_names_are(names):
    assert reason(Stamps(names, [(PLATE, PLAIN)] * 2)) is None


@pytest.mark.parametrize(
    "stamps", [[(HOOK, PLAIN), (HOOK[:, ::-1], PLAIN)], [(PLATE, HOOK), (PLATE, HOOK[:, ::-1])]], ids=["shape", "print"]
)
def test_mirror_images_are_recognised_whatever_they_are_called(stamps):
    assert reason(Stamps(["part 7", "part 8"], stamps)) == "a mirrored part 7 looks like a part 8"


def test_lopsided_classes_without_a_twin_are_mirrored():
    assert reason(Stamps(["hook", "plate"], [(HOOK, PLAIN), (PLATE, PLAIN)])) is None
    assert reason(Shapes(range(40))) is None
