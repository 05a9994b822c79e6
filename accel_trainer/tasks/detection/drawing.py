"""Boxes on an image, and images on a sheet. An image is a tensor of bytes here, (3, height, width)."""

import colorsys
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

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


def draw_boxes(image: Tensor, boxes: Floats, labels: Labels, texts: Sequence[str]) -> Tensor:
    """Each box in its class's colour, with its text above it. The first ends up on top."""
    if len(boxes) == 0:
        return image
    _, height, width = image.shape
    unit = max(1, round(max(height, width) / PIXELS_PER_LINE_WIDTH))
    font = _font(7 + 3 * unit)
    corners = torch.tensor(boxes).flip(0)
    colours = [_colour(label) for label in reversed(labels.tolist())]
    texts = list(reversed(texts))

    image = draw_bounding_boxes(image, corners, colors=colours, width=unit + 1)
    # torchvision writes inside a box, where the text would hide a small object. So texts get unseen boxes of their own.
    return draw_bounding_boxes(
        image,
        _text_anchors(corners, texts, font, width),
        labels=texts,
        colors=colours,
        width=0,
        font=font.path,
        font_size=font.size,
        label_colors="white",
        fill_labels=True,
    )


def draw_ignored_boxes(image: Tensor, boxes: Floats) -> Tensor:
    """Thin, grey and without text."""
    if len(boxes) == 0:
        return image
    return draw_bounding_boxes(image, torch.tensor(boxes), colors="lightgrey", width=1)


def sheet(tiles: Sequence[Tensor], headings: Sequence[str] = ()) -> bytes:
    """A PNG of the tiles in rows. The headings repeat across the columns."""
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


def _text_anchors(corners: Tensor, texts: Sequence[str], font: ImageFont.FreeTypeFont, image_width: int) -> Tensor:
    """Boxes of no size at which the texts begin: above their own boxes, but within the image."""
    anchors = []
    for (left, top, _, _), text in zip(corners.tolist(), texts, strict=True):
        _, _, text_width, text_height = font.getbbox(text)
        x = max(0, min(left, image_width - text_width - 2))
        y = max(0, top - text_height - 2)
        anchors.append([x, y, x, y])
    return torch.tensor(anchors)


def _heading_row(headings: Sequence[str], tile_width: int, sheet_width: int) -> Tensor:
    row = Image.new("RGB", (sheet_width, HEADING_HEIGHT), "white")
    pen = ImageDraw.Draw(row)
    for column, left in enumerate(range(SHEET_GAP, sheet_width, tile_width + SHEET_GAP)):
        heading = headings[column % len(headings)]
        pen.text((left, HEADING_HEIGHT), heading, "black", _font(HEADING_FONT_SIZE), anchor="ld")
    return pil_to_tensor(row)


def _font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib's, which has more alphabets than Pillow's."""
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)


def _colour(label: int) -> tuple[int, ...]:
    rgb = colorsys.hsv_to_rgb(h=label * HUE_STEP % 1, s=0.85, v=0.75)
    return tuple(round(255 * value) for value in rgb)
