"""Parse the class names in COCO, CVAT, Pascal VOC and YOLO annotations. Boxes and masks are ignored."""

import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ruamel.yaml import YAML, YAMLError

from stillhouse.errors import UserError, get_first_line
from stillhouse.inference.image_files import normalize_name

YAML_EXTENSIONS = (".yaml", ".yml")
YOLO_LINE = re.compile(r"(\d+)(?:\.0*)?(?:[\s,]+[-+\d.eE]+)*")


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and {"images", "categories"} <= document.keys()


def parse_coco(path: Path, document: dict[str, Any]) -> list[tuple[str, list[str]]]:
    """Return each image's file name and the classes of its annotations."""
    try:
        class_names = {category["id"]: str(category["name"]) for category in document["categories"]}
        images: dict[Any, tuple[str, list[str]]] = {
            image["id"]: (image.get("file_name") or image["coco_url"], []) for image in document["images"]
        }
        if len(images) < len(document["images"]):
            raise UserError(f"{path}: several `images` have the same `id`, so their annotations are ambiguous.")
        for annotation in document.get("annotations", []):
            image_id, category_id = annotation["image_id"], annotation["category_id"]
            if image_id not in images or category_id not in class_names:
                raise UserError(
                    f"{path}: an annotation has image_id={image_id!r} and category_id={category_id!r}, which must be "
                    "among `images` and `categories`."
                )
            images[image_id][1].append(class_names[category_id])
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not valid COCO JSON ({type(error).__name__}: {error}).") from None
    return list(images.values())


def read_xml(path: Path) -> ElementTree.Element:
    try:
        return ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:  # the last two are for the encoding
        raise UserError(f"{path} is not valid XML: {error}") from None


def read_cvat(path: Path) -> list[tuple[str, list[str]]]:
    """Return each image's file name and the classes of its tags and shapes, from "CVAT for images"."""
    images = read_xml(path).findall("image[@name]")
    if not images:
        raise UserError(f"{path} is not a CVAT export of images. For Pascal VOC, give the data set's directory.")
    return [(image.attrib["name"], [item.attrib["label"] for item in image.findall("*[@label]")]) for image in images]


def read_voc(path: Path) -> list[str]:
    """Return the classes of the objects, including difficult ones, but not of their parts."""
    root = read_xml(path)
    names = [normalize_name(item.findtext("name", "")) for item in root.findall("object")]
    if root.tag != "annotation" or not all(names):
        raise UserError(f"{path} is not Pascal VOC XML, which has an <annotation> with a <name> in each <object>.")
    return names


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text.") from None


def read_yolo(path: Path, class_names: dict[int, str]) -> list[str]:
    names = []
    for line_number, line in enumerate(map(str.strip, read_text(path).splitlines()), 1):
        if not line:
            continue
        match = YOLO_LINE.fullmatch(line)
        if not match:
            raise UserError(f"{path}, line {line_number}: YOLO has a class index and coordinates, not {line[:60]!r}.")
        if not class_names.get(int(match[1])):
            raise UserError(
                f"{path}, line {line_number}: the class index {match[1]} has no name. The data set's data.yaml, "
                f"classes.txt or obj.names must list the names in order; found {len(class_names)}."
            )
        names.append(class_names[int(match[1])])
    return names


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the top-level mapping, with every scalar as a string: a class may be called `no` or `1.0`."""
    try:
        document = YAML(typ="base", pure=True).load(read_text(path))
    except YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {get_first_line(error)}") from None
    return document if isinstance(document, dict) else {}


def read_yolo_names(path: Path) -> dict[int, str]:
    """Return the class names by index, from `names` in a YAML file, or from a file with one on each line."""
    if path.suffix.lower() not in YAML_EXTENSIONS:
        return dict(enumerate(map(normalize_name, read_text(path).rstrip().splitlines())))
    names = read_yaml(path).get("names", [])
    try:
        items = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else [])
        return {int(index): normalize_name(name) for index, name in items}
    except ValueError, TypeError:
        raise UserError(f"{path}: `names` must be a list of class names, or map class indices to names.") from None
