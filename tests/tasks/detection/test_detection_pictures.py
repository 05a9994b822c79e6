import io

import numpy as np
import pytest
import torch
from labelled import picture
from PIL import Image

from accel_trainer.tasks.detection.data.samples import Sample
from accel_trainer.tasks.detection.data.synthetic import Drawing
from accel_trainer.tasks.detection.scoring import pictures
from accel_trainer.tasks.detection.scoring.detections import Detections

LIGHT_GREY = [211, 211, 211]


def labelled(box, text):
    """One box on a black image of 100 by 100."""
    black = torch.zeros(3, 100, 100, dtype=torch.uint8)
    return pictures.draw_boxes(black, np.array([box], float), np.array([0]), [text])


def test_a_label_stands_above_its_box_and_hides_nothing_in_it():
    image = labelled([40, 40, 52, 52], "platelet")
    assert image[:, :40].any()
    assert not image[:, 42:51, 42:51].any()


def test_in_a_shoal_no_label_covers_any_small_object():
    corners = np.random.RandomState(0).permutation([(x, y) for x in range(0, 200, 14) for y in range(0, 200, 14)])[:25]
    boxes = np.hstack([corners, corners + 10]).astype(float)
    image = pictures.draw_boxes(torch.zeros(3, 210, 210, dtype=torch.uint8), boxes, np.zeros(25, int), ["fish"] * 25)
    assert not any(image[:, y + 2 : y + 8, x + 2 : x + 8].any() for x, y in corners)
    assert (image.amin(0) > 150).sum() > 100  # The white of some texts.


def test_a_label_in_a_corner_stays_within_the_image():
    def bright_pixels(box):
        return int((labelled(box, "platelet")[2] > 150).sum())

    assert bright_pixels([90, 0, 99, 9]) == bright_pixels([20, 40, 29, 49]) > 0


@pytest.mark.parametrize("letters", ["жщ", "λψ", "אש"])
def test_labels_may_be_in_other_alphabets(letters):
    """A font draws all letters that it lacks as the same box."""
    first, second = (labelled([40, 40, 60, 60], letter) for letter in letters)
    assert not torch.equal(first, second)


def test_the_sheet_has_headings_and_shows_a_crowd_thin_and_grey():
    content = io.BytesIO()
    picture((400, 200), []).save(content, "PNG")
    box = np.array([[50.0, 50, 150, 150]])
    sample = Sample("crowd", Drawing(content.getvalue()), 400, 200, box, np.array([0]), crowd=np.array([True]))
    nothing = Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))
    sheet = np.asarray(Image.open(io.BytesIO(pictures.beside_truth([sample], {0: nothing}, ["person"], 0.3))))

    left_heading, right_heading = np.hsplit(sheet[: pictures.HEADING_HEIGHT], 2)
    assert 0 < (left_heading < 128).sum() < (right_heading < 128).sum()
    truth = sheet[pictures.HEADING_HEIGHT + pictures.SHEET_GAP :, pictures.SHEET_GAP :][:200, :400]
    drawn = truth[truth.any(axis=2)]
    assert drawn.tolist() == [LIGHT_GREY] * 400
