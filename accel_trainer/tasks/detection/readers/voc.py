"""Pascal VOC: an XML file for each image."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from accel_trainer import UsageError, read_text
from accel_trainer.tasks.detection.readers.entries import (
    MAX_LABEL_BYTES,
    Box,
    Entry,
    Findings,
    around,
    class_name,
    numbers,
)
from accel_trainer.tasks.detection.readers.layout import Layout, claim

MAX_DEPTH = 32
_DECLARATION = re.compile(r"<\?xml[^>]*\?>")


def read_voc(layout: Layout, origin: str, findings: Findings) -> tuple[str, dict[Path, Entry]]:
    """A description, and an entry for each image that has a file."""
    labelled: dict[Path, Entry] = {}
    for file in layout.ending(".xml"):
        image = layout.image_for(file)
        try:
            root = _parse(file)
        except UsageError as error:
            if entry := claim(labelled, image, file, findings):
                entry.problems.append(str(error))
            continue
        if root.tag != "annotation":
            continue
        # The file's own name comes first, because <filename> is often from before the image was renamed.
        if image is None and (named := layout.find(root.findtext("filename", ""), file, layout.split(file))):
            image = None if named in labelled or file.with_stem(named.stem).exists() else named
        if entry := claim(labelled, image, file, findings):
            _fill(entry, root, findings)

    boxes = [box for entry in labelled.values() for box in entry.boxes]
    first = int(origin) if origin != "auto" else int(all(min(box.corners[:2]) >= 1 for box in boxes))
    for entry in labelled.values():
        entry.boxes = [_from_zero(box, first) for box in entry.boxes]
    return f"Pascal VOC, pixels counted from {first}", labelled


def _from_zero(box: Box, first: int) -> Box:
    """Counted from 1, both ends belong to the box. Equal ends are a stray click either way, and stay without area."""
    left, top, right, bottom = box.corners
    if left == right or top == bottom:
        return box
    (left, right), (top, bottom) = sorted((left, right)), sorted((top, bottom))
    return box._replace(corners=(left - first, top - first, right, bottom))


def _fill(entry: Entry, root: Element, findings: Findings) -> None:
    try:
        width, height = numbers(root.findtext(f"size/{side}") for side in ("width", "height"))
        entry.declared = width, height
    except ValueError:
        pass
    for element in root.iter("object"):
        where, name = f"line {element.get('line')}", class_name(element.findtext("name", ""))
        try:
            if element.find("bndbox") is not None:
                ends = (element.findtext(f"bndbox/{end}") for end in ("xmin", "ymin", "xmax", "ymax"))
                left, top, right, bottom = numbers(ends)
            else:
                points = (e.text for e in element.iterfind("polygon//*") if re.fullmatch(r"[xy]\d*", e.tag))
                left, top, right, bottom = around(numbers(points))
                findings.note("polygons, replaced by their boxes", entry.place(where))
        except ValueError:
            entry.problems.append(f"{entry.place(where)}: the object needs numbers in xmin, ymin, xmax and ymax.")
            continue
        if name:
            entry.boxes.append(Box(name, (left, top, right, bottom), where))
        else:
            entry.problems.append(f"{entry.place(where)}: the object has no <name>.")


def _parse(file: Path) -> Element:
    """With lower-case tags, and each element's line as its only attribute."""
    try:
        with file.open("rb") as raw:
            declared = re.search(rb"""<\?xml[^>]*encoding=["']([\w-]+)""", raw.read(200))
    except OSError:
        declared = None
    # Tools declare UTF-16 and then write UTF-8. Real UTF-16 does not match above, and has a byte order mark.
    encoding = declared[1].decode() if declared and not declared[1].lower().startswith(b"utf") else None
    text = _DECLARATION.sub("", read_text(file, encoding, limit=MAX_LABEL_BYTES), 1)
    builder, parser, depth = TreeBuilder(), expat.ParserCreate(), 0

    def start(tag: str, attributes: object) -> None:
        nonlocal depth
        if (depth := depth + 1) > MAX_DEPTH:
            raise UsageError(f"{file}, line {parser.CurrentLineNumber}: nested more than {MAX_DEPTH} levels deep.")
        builder.start(tag.rpartition(":")[2].lower(), {"line": str(parser.CurrentLineNumber)})

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag.rpartition(":")[2].lower())

    def refuse_entity(*declaration: object) -> None:
        raise UsageError(f"{file}, line {parser.CurrentLineNumber}: XML entities are not read. Write them out.")

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler, parser.EntityDeclHandler = builder.data, refuse_entity
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        raise UsageError(f"{file}, line {error.lineno}: not valid XML ({expat.ErrorString(error.code)}).") from None
    return builder.close()
