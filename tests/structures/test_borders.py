"""A mask may end further from the border than its box does."""

import numpy as np

from mrcnn.structures.borders import Borders


def test_a_mask_is_carried_over_two_of_the_networks_pixels_and_no_more():
    borders, boxes = Borders((200, 200), 4, np.ones(4, bool)), np.array([[0, 20, 60, 80], [0, 100, 60, 160]])
    placed = [(top, left, np.ones((60 - top, 60), bool)) for top, left in [(7, 20), (9, 100)]]
    assert [(top, len(piece)) for top, _, piece in borders.masks(boxes, placed)] == [(0, 60), (9, 51)]
