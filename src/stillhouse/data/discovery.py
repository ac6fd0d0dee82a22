"""List the image files and labels of each subset, from class directories, label files or annotations."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Literal

from stillhouse.config import ImagesConfig
from stillhouse.config.base import MAX_IMAGES
from stillhouse.data.annotation_layouts import (
    SidecarLayout,
    find_annotation_files,
    find_sidecar_layout,
    is_annotation_directory,
    list_image_directories,
    read_sidecars,
)
from stillhouse.data.class_names import MULTILABEL_REMEDY, NEGATIVE_LABEL
from stillhouse.data.image_listing import ImageFiles, LabelForm, LabelRow
from stillhouse.data.label_delimiters import DELIMITER_OPTION, separate_labels
from stillhouse.data.label_files import NO_SPLIT_COLUMN, find_label_file, read_label_file
from stillhouse.data.label_sets import join_label
from stillhouse.errors import UserError, format_error_list
from stillhouse.inference.image_files import (
    UNLABELED_NAMES,
    is_image,
    list_children,
    normalize_name,
    parse_subset_name,
    walk_files,
)
from stillhouse.layout import ProjectLayout

type ClassLevel = Literal["top", "leaf"]

UNSUPPORTED_TYPE_REASON = "skipped: not a type of image that is read"
NO_LABEL_REASON = "skipped: has no label; give its directory as `unlabeled` to learn from it"
NO_CLASS_REASON = "skipped: not in a class directory"
SPLIT_REMEDY = "Set `labeled`, `val` and `test` (--labeled, --val, --test) to the parents of the class directories."


def list_subsets(settings: ImagesConfig, root: Path, is_multilabel: bool = False) -> dict[str, ImageFiles]:
    """List each given subset, in the order test, val, labeled, unlabeled. Paths are resolved against `root`."""
    reader = SourceReader(settings, root, is_multilabel)
    configured_paths = {"test": settings.test, "val": settings.val, "labeled": settings.labeled}
    sources = {subset: _resolve_source(path, root) for subset, path in configured_paths.items() if path}
    labeled_path = sources.get("labeled")
    split_sources = reader.find_split_sources(labeled_path, requires_training=True) if labeled_path else {}
    _reject_duplicate_subsets(sources, split_sources)
    sources = {subset: reader.find_labels(source, subset) for subset, source in (sources | split_sources).items()}
    reader.reject_unused_options(sources.values())

    unlabeled_path = _resolve_source(settings.unlabeled, root) if settings.unlabeled else None
    source_paths = {path.resolve() for path in (*sources.values(), unlabeled_path) if path}
    subsets: dict[str, ImageFiles] = {}
    for source_subset, source in sources.items():
        source_files = reader.list_source(source, source_subset, source_paths, allows_empty=source_subset != "labeled")
        for subset, files in source_files.items():
            if subset == source_subset or subset not in sources:
                subsets[subset] = _validate_files(files, source)
            elif sources[subset].resolve() != source.resolve():
                remedy = f", or set `split_column` (--split-column) to {NO_SPLIT_COLUMN}"
                raise UserError(
                    f"there are two {subset} subsets, {sources[subset]} and the images that {source} marks as such. "
                    f"Remove `{subset}` (--{subset}){'' if files.label_form == 'annotations' else remedy}."
                )

    subsets = {subset: subsets[subset] for subset in configured_paths if subset in subsets}
    if labeled_path and split_sources and all(path.is_dir() for path in split_sources.values()):
        outside_files = _list_files_outside(labeled_path, list(split_sources.values()))
        subsets["labeled"] = replace(subsets["labeled"], skip_reasons=subsets["labeled"].skip_reasons | outside_files)
    if is_multilabel:
        subsets = separate_labels(subsets, settings)
    if unlabeled_path:
        subsets["unlabeled"] = _list_unlabeled_files(unlabeled_path)
    return subsets


def list_labeled_subsets(settings: ImagesConfig, root: Path, is_multilabel: bool = False) -> dict[str, ImageFiles]:
    """List the subsets of `settings.labeled` for evaluation, which needs neither a training subset nor every class."""
    reader = SourceReader(settings, root, is_multilabel)
    source = _resolve_source(str(settings.labeled), root)
    sources = reader.find_split_sources(source, requires_training=False) or {"labeled": source}
    sources = {subset: reader.find_labels(path, subset) for subset, path in sources.items()}
    reader.reject_unused_options(sources.values())
    subsets: dict[str, ImageFiles] = {}
    for subset, path in sources.items():
        subsets |= reader.list_source(path, subset, excluded_paths=(), allows_empty=True)
    _validate_files(max(subsets.values(), key=len), source)
    subsets = {subset: files for subset, files in subsets.items() if files}
    return separate_labels(subsets, settings) if is_multilabel else subsets


class SourceReader:
    """Interprets a source, which is a path that was given as `labeled`, `val` or `test`."""

    def __init__(self, settings: ImagesConfig, root: Path, is_multilabel: bool) -> None:
        self.settings = settings
        self.is_multilabel = is_multilabel
        self.image_directory = _resolve_source(settings.image_folder, root) if settings.image_folder else None
        if self.image_directory and not self.image_directory.is_dir():
            raise UserError(f"`image_folder` (--image-folder): {self.image_directory} is not a directory.")
        self.find_sidecar_layout = cache(partial(find_sidecar_layout, image_directory=self.image_directory))

    def find_split_sources(self, source: Path, requires_training: bool) -> dict[str, Path]:
        """Return the directory or the COCO file of each subset, if the directory `source` has one for each."""
        if not source.is_dir() or self.find_sidecar_layout(source):
            return {}
        paths = find_annotation_files(source)
        if requires_training and paths and "labeled" not in paths:
            raise UserError(f"{source} has no annotations for training. Set `labeled` (--labeled) to one file.")
        return paths or find_split_directories(source, requires_training)

    def find_labels(self, source: Path, subset: str) -> Path:
        """Return the file in `source` that has the labels of `subset`, or else `source`."""
        if not source.is_dir() or self.find_sidecar_layout(source):
            return source
        if label_file := find_label_file(source):
            return label_file
        paths = find_annotation_files(source)
        if len(paths) > 1 and subset not in paths:
            raise UserError(f"{source} has no annotations for {subset}. Set `{subset}` (--{subset}) to one file.")
        return paths.get(subset) or paths.get("labeled") or source

    def reject_unused_options(self, sources: Collection[Path]) -> None:
        if self.settings.label_delimiter and not self.is_multilabel:
            raise UserError(f"{DELIMITER_OPTION} has no effect with one label for each image. {MULTILABEL_REMEDY}")
        if not all(source.is_dir() for source in sources):
            return
        for key in ("image_folder", "path_column", "label_column", "split_column"):
            is_used = key == "image_folder" and any(map(self.find_sidecar_layout, sources))
            if getattr(self.settings, key) and not is_used:
                raise UserError(f"`{key}` (--{key.replace('_', '-')}) has no effect without a label file; remove it.")

    def list_source(
        self, source: Path, subset: str, excluded_paths: Collection[Path], allows_empty: bool
    ) -> dict[str, ImageFiles]:
        """List `subset` and, if it is `labeled` and the labels specify a split, val and test too.

        `excluded_paths` and `allows_empty` are as for `list_class_directories`.
        """
        if layout := self.find_sidecar_layout(source):
            rows = self.read_sidecar_rows(layout, excluded_paths)
            return _group_rows(rows, layout.image_root, subset, "annotations")
        if source.is_dir():
            directory = unwrap_directory(source)
            return {subset: list_class_directories(directory, self.settings.class_level, excluded_paths, allows_empty)}
        directory = source.parent
        if source.suffix.lower() == ".json" and is_annotation_directory(directory, (".json",)):
            directory = directory.parent
        directory = self.image_directory or directory
        rows, form = read_label_file(source, directory, self.settings, self.is_multilabel)
        return _group_rows(rows, directory, subset, form)

    def read_sidecar_rows(self, layout: SidecarLayout, excluded_paths: Collection[Path]) -> list[LabelRow]:
        resolved_root = layout.image_root.resolve()
        inner_paths = [path.relative_to(resolved_root) for path in excluded_paths if resolved_root in path.parents]
        excluded_prefixes = tuple(f"{path.as_posix()}/" for path in inner_paths)
        images = read_sidecars(layout, self.settings.classes)
        has_split = len({image.subset for image in images if image.class_names is not None}) > 1
        rows = []
        errors = []
        for image in images:
            if image.class_names is None and image.name.startswith(excluded_prefixes):
                continue
            names = sorted(set(image.class_names or ()))
            label = join_label(names) if names or (self.is_multilabel and image.class_names is not None) else ""
            rows.append(LabelRow(image.name, label, "", image.subset if has_split else "", line=0))
            if len(names) > 1 and not self.is_multilabel:
                errors.append(f"{image.name}: {', '.join(names)}")
        if errors:
            message = format_error_list(
                f"{len(errors):,} images in {layout.image_root} have several labels:", errors, 10
            )
            raise UserError(f"{message}\n{MULTILABEL_REMEDY}")
        return rows


def sample_paths(subset_files: dict[str, ImageFiles], count: int) -> list[str]:
    """Return about `count` paths, evenly spaced over all subsets."""
    step = max(1, sum(map(len, subset_files.values())) // count)
    return [str(files.directory / name) for files in subset_files.values() for name in files.names[::step]]


def _resolve_source(path: str, root: Path) -> Path:
    return ProjectLayout(root, root).resolve_existing_path(path)


def _reject_duplicate_subsets(sources: dict[str, Path], split_directories: dict[str, Path]) -> None:
    for subset in ("test", "val"):
        configured = sources.get(subset)
        detected = split_directories.get(subset)
        if configured and detected and configured.resolve() not in (detected.resolve(), detected.parent.resolve()):
            raise UserError(
                f"there are two {subset} subsets, {detected} and {configured}. Remove `{subset}` (--{subset}), "
                f"or set `labeled` (--labeled) to {split_directories['labeled']}."
            )


def _validate_files(files: ImageFiles, source: Path) -> ImageFiles:
    if not files and NO_LABEL_REASON in files.skip_reasons.values():
        raise UserError(f"no image in {source} has a label. Give the images' directory as `unlabeled` (--unlabeled).")
    if not files:
        example = f", only files like {next(iter(files.skip_reasons))}" if files.skip_reasons else ""
        raise UserError(f"{source} holds no images{example}.")
    if len(files) > MAX_IMAGES:
        raise UserError(f"{source} holds {len(files):,} images; the limit is {MAX_IMAGES:,}.")
    return files


def _list_unlabeled_files(directory: Path) -> ImageFiles:
    if not directory.is_dir():
        raise UserError(f"`unlabeled` (--unlabeled): {directory} is not a directory.")
    names = []
    skip_reasons = {}
    for name in walk_files(directory):
        if is_image(name):
            names.append(name)
        else:
            skip_reasons[str(directory / name)] = UNSUPPORTED_TYPE_REASON
    empty_values = [""] * len(names)
    return _validate_files(ImageFiles(directory, names, empty_values, empty_values, skip_reasons), directory)


def _group_rows(rows: list[LabelRow], directory: Path, subset: str, form: LabelForm) -> dict[str, ImageFiles]:
    """Group the `rows` of a source that was given as `subset`. Their names are relative to `directory`."""
    labeled_rows = [row for row in rows if row.label]
    skip_reasons = {str(directory / row.name): NO_LABEL_REASON for row in rows if not row.label}

    rows_by_subset: dict[str, list[LabelRow]] = {subset: []}
    for row in labeled_rows:
        rows_by_subset.setdefault(row.subset or subset, []).append(row)
    if subset != "labeled":  # a file that is given as `test` may mark its rows `valid`
        rows_by_subset = {subset: rows_by_subset[subset] or labeled_rows}

    subset_files = {}
    for name, subset_rows in rows_by_subset.items():
        names = [row.name for row in subset_rows]
        labels = [row.label for row in subset_rows]
        groups = [row.group for row in subset_rows]
        subset_files[name] = ImageFiles(directory, names, labels, groups, skip_reasons, form)
    return subset_files


def list_class_directories(
    root: Path, class_level: ClassLevel, excluded_paths: Collection[Path], allows_empty: bool
) -> ImageFiles:
    """List the images below `root`, labelled by their directories.

    Args:
        class_level: Whether the class is the top or the innermost directory of an image's path.
        excluded_paths: The resolved paths of other subsets, which may be inside `root`.
        allows_empty: Whether a class directory may have no images.
    """
    children = [
        (name, is_directory)
        for name, is_directory in list_children(root)
        if not (is_directory and (root / name).resolve() in excluded_paths)
    ]
    directory_names = {name for name, is_directory in children if is_directory}
    names = []
    labels = []
    errors = []
    skip_reasons: dict[str, str] = {}
    for child, is_directory in children:
        files = [f"{child}/{name}" for name in walk_files(root / child)] if is_directory else [child]
        images = [name for name in files if is_image(name)]
        skip_reasons |= {str(root / name): UNSUPPORTED_TYPE_REASON for name in files if not is_image(name)}
        if not is_directory:
            if images:
                errors.append(f"{child}: not inside a class directory")
            continue
        if child.lower() in UNLABELED_NAMES:
            skip_reasons |= {str(root / name): NO_LABEL_REASON for name in images}
            continue

        subdirectory_names = {name.split("/")[1] for name in images if name.count("/") > 1}
        repeated_names = sorted(directory_names & (subdirectory_names - {child}))
        if not images and not allows_empty:
            example = f", only files like {files[0]}" if files else ""
            errors.append(f"{child}: this class has no images{example}")
        elif len(repeated_names) > 1:
            errors.append(f"{child}: an extra level, which holds {', '.join(repeated_names[:5])} again; move it away")
        for name in images:
            class_name = child if class_level == "top" else name.split("/")[-2]
            names.append(name)
            labels.append(normalize_name(class_name) or class_name)
    if errors:
        message = format_error_list(f"{root} must hold one directory of images for each class:", errors)
        if any(is_image(child) for child, is_directory in children if not is_directory):
            message += f"\nIn a multi-label data set, images with no class go in a directory called {NEGATIVE_LABEL}."
        raise UserError(message)
    return ImageFiles(root, names, labels, [""] * len(names), skip_reasons)


def unwrap_directory(root: Path) -> Path:
    """Descend through an archive's wrapper directories, which hold one directory of directories and no image."""
    children = [(name, is_directory) for name, is_directory in list_children(root) if is_directory or is_image(name)]
    if len(children) != 1:
        return root
    name, is_directory = children[0]
    if is_directory and any(is_subdirectory for _, is_subdirectory in list_children(root / name)):
        return unwrap_directory(root / name)
    return root


