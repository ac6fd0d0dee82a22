"""Per-image tables and their CSV files. An image is identified by its `path`, and by its `row` in a `subset`."""

from pathlib import Path

import numpy as np
import pandas as pd

from stillhouse.csv_escaping import escape_text, unescape_text
from stillhouse.data.class_names import NEGATIVE_LABEL
from stillhouse.data.label_sets import LABEL_SEPARATOR
from stillhouse.data.prepared import SUBSETS, PreparedDataset
from stillhouse.errors import UserError
from stillhouse.inference.predictor import PROBABILITY_PREFIX

DECIMAL_COUNT = 4
NUMERIC_COLUMNS = ("row", "confidence", "label_probability", "likeness")
GUESS_COLUMNS = ("guess", "guess_2", "guess_3")
CLASS_COLUMNS = ("label", "prediction", "missing", "surplus", *GUESS_COLUMNS)


def list_images(data: PreparedDataset, files_csv: Path) -> dict[str, pd.DataFrame]:
    """A table of `path`, `subset`, `row` and `label` for each subset, with the paths from `files_csv`.

    The path is empty for a source without image files, such as the demos.
    """
    files = read_list(files_csv)
    tables = {}
    for subset in SUBSETS:
        paths = files["path"][files["subset"] == subset].to_numpy()
        labels = data.get_labels(subset)
        table = pd.DataFrame({"row": np.arange(len(data.get_images(subset))), "subset": subset})
        table["path"] = pd.Series(paths if len(paths) else "", table.index, object)
        table["label"] = "" if labels is None else get_class_names(labels, data.classes)
        tables[subset] = table[["path", "subset", "row", "label"]]
    return tables


def get_class_names(labels: np.ndarray, classes: list[str]) -> pd.Categorical:
    """Map the labels of either task to text. For class indices, the result's `codes` are the indices."""
    if labels.ndim == 2:
        return join_class_names(labels, classes, NEGATIVE_LABEL)
    return pd.Categorical.from_codes(labels, pd.Index(classes, object))


def join_class_names(memberships: np.ndarray, classes: list[str], empty_text: str) -> pd.Categorical:
    """Join the `classes` of each row of `memberships`, (image_count, class_count). Zeros alone give `empty_text`."""
    names = np.array(classes, object)
    labels = [LABEL_SEPARATOR.join(names[row.nonzero()]) or empty_text for row in np.asarray(memberships)]
    codes, categories = pd.factorize(np.array(labels, object))
    return pd.Categorical.from_codes(codes, pd.Index(categories, object))


def write_list(path: Path, table: pd.DataFrame) -> None:
    """Write `table` as CSV, with class names escaped so that a spreadsheet does not evaluate them."""
    escaped_columns = {name: table[name].map(escape_text) for name in CLASS_COLUMNS if name in table}
    table = table.assign(**escaped_columns)
    table.to_csv(path, index=False, float_format=f"%.{DECIMAL_COUNT}f", lineterminator="\r\n", errors="surrogateescape")


def read_list(path: Path, max_rows: int | None = None) -> pd.DataFrame:
    """Read a file that `write_list` wrote. Class names such as `007` and `NA` stay strings."""
    if not path.exists():
        raise UserError(f"{path} does not exist yet. Run `dvc repro` first.")
    table = pd.read_csv(path, dtype=object, na_filter=False, nrows=max_rows, encoding_errors="surrogateescape")
    numeric_names = [name for name in table.columns if name in NUMERIC_COLUMNS or name.startswith(PROBABILITY_PREFIX)]
    numeric_columns = {name: pd.to_numeric(table[name]) for name in numeric_names}
    class_columns = {name: table[name].map(unescape_text) for name in CLASS_COLUMNS if name in table}
    return table.assign(**numeric_columns, **class_columns)
