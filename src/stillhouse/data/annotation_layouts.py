"""Recognise the directory layouts of annotated data sets, and match each image with its VOC or YOLO file.

An image and its annotation have the same key: their path without the extension and without the directories that only
name a role. images/train/a.jpg matches labels/train/a.txt, and JPEGImages/a.jpg matches Annotations/a.xml.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from stillhouse.data.annotation_formats import (
    YAML_EXTENSIONS,
    read_text,
    read_voc,
    read_xml,
    read_yaml,
    read_yolo,
    read_yolo_names,
)
from stillhouse.data.label_files import find_label_file, list_file_names, select_label_file
from stillhouse.errors import UserError
from stillhouse.inference.image_files import (
    UNLABELED_NAMES,
    is_image,
    list_children,
    normalize_name,
    parse_subset_name,
    walk_files,
    walk_images,
)

IMAGE_ROLE = re.compile(r"(?<![a-z])(jpegimages|images?|imgs?|data)(?![a-z])", re.IGNORECASE)
ANNOTATION_ROLE = re.compile(r"(?<![a-z])(annotations?|anns?|labels?|xmls?)(?![a-z])", re.IGNORECASE)
SIDECAR_EXTENSIONS = (".xml", ".txt")  # VOC has the class names, so it is preferred where a data set has both
YOLO_NAME_SUFFIXES = (*YAML_EXTENSIONS, ".names", ".labels", "classes.txt")
CVAT_FILE_NAME = "annotations.xml"
MAX_PARENT_LEVELS = 2  # from train/images to the data set's root


@dataclass(frozen=True)
class SidecarLayout:
    """A data set with an annotation file for each image."""

    image_root: Path
    annotation_root: Path
    key_prefix: str = ""  # of the images that were asked for, such as `train/`
    names_path: Path | None = None  # a YOLO file of class names that was given explicitly


@dataclass(frozen=True)
class AnnotatedImage:
    name: str  # relative to the image root
    class_names: list[str] | None  # None if it is unlabelled
    subset: str  # empty if the layout does not specify it


def list_directories(root: Path) -> list[Path]:
    return [root / name for name, is_directory in list_children(root) if is_directory]


def list_image_directories(root: Path) -> list[Path]:
    return [directory for directory in list_directories(root) if any(walk_images(directory))]


def is_annotation_directory(directory: Path, extensions: tuple[str, ...]) -> bool:
    if not ANNOTATION_ROLE.search(directory.name):
        return False
    names = list(walk_files(directory))
    return not any(map(is_image, names)) and any(name.lower().endswith(extensions) for name in names)


def is_layout_name(name: str) -> bool:
    return bool(parse_subset_name(name) or IMAGE_ROLE.search(name) or ANNOTATION_ROLE.search(name))


def holds_class_directories(directory: Path) -> bool:
    """Whether an image directory in `directory`, or in its subset directories, has a name that could be a class."""
    for child in list_image_directories(directory):
        if child.name.lower() in UNLABELED_NAMES:
            continue
        if not is_layout_name(child.name) or holds_class_directories(child):
            return True
    return False


def list_annotation_directories(root: Path, extensions: tuple[str, ...]) -> list[Path]:
    """The children of `root` that hold files with `extensions`, unless it also has class directories under train/."""
    children = list_directories(root)
    directories = [child for child in children if is_annotation_directory(child, extensions)]
    if directories and any(parse_subset_name(child.name) and holds_class_directories(child) for child in children):
        return []
    return directories


def unwrap_archive(directory: Path) -> Path:
    """Descend through directories that hold only one other, such as VOCdevkit."""
    children = list(list_children(directory))
    if len(children) == 1 and children[0][1] and not is_layout_name(children[0][0]):
        return unwrap_archive(directory / children[0][0])
    return directory


def find_annotation_files(directory: Path) -> dict[str, Path]:
    """Return the COCO files in annotations/ by subset, or else the one file that labels the images/ beside it."""
    root = unwrap_archive(directory)
    if (root / CVAT_FILE_NAME).is_file():
        return {"labeled": root / CVAT_FILE_NAME}
    directories = list_annotation_directories(root, (".json",))
    paths = [child / name for child in directories for name in list_file_names(child) if name.lower().endswith(".json")]
    paths = [path for path in paths if path.name.startswith("instances")] or paths  # and not captions or keypoints
    if not paths and (label_file := select_label_file(root, list_file_names(root))):
        image_directories = list_image_directories(root)
        if len(image_directories) == 1 and IMAGE_ROLE.fullmatch(image_directories[0].name):
            paths = [] if list_image_directories(image_directories[0]) else [label_file]
    if len(paths) == 1:
        return {"labeled": paths[0]}
    paths_by_subset = {parse_subset_name(path.stem) or "labeled": path for path in paths}
    if len(paths_by_subset) < len(paths):
        names = ", ".join(path.name for path in paths[:5])
        raise UserError(
            f"{directories[0]} holds annotation files whose subsets are ambiguous ({names}). "
            "Set `labeled`, `val` and `test` (--labeled, --val, --test) to one COCO file each."
        )
    return paths_by_subset


def holds_sidecars(directory: Path) -> bool:
    """Whether `directory` holds images and their VOC or YOLO files, and is not a tree of class directories."""
    if find_label_file(directory):
        return False
    names = list_file_names(directory)
    sidecar_keys = {compute_key(name) for name in names if name.lower().endswith(SIDECAR_EXTENSIONS)}
    if "obj.names" in names or (
        sidecar_keys and any(compute_key(name) in sidecar_keys for name in filter(is_image, names))
    ):
        return True
    if has_sidecar_directory(directory):
        return any(walk_images(directory))
    children = []
    for path in list_directories(directory):
        if path.name.lower() not in UNLABELED_NAMES and any(walk_images(path)):
            children.append(path)
            if len(children) > 1 and not all(is_layout_name(child.name) for child in children):
                return False
    return any(map(holds_sidecars, children))


def find_sidecar_layout(source: Path, image_directory: Path | None) -> SidecarLayout | None:
    """Interpret `source` as a VOC or YOLO data set, its data.yaml, or one of its image or annotation directories."""
    if not source.is_dir():
        if not source.name.lower().endswith((*YOLO_NAME_SUFFIXES, "obj.data")):
            return None
        root = source.parent
        if source.suffix.lower() in YAML_EXTENSIONS:
            configured_root = root / str(read_yaml(source).get("path", ""))
            root = configured_root if configured_root.is_dir() else root
        return SidecarLayout(image_directory or root, root, names_path=None if source.suffix == ".data" else source)
    if holds_sidecars(source):
        return SidecarLayout(image_directory or source, source)
    if image_directory and any(name.lower().endswith(SIDECAR_EXTENSIONS) for name in list_file_names(source)):
        return None if any(walk_images(source)) else SidecarLayout(image_directory, source)

    source = Path(os.path.abspath(source))  # noqa: PTH100 (resolving a link would lose its siblings)
    for half in (source, source.parent):
        is_half = IMAGE_ROLE.search(half.name) or ANNOTATION_ROLE.search(half.name)
        if is_half and not holds_class_directories(source) and has_sidecar_directory(half.parent):
            prefix = compute_key(f"{source.relative_to(half.parent).as_posix()}/")
            return SidecarLayout(half.parent, half.parent, prefix)
    return None


def has_sidecar_directory(root: Path) -> bool:
    return bool(list_annotation_directories(root, SIDECAR_EXTENSIONS))


@cache
def remove_roles(directory: str) -> str:
    parts = [ANNOTATION_ROLE.sub("", IMAGE_ROLE.sub("", part)).strip("_- ") for part in directory.split("/")]
    return "".join(f"{part}/" for part in parts if part)


def get_stem(name: str) -> str:
    """The base name without its extension. An annotation's may follow the image's, as in a.jpg.xml."""
    stem = normalize_name(name.rpartition("/")[2])
    if stem.lower().endswith(SIDECAR_EXTENSIONS):
        stem = stem.rpartition(".")[0]
    return stem.rpartition(".")[0] if is_image(stem) else stem


def compute_key(name: str) -> str:
    return remove_roles(name.rpartition("/")[0]) + get_stem(name)


def read_sidecars(layout: SidecarLayout, classes: list[str] | None) -> list[AnnotatedImage]:
    """Label the images of `layout`. `classes` name YOLO's indices if no file does.

    An image with no annotation file has no class, unless no image in its directory has one: those are unlabelled.
    """
    names = [name for name in walk_images(layout.image_root) if compute_key(name).startswith(layout.key_prefix)]
    files = [name for name in walk_files(layout.annotation_root) if compute_key(name).startswith(layout.key_prefix)]
    for extension in SIDECAR_EXTENSIONS:
        sidecars = match_sidecars(names, [name for name in files if name.lower().endswith(extension)], layout)
        if sidecars:
            break
    else:
        raise UserError(
            f"no VOC or YOLO file in {layout.annotation_root} has the name of an image in {layout.image_root}. "
            "Set `image_folder` (--image-folder) to the images' directory."
        )

    @cache
    def get_class_names(directory: Path) -> dict[int, str]:
        paths = [layout.names_path] if layout.names_path else iter_name_files(directory, layout.annotation_root)
        return next(filter(None, map(read_yolo_names, paths)), dict(enumerate(classes or ())))

    annotated_directories = {name.rpartition("/")[0] for name in sidecars}
    subsets = assign_subsets(names, layout)
    images = []
    for name in names:
        class_names: list[str] | None = [] if name.rpartition("/")[0] in annotated_directories else None
        if name in sidecars:
            path = layout.annotation_root / sidecars[name]
            class_names = read_voc(path) if extension == ".xml" else read_yolo(path, get_class_names(path.parent))
        images.append(AnnotatedImage(name, class_names, subsets[name]))
    return images


def match_sidecars(image_names: list[str], file_names: list[str], layout: SidecarLayout) -> dict[str, str]:
    """Return the annotation file of each image that has one: by key, or else by a stem that only one image has."""
    files_by_key: dict[str, str] = {}
    for file in file_names:
        files_by_key.setdefault(compute_key(file), file)
    sidecars = {name: files_by_key[key] for name in image_names if (key := compute_key(name)) in files_by_key}

    images_by_stem = defaultdict(list)
    for name in image_names:
        if name not in sidecars:
            images_by_stem[get_stem(name)].append(name)
    for file in sorted(set(file_names) - set(sidecars.values())) if images_by_stem else ():
        stem = get_stem(file)
        if stem not in images_by_stem and file.lower().endswith(".xml"):
            stem = get_stem(read_xml(layout.annotation_root / file).findtext("filename", "").replace("\\", "/"))
        candidates = images_by_stem.get(stem, [])
        if len(candidates) == 1:
            sidecars[candidates[0]] = file
    return sidecars


def iter_name_files(directory: Path, root: Path) -> Iterator[Path]:
    """Yield the files that may list YOLO's classes, from `directory` upwards, and above a `root` such as train/."""
    directory, top = (Path(os.path.abspath(path)) for path in (directory, root))  # noqa: PTH100
    for _ in range(MAX_PARENT_LEVELS):
        top = top.parent if is_layout_name(top.name) else top
    for parent in (directory, *directory.parents):
        if parent.is_relative_to(top):
            yield from (parent / name for name in list_file_names(parent) if name.lower().endswith(YOLO_NAME_SUFFIXES))