def choose_class_level(names: list[str]) -> ClassLevel | None:
    """Infer `class_level` from the relative image paths `names`. Returns None if there is no ambiguity.

    Inner directories with digits in their names are assumed to be sessions, dates or objects, and others classes.
    """
    directories = {tuple(name.split("/")[:-1]) for name in names}
    top_count = len({parts[0] for parts in directories if parts})
    if len(directories) == top_count or min(map(len, directories)) < 2:
        return None
    leaves = Counter(parts[-1] for parts in directories)
    if any(character.isdigit() for leaf in leaves for character in leaf):
        return "top"
    if max(leaves.values()) == 1:
        return "leaf"
    top_names = sorted({parts[0] for parts in directories})
    raise UserError(
        f"the classes could be the top directories ({', '.join(top_names[:5])}) or the innermost ones "
        f"({', '.join(sorted(leaves)[:5])}). Give --class-level top or --class-level leaf."
    )


def find_split_directories(root: Path, requires_training: bool = True) -> dict[str, Path]:
    """Return the directory of each labelled subset, if `root` is split into directories such as train, valid and test.

    The result is empty if `root` holds class directories, of which one may be called `train`.
    """
    directories = [path for path in list_image_directories(root) if path.name.lower() not in UNLABELED_NAMES]
    if len(directories) == 1 and not parse_subset_name(directories[0].name):  # an archive's wrapper directory
        return find_split_directories(directories[0], requires_training)

    subsets = set()
    labeled_directories = []
    other_names = []
    for directory in directories:
        subset = parse_subset_name(directory.name)
        if not subset:
            other_names.append(directory.name)
            continue
        subsets.add(subset)
        unwrapped = _unwrap_subset_directory(directory)
        if list_image_directories(unwrapped) or find_label_file(unwrapped):
            labeled_directories.append((subset, unwrapped))
        elif find_annotation_files(directory):
            labeled_directories.append((subset, directory))

    if len(subsets) > 1 and not other_names and not labeled_directories:
        names = ", ".join(directory.name for directory in directories)
        raise UserError(
            f"{root} holds the subsets {names}, with no class directories in them. "
            "If a label file has the labels, give that as `labeled` (--labeled)."
        )
    if not labeled_directories or (other_names and len(subsets) < 2):
        return {}
    if other_names:
        names = ", ".join(other_names[:5])
        raise UserError(f"{root} seems to be split into subsets, but also holds {names}. {SPLIT_REMEDY}")
    split_directories = dict(labeled_directories)
    if len(split_directories) < len(labeled_directories) or (requires_training and "labeled" not in split_directories):
        names = ", ".join(str(directory.relative_to(root)) for _, directory in labeled_directories)
        raise UserError(f"{root} holds subsets ({names}) whose roles are ambiguous. {SPLIT_REMEDY}")
    return split_directories


def _unwrap_subset_directory(directory: Path) -> Path:
    """Descend into train/train or train/images, which archives often contain."""
    inner = list_image_directories(directory)
    if len(inner) == 1 and inner[0].name.lower() in (directory.name.lower(), "images"):
        return inner[0]
    return directory


def _list_files_outside(root: Path, directories: list[Path]) -> dict[str, str]:
    """Return skip reasons for files outside `directories`, such as a README or an unlabelled test directory."""
    inside = tuple(f"{directory.relative_to(root).as_posix()}/" for directory in directories)
    outside = (name for name in walk_files(root) if not name.startswith(inside))
    return {str(root / name): NO_CLASS_REASON if is_image(name) else UNSUPPORTED_TYPE_REASON for name in outside}
