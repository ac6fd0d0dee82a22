"""Content hashes of files, cached by their stat metadata so that only modified files are read again."""

import os
from collections.abc import Iterable, Iterator
from itertools import batched
from pathlib import Path

import numpy as np

from stillhouse.files import hash_file, hash_value, read_checked_bytes, write_checked_bytes
from stillhouse.layout import ProjectLayout

CACHE_ROW = np.dtype([("stamp", "i8"), ("hash", "V16")])
BLOCK = 1024  # files in one vectorised lookup
MISSING_STAMP = -1  # of a missing file or a dangling symlink, whose hash is zeros; hash() never returns -1


def hash_files_cached(layout: ProjectLayout, paths: Iterable[str | Path], cache_name: str) -> Iterator[str]:
    """Return the hash of each of `paths`. Files unchanged since the last call with `cache_name` are not read."""
    cache_path = layout.cache_directory / "hashes" / f"{hash_value(cache_name)}.bin"
    cached_stamps, cached_hashes = load_hash_cache(cache_path)
    buffer = bytearray()
    has_new_hashes = False
    for block in batched(paths, BLOCK, strict=False):
        rows = np.zeros(len(block), CACHE_ROW)
        rows["stamp"] = [get_file_stamp(path) for path in block]
        cache_indices = cached_stamps.searchsorted(rows["stamp"]).clip(max=len(cached_stamps) - 1)
        is_cached = cached_stamps[cache_indices] == rows["stamp"]
        rows["hash"][is_cached] = cached_hashes[cache_indices[is_cached]]
        for index in np.flatnonzero(~is_cached & (rows["stamp"] != MISSING_STAMP)):
            rows["hash"][index] = bytes.fromhex(hash_file(Path(block[index])))
            has_new_hashes = True
        buffer += rows.tobytes()
    table = np.frombuffer(buffer, CACHE_ROW)
    if has_new_hashes:
        write_checked_bytes(cache_path, table[table["stamp"].argsort()].tobytes())
    return (value.tobytes().hex() for value in table["hash"])


def hash_file_cached(layout: ProjectLayout, path: Path) -> str:
    """Return the hash of `path` from a cache of its own, so that all the stages that use the file read it once."""
    return next(hash_files_cached(layout, [path], str(path)))


def get_file_stamp(path: str | Path) -> int:
    """Hash the stat fields that change when the file is written or replaced."""
    try:
        stat = os.stat(path)  # noqa: PTH116 (making a Path takes longer than the call)
    except FileNotFoundError:
        return MISSING_STAMP
    return hash((stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


def load_hash_cache(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted stamps and their hashes. A missing or corrupt cache gives one row, so lookups can index it."""
    content = read_checked_bytes(path)
    table = np.frombuffer(content, CACHE_ROW) if content else np.array([(MISSING_STAMP, bytes(16))], CACHE_ROW)
    return table["stamp"].copy(), table["hash"]
