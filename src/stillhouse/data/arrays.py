"""Arrays too large for memory: written in blocks, and read through a memory map."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from stillhouse.errors import UserError

BLOCK_ROW_COUNT = 64  # rows in memory at once


class GrowingArray:
    """An append-only .npy file, which resumes after the first `keep_rows` rows of an existing one.

    It uses plain writes, which raise on a full disk where a write to a memory map would crash the process.
    """

    def __init__(self, path: Path, row_shape: Sequence[int], dtype: DTypeLike, keep_rows: int = 0) -> None:
        self.path = path
        self.row_shape = tuple(row_shape)
        self.dtype = np.dtype(dtype)
        self.row_count = keep_rows
        path.parent.mkdir(parents=True, exist_ok=True)
        if not keep_rows:
            path.unlink(missing_ok=True)  # a stale file has a valid header, and may be a link into DVC's cache
        with path.open("ab") as file:
            size = len(self._build_header()) + keep_rows * math.prod(row_shape) * self.dtype.itemsize
            if keep_rows and file.tell() < size:
                raise UserError(
                    f"{path} is shorter than the {keep_rows:,} rows of its checkpoint. "
                    "Delete its directory and run again."
                )
            file.truncate(size)

    def append(self, rows: np.ndarray) -> None:
        with self.path.open("ab") as file:
            file.write(np.ascontiguousarray(rows, self.dtype).data)
        self.row_count += len(rows)

    def finish(self) -> None:
        """Write the header last, so that a half-written file does not load."""
        with self.path.open("r+b") as file:
            file.write(self._build_header())

    def _build_header(self) -> bytes:
        # NumPy pads the header so that its length does not depend on the number of rows.
        fields = {"descr": self.dtype.str, "fortran_order": False, "shape": (self.row_count, *self.row_shape)}
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, fields)
        return header.getvalue()


def save_array(path: Path, array: np.ndarray) -> None:
    """Write `array` to the .npy file at `path`, replacing a link instead of writing through it."""
    file = GrowingArray(path, array.shape[1:], array.dtype)
    file.append(array)
    file.finish()


def copy_rows(source_path: Path, rows: np.ndarray, target_path: Path) -> None:
    """Write the rows of one .npy file at the indices `rows` to another."""
    array = map_array(source_path)
    file = GrowingArray(target_path, array.shape[1:], array.dtype)
    for start in range(0, len(rows), BLOCK_ROW_COUNT):
        file.append(array[rows[start : start + BLOCK_ROW_COUNT]])
    file.finish()


def keep_rows(path: Path, rows: np.ndarray) -> None:
    """Compact the .npy file at `path` in place to the rows at the ascending indices `rows`."""
    array = map_array(path)
    header_size = path.stat().st_size - array.nbytes
    with path.open("r+b") as file:
        for start in range(0, len(rows), BLOCK_ROW_COUNT):
            block = rows[start : start + BLOCK_ROW_COUNT]
            if block[-1] >= start + len(block):  # else they are in place already
                file.seek(header_size + start * array.strides[0])
                file.write(array[block].data)
    GrowingArray(path, array.shape[1:], array.dtype, keep_rows=len(rows)).finish()


def map_array(path: Path) -> np.ndarray:
    """Memory-map the .npy file at `path`, read-only."""
    try:
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} is damaged ({error}). Run `dvc repro` to restore it.") from None


class RowView:
    """A lazy, read-only concatenation of selected rows of several arrays. Rows are copied only on indexing."""

    def __init__(self, parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        """Each of `parts` is an array and the indices of its selected rows."""
        self.parts = parts
        self.offsets = np.cumsum([0, *(len(rows) for _, rows in parts)])
        first_array = parts[0][0]
        self.shape = (int(self.offsets[-1]), *first_array.shape[1:])
        self.dtype = first_array.dtype
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        indices = np.arange(*key.indices(len(self))) if isinstance(key, slice) else np.asarray(key)
        if not indices.ndim:
            index = range(len(self))[key]  # resolves a negative index, and checks the bounds
            return self[[index]][0]
        result = np.empty((len(indices), *self.shape[1:]), self.dtype)
        for (array, rows), offset in zip(self.parts, self.offsets, strict=False):
            is_in_part = (indices >= offset) & (indices < offset + len(rows))
            result[is_in_part] = array[rows[indices[is_in_part] - offset]]
        return result

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def select_rows(self, stride: int) -> RowView:
        return RowView([(array, rows[::stride]) for array, rows in self.parts])


def take_strided_rows(array: np.ndarray, stride: int) -> np.ndarray:
    """Return a view of every `stride`-th row. The stride restarts in each part of a RowView."""
    return cast("np.ndarray", array.select_rows(stride)) if isinstance(array, RowView) else array[::stride]


def take_sample(array: np.ndarray, count: int) -> np.ndarray:
    """Return at most `count` rows, evenly spaced because `array` may be sorted by class."""
    return array[np.linspace(0, len(array) - 1, min(count, len(array)), dtype=int)]
