"""Write the same multi-label data in the forms that users have. `labels` maps an image's file name to its classes."""

import json
from pathlib import PurePath


def write_files(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)


def list_classes(labels):
    """In reverse order, since a file's own order of classes must not matter."""
    return sorted({name for names in labels.values() for name in names}, reverse=True)


def format_cells(labels, format_cell):
    return "path,labels\n" + "".join(f'{image},"{format_cell(names)}"\n' for image, names in labels.items())


def format_rows(labels):
    return "path,label\n" + "".join(f"{image},{name}\n" for image, names in labels.items() for name in names or [""])


def format_one_hot(labels, present="1", absent="0"):
    classes = list_classes(labels)
    rows = [[image, *(present if name in names else absent for name in classes)] for image, names in labels.items()]
    return "".join(",".join(row) + "\n" for row in [["path", *classes], *rows])


def format_coco(labels, classes):
    pairs = [(index, name) for index, names in enumerate(labels.values()) for name in names * 2]
    return json.dumps(
        {
            "images": [{"id": index, "file_name": image} for index, image in enumerate(labels)],
            "categories": [{"id": 3 * index, "name": name} for index, name in enumerate(["unused", *classes])],
            "annotations": [{"image_id": index, "category_id": 3 * classes.index(name) + 3} for index, name in pairs],
        }
    )


def format_cvat(labels):
    shapes = {image: "".join(f'<box label="{name}"/>' for name in names) for image, names in labels.items()}
    images = "".join(f'<image name="{image}">{text}</image>' for image, text in shapes.items())
    return f"<annotations>{images}</annotations>"


def create_voc_files(labels, directory):
    """An image with no class gets no file."""
    template = "<object><name>{}</name><part><name>head</name></part></object>"
    return {
        f"{directory}/{PurePath(image).stem}.xml": f"<annotation>{''.join(map(template.format, names))}</annotation>"
        for image, names in labels.items()
        if names
    }


def create_yolo_files(labels, directory, classes):
    """An image with no class gets no file."""
    return {
        f"{directory}/{PurePath(image).stem}.txt": "".join(f"{classes.index(name)} .5 .5 .1 1e-2\r\n" for name in names)
        for image, names in labels.items()
        if names
    }
