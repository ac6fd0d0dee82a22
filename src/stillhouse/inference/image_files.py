"""List the image files in a directory tree, without hidden and system files, and interpret their names."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

SUPPORTED_EXTENSIONS = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".pjpeg", ".mpo", ".png", ".apng", ".webp", ".gif", ".avif"),
    *(".bmp", ".dib", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".jpx", ".qoi", ".pcx", ".tga"),
    *(".heic", ".heif", ".hif"),
}
# Listed too, so that they give an error instead of vanishing from the data.
UNSUPPORTED_EXTENSIONS = {".jxl"}
# Created by archivers, operating systems and storage appliances. In lower case.
SYSTEM_DIRECTORIES = {
    *("__macosx", "__pycache__", "$recycle.bin", "recycler", "system volume information", "lost+found"),
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb", "network trash folder"),
}
SYSTEM_FILES = {"Thumbs.db", "desktop.ini"}
UNLABELED_NAMES = {"unlabeled", "unlabelled", "_unlabeled", "_unlabelled"}  # as FiftyOne and Roboflow export them
SUBSET_WORDS = {
    "labeled": {"train", "training", "trainset"},
    "val": {"val", "valid", "validation", "validate", "valset", "dev", "eval"},
    "test": {"test", "testing", "testset"},
}


def walk_images(directory: Path) -> Iterator[str]:
    """The paths of the images below `directory`, relative to it."""
    return filter(is_image, walk_files(directory))


def walk_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """The paths of the files below `directory`, relative to it. `ancestors` are the resolved directories above it."""
    resolved = directory.resolve()
    if resolved in ancestors:  # a symlink cycle
        return
    for child, is_directory in list_children(directory):
        if is_directory:
            yield from (f"{child}/{name}" for name in walk_files(directory / child, (*ancestors, resolved)))
        else:
            yield child


def list_children(directory: Path) -> Iterator[tuple[str, bool]]:
    """The sorted names in `directory`, each with whether it is a directory."""
    names = []
    directories = set()
    for child in os.scandir(directory):
        if child.name[0] != "." and child.name.lower() not in SYSTEM_DIRECTORIES and child.name not in SYSTEM_FILES:
            names.append(child.name)
            if child.is_dir():
                directories.add(child.name)
    names.sort(key=normalize_name)
    return ((name, name in directories) for name in names)


def is_image(name: str) -> bool:
    extension = name[name.rfind(".") :].lower()
    return extension in SUPPORTED_EXTENSIONS or extension in UNSUPPORTED_EXTENSIONS


def parse_subset_name(name: str) -> str | None:
    """The subset that a name such as `Training`, `seg_test` or `val2017` stands for."""
    words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
    subsets = [subset for subset, keywords in SUBSET_WORDS.items() if words & keywords]
    return subsets[0] if len(subsets) == 1 else None


def normalize_name(text: str) -> str:
    """`text` in NFC, stripped: macOS stores accents decomposed, and spreadsheet cells can have outer whitespace."""
    return unicodedata.normalize("NFC", text).strip()