def assign_subsets(image_names: list[str], layout: SidecarLayout) -> dict[str, str]:
    """Return each image's subset or "", from its directory's name, or else from data.yaml or a list such as val.txt."""
    root = unwrap_archive(layout.annotation_root)
    entries = [
        (subset, directory / name)
        for directory in (root, root / "ImageSets" / "Main")
        if directory.is_dir()
        for name in list_file_names(directory)
        if re.fullmatch(r"[A-Za-z]+\d*\.txt", name) and (subset := parse_subset_name(name))
    ]
    config_path = layout.names_path or root / "data.yaml"
    if config_path.suffix.lower() in YAML_EXTENSIONS and config_path.is_file():
        for key, value in read_yaml(config_path).items():
            if key in ("train", "val", "test"):
                paths = value if isinstance(value, list) else [value]
                entries += [(str(parse_subset_name(key)), root / str(path)) for path in paths if path]

    subsets_by_stem: dict[str, str] = {}
    subsets_by_directory = {}
    # Training is applied last: `val` often repeats `train` where there is no validation subset.
    for subset, path in sorted(entries, key=lambda entry: ("test", "val", "labeled").index(entry[0])):
        if path.is_file():
            lines = read_text(path).replace("\\", "/").splitlines()
            subsets_by_stem |= dict.fromkeys(map(get_stem, lines), subset)
        else:
            subsets_by_directory[os.path.normpath(path)] = subset

    @cache
    def find_directory_subset(directory: str) -> str | None:
        parts = remove_roles(directory).removeprefix(layout.key_prefix).split("/")
        named_subset = next(filter(None, map(parse_subset_name, parts)), None)
        return named_subset or subsets_by_directory.get(os.path.normpath(layout.image_root / directory))

    return {
        name: find_directory_subset(name.rpartition("/")[0]) or subsets_by_stem.get(get_stem(name), "")
        for name in image_names
    }
