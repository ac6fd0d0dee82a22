"""File utilities: atomic writes, JSON, checksums and content hashes."""

import csv
import hashlib
import io
import json
import os
import shutil
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from stillhouse.errors import UserError

FORMAT_VERSION = 4  # of models and records; a change needs a migration and new samples in tests/stored


def write_atomic(path: Path, content: str | bytes) -> None:
    """Write to a temporary file and rename it to `path`, creating the parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def append_missing_lines(path: Path, lines: Iterable[str]) -> None:
    """Append the `lines` that `path` does not contain. Its existing bytes are preserved."""
    content = path.read_bytes() if path.exists() else b""
    existing_lines = set(content.splitlines())
    missing_lines = [line for line in map(os.fsencode, lines) if line not in existing_lines]
    if missing_lines:
        separator = b"\n" if content and not content.endswith(b"\n") else b""
        write_atomic(path.resolve(), content + separator + b"\n".join(missing_lines) + b"\n")


def write_json(path: Path, value: Any) -> None:
    write_atomic(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path, default: Any = None) -> Any:
    """Return the parsed content of `path`, or `default` if the file is missing or is not valid JSON."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError, ValueError:
        return default


def check_format_version(version: int, path: Path) -> None:
    """Raise UserError if `version`, the format version stored in `path`, is from a later release."""
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade Stillhouse."
        )


def hash_value(value: Any) -> str:
    """Hash a JSON-serialisable `value` to 32 hexadecimal digits. The order of dictionary keys has no effect."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def list_files_under(path: Path) -> list[Path]:
    """List `path` itself if it is a file, or else its files recursively, without dotfiles and bytecode."""
    if path.is_file():
        return [path]
    return sorted(file for file in path.rglob("[!.]*") if file.is_file() and file.parent.name != "__pycache__")


def require_disk_space(byte_count: int, remedy: str) -> None:
    """Raise UserError, suggesting `remedy`, unless the working directory's disk has `byte_count` bytes free."""
    free_bytes = shutil.disk_usage(".").free
    if byte_count > free_bytes:
        raise UserError(
            f"this needs {byte_count / 1e9:.1f} GB of disk and {free_bytes / 1e9:.1f} GB is free. "
            f"Free some space, or {remedy}."
        )


def write_checked_bytes(path: Path, content: bytes) -> None:
    """Write `content` after its CRC-32, for a cache that must detect corruption."""
    write_atomic(path, zlib.crc32(content).to_bytes(4) + content)


def read_checked_bytes(path: Path) -> bytes:
    """Return the content that `write_checked_bytes` wrote, or empty bytes if `path` is missing or corrupt."""
    try:
        with path.open("rb") as file:
            checksum = file.read(4)
            content = file.read()
    except FileNotFoundError:
        return b""
    return content if zlib.crc32(content).to_bytes(4) == checksum else b""


def format_csv(column_names: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, column_names, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
