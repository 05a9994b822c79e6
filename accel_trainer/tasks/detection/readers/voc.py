"""Pascal VOC: an XML file for each image."""

import contextlib
import math
import re
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from accel_trainer import UsageError, read_text
from accel_trainer.tasks.detection.readers.entries import (
    ANGLE_FIELDS,
    MAX_LABEL_BYTES,
    POLYGONS,
    UNKNOWN_ANGLE,
    Box,
    Entry,
    Repairs,
    bounding_box,
    class_name,
    is_turned,
    parse_numbers,
    to_corners,
)
from accel_trainer.tasks.detection.readers.folders import FileTree, LabelFiles, add_entry

MAX_DEPTH = 32
DECLARATION_BYTES = 200
_DECLARATION = re.compile(r"<\?xml[^>]*\?>")
_DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]*encoding=["']([\w-]+)""")
_CVAT_ROTATION = "attributes/attribute[name='rotation']/value"
_BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")
_TURNED_BOX_TAGS = ("cx", "cy", "w", "h", "angle")
_COORDINATE_TAG = re.compile(r"[xy]\d*")


def holds_voc(tree: FileTree) -> bool:
    return tree.has_label_files(".xml")


def read_voc(tree: FileTree, origin: str, repairs: Repairs) -> LabelFiles:
    by_image: dict[Path, Entry] = {}
    for file in tree.with_suffix(".xml"):
        _read_file(file, tree, by_image, repairs)

    boxes = [box for entry in by_image.values() for box in entry.boxes]
    first_pixel = _guess_first_pixel(boxes) if origin == "auto" else int(origin)
    for entry in by_image.values():
        entry.boxes = [_counted_from_zero(box, first_pixel) for box in entry.boxes]
    classes = sorted({box.name for box in boxes})
    return LabelFiles(f"Pascal VOC, pixels counted from {first_pixel}", classes, by_image, first_id=1)


def _read_file(file: Path, tree: FileTree, by_image: dict[Path, Entry], repairs: Repairs) -> None:
    image = tree.image_for(file)
    try:
        root = _parse_xml(file)
    except UsageError as error:
        if entry := add_entry(by_image, image, file, tree, repairs):
            entry.problems.append(str(error))
        return
    if root.tag != "annotation":
        return

    # The file's own name comes first, because <filename> is often from before the image was renamed.
    if image is None:
        named = tree.find_image(root.findtext("filename", ""), file, tree.split_of(file))
        if (
            named is not None
            and named not in by_image
            and tree.may_label(file, named)
            and not file.with_stem(named.stem).exists()
        ):
            image = named
    if entry := add_entry(by_image, image, file, tree, repairs):
        with contextlib.suppress(ValueError):
            width, height = parse_numbers([root.findtext("size/width"), root.findtext("size/height")])
            entry.stated_size = (width, height)
        for element in root.iter("object"):
            _add_box(entry, element, repairs)


def _add_box(entry: Entry, element: Element, repairs: Repairs) -> None:
    where = f"line {element.get('line')}"
    degrees = 0.0
    try:
        if element.find("bndbox") is not None:
            corners = to_corners(parse_numbers(element.findtext(f"bndbox/{tag}") for tag in _BOX_TAGS), "xyxy")
            (degrees,) = parse_numbers([element.findtext(_CVAT_ROTATION) or 0])
        elif element.find("robndbox") is not None:  # From roLabelImg.
            *box, radians = parse_numbers(element.findtext(f"robndbox/{tag}") for tag in _TURNED_BOX_TAGS)
            corners = to_corners(box, "cxcywh")
            degrees = math.degrees(radians)
        else:
            texts = [child.text for child in element.iterfind("polygon//*") if _COORDINATE_TAG.fullmatch(child.tag)]
            corners = bounding_box(parse_numbers(texts))
            repairs.note(POLYGONS, entry.place(where))
    except ValueError:
        entry.problems.append(f"{entry.place(where)}: the object needs numbers in xmin, ymin, xmax and ymax.")
        return
    paths = [f"{parent}{field}" for parent in ("", "bndbox/") for field in ANGLE_FIELDS]
    if angles := [path for path in paths if is_turned(element.findtext(path, "").strip())]:
        entry.problems.append(f"{entry.place(where)}: {UNKNOWN_ANGLE.format(angles[0])}")
    elif name := class_name(element.findtext("name", "")):
        entry.boxes.append(Box(name, corners, where, degrees=degrees))
    else:
        entry.problems.append(f"{entry.place(where)}: the object has no <name>.")


def _guess_first_pixel(boxes: list[Box]) -> int:
    for box in boxes:
        left, top, _, _ = box.corners
        if left < 1 or top < 1:
            return 0
    return 1


def _counted_from_zero(box: Box, first_pixel: int) -> Box:
    """Convert a box to count from 0. Counted from 1, both ends belong to it.

    Equal ends are a stray click either way, and stay without area.
    """
    left, top, right, bottom = box.corners
    if left == right or top == bottom:
        return box
    left, right = sorted((left, right))
    top, bottom = sorted((top, bottom))
    return box._replace(corners=(left - first_pixel, top - first_pixel, right, bottom))


def _parse_xml(file: Path) -> Element:
    """The file's tree, with lower-case tags, and each element's line as its only attribute."""
    text = read_text(file, _declared_encoding(file), limit=MAX_LABEL_BYTES)
    builder = TreeBuilder()
    parser = expat.ParserCreate()
    depth = 0

    def start(tag: str, attributes: object) -> None:
        nonlocal depth
        depth += 1
        if depth > MAX_DEPTH:
            raise UsageError(f"{file}, line {parser.CurrentLineNumber}: nested more than {MAX_DEPTH} levels deep.")
        builder.start(_plain_tag(tag), {"line": str(parser.CurrentLineNumber)})

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(_plain_tag(tag))

    def refuse_entity(*declaration: object) -> None:
        raise UsageError(f"{file}, line {parser.CurrentLineNumber}: XML entities are not read. Write them out.")

    parser.StartElementHandler = start
    parser.EndElementHandler = end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = refuse_entity
    try:
        parser.Parse(_DECLARATION.sub("", text, count=1), True)
    except expat.ExpatError as error:
        raise UsageError(f"{file}, line {error.lineno}: not valid XML ({expat.ErrorString(error.code)}).") from None
    return builder.close()


def _plain_tag(tag: str) -> str:
    """A tag without its namespace."""
    return tag.split(":")[-1].lower()


def _declared_encoding(file: Path) -> str | None:
    try:
        with file.open("rb") as raw:
            declared = _DECLARED_ENCODING.search(raw.read(DECLARATION_BYTES))
    except OSError:
        return None
    if declared is None:
        return None
    encoding = declared[1].decode()
    # Tools declare UTF-16 and then write UTF-8. Real UTF-16 does not match above, and has a byte order mark.
    return None if encoding.lower().startswith("utf") else encoding
