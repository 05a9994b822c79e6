"""Boxes on an image, and images on a sheet. An image is a tensor of bytes here, (3, height, width)."""

import colorsys
import functools
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image
from torchvision.utils import draw_bounding_boxes, make_grid

from accel_trainer.tasks.detection.data.samples import Floats, Labels

WHITE = 255
HUE_STEP = 0.618  # The golden ratio, which keeps the hues of any number of classes apart.
PIXELS_PER_LINE_WIDTH = 400  # Lines and text grow with the image.
SHEET_COLUMNS = 4
SHEET_GAP = 6
HEADING_HEIGHT = 20
HEADING_FONT_SIZE = 14
CAPTION_FONT_SIZE = 11
SMALL_OBJECT = 4  # Lines of text. A larger object may have a text on it.


def draw_boxes(image: Tensor, boxes: Floats, labels: Labels, texts: Sequence[str]) -> Tensor:
    """Each box in its class's colour. Its text goes where it hides no small object, or else is left out."""
    if len(boxes) == 0:
        return image
    _, height, width = image.shape
    unit = max(1, round(max(height, width) / PIXELS_PER_LINE_WIDTH))
    font = _font(7 + 3 * unit)
    colours = [_colour(label) for label in labels.tolist()]
    # The first ends up on top.
    outlined = draw_bounding_boxes(image, torch.tensor(boxes).flip(0), colors=colours[::-1], width=unit + 1)

    picture = to_pil_image(outlined)
    pen = ImageDraw.Draw(picture)
    is_small = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) < SMALL_OBJECT * font.size
    kept_free = boxes[is_small]
    for box, text, colour in zip(boxes, texts, colours, strict=True):
        _, _, text_width, text_height = font.getbbox(text)
        place = _place_for_text(box, text_width + 2, text_height + 2, picture.size, kept_free)
        if place is not None:
            left, top, right, bottom = place.tolist()
            pen.rectangle((left, top, right - 1, bottom - 1), fill=colour)
            pen.text((left + 1, top), text, "white", font)
            kept_free = np.vstack([kept_free, place])
    return pil_to_tensor(picture)


def draw_ignored_boxes(image: Tensor, boxes: Floats) -> Tensor:
    """Thin, grey and without text."""
    if len(boxes) == 0:
        return image
    return draw_bounding_boxes(image, torch.tensor(boxes), colors="lightgrey", width=1)


def sheet(tiles: Sequence[Tensor], headings: Sequence[str] = (), captions: Sequence[str] = ()) -> bytes:
    """A PNG of the tiles in rows. The headings repeat across the columns, and each caption is one tile's."""
    if captions:
        tiles = [_with_caption(tile, caption) for tile, caption in zip(tiles, captions, strict=True)]
    height = max(tile.shape[1] for tile in tiles)
    width = max(tile.shape[2] for tile in tiles)
    padded = [F.pad(tile, (0, width - tile.shape[2], 0, height - tile.shape[1]), value=WHITE) for tile in tiles]
    grid = make_grid(padded, nrow=SHEET_COLUMNS, padding=SHEET_GAP, pad_value=WHITE)
    if headings:
        grid = torch.cat([_heading_row(headings, width, grid.shape[2]), grid], dim=1)
    return encode(grid, "PNG", compress_level=3)


def encode(image: Tensor, file_format: str, **options: Any) -> bytes:
    content = io.BytesIO()
    to_pil_image(image).save(content, file_format, **options)
    return content.getvalue()


def _place_for_text(
    box: Floats, width: float, height: float, image_size: tuple[int, int], kept_free: Floats
) -> Floats | None:
    """The first of above, below, right, left and inside that covers nothing in `kept_free`."""
    left, top, right, bottom = box
    corners = np.array([(left, top - height), (left, bottom), (right, top), (left - width, top), (left, top)])
    corners = np.minimum(corners, np.subtract(image_size, (width, height))).clip(min=0).round()
    for corner in corners:
        end = corner + (width, height)  # noqa: RUF005 (an array)
        covers = (corner < kept_free[:, 2:] - 1) & (end > kept_free[:, :2] + 1)
        if not covers.all(axis=1).any():
            return np.concatenate([corner, end])
    return None


def _with_caption(tile: Tensor, caption: str) -> Tensor:
    row = Image.new("RGB", (tile.shape[2], HEADING_HEIGHT), "white")
    ImageDraw.Draw(row).text((0, HEADING_HEIGHT), caption, "black", _font(CAPTION_FONT_SIZE), anchor="ld")
    return torch.cat([pil_to_tensor(row), tile], dim=1)


def _heading_row(headings: Sequence[str], tile_width: int, sheet_width: int) -> Tensor:
    row = Image.new("RGB", (sheet_width, HEADING_HEIGHT), "white")
    pen = ImageDraw.Draw(row)
    for column, left in enumerate(range(SHEET_GAP, sheet_width, tile_width + SHEET_GAP)):
        heading = headings[column % len(headings)]
        pen.text((left, HEADING_HEIGHT), heading, "black", _font(HEADING_FONT_SIZE), anchor="ld")
    return pil_to_tensor(row)


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib's, which has more alphabets than Pillow's."""
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)


def _colour(label: int) -> tuple[int, ...]:
    rgb = colorsys.hsv_to_rgb(h=label * HUE_STEP % 1, s=0.85, v=0.75)
    return tuple(round(255 * value) for value in rgb)
