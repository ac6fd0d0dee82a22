"""Repair DVC's state: its lock files after an interrupted write, and its cache after garbage collection."""

import hashlib
from pathlib import Path

from ruamel.yaml import YAML, YAMLError

from stillhouse.files import read_json
from stillhouse.layout import ProjectLayout


def cache_metrics(layout: ProjectLayout) -> None:
    """Add the outputs that git tracks to DVC's cache.

    `dvc gc -w` removes them from it, and the run cache cannot restore a stage without them.
    """
    default_cache = layout.root / ".dvc/cache/files/md5"
    uncached_files: dict[Path, str] = {}
    for file in [*layout.root.glob("outputs/*/*/metrics.json"), *layout.root.glob("outputs/*/*/history.csv")]:
        md5 = hashlib.md5(file.read_bytes(), usedforsecurity=False).hexdigest()
        if not (default_cache / md5[:2] / md5[2:]).exists():
            uncached_files[file] = md5
    if uncached_files:
        from dvc.repo import Repo

        with Repo(str(layout.root)) as repository:
            for file, md5 in uncached_files.items():
                repository.cache.local.add(str(file), repository.fs, md5)


def repair_dvc_files(layout: ProjectLayout) -> list[str]:
    """Remove a corrupt rwlock or dvc.lock, and return a message for each repair.

    DVC rewrites both files in place, and does not start if it was interrupted while writing either.
    """
    messages = []
    rwlock_path = layout.root / ".dvc/tmp/rwlock"
    if rwlock_path.exists() and read_json(rwlock_path) is None:
        rwlock_path.unlink()
        messages.append(f"Removed the half-written {rwlock_path}.")

    lockfile_path = layout.root / "dvc.lock"
    if lockfile_path.exists():
        from dvc.schema import COMPILED_LOCKFILE_SCHEMA
        from voluptuous import Invalid

        try:
            COMPILED_LOCKFILE_SCHEMA(YAML(typ="safe").load(lockfile_path) or {"schema": "2.0"})
        except YAMLError, Invalid:
            layout.state_directory.mkdir(exist_ok=True)
            lockfile_path.replace(layout.state_directory / "damaged-dvc.lock")
            messages.append(
                f"Moved the damaged {lockfile_path} to {layout.state_directory}. "
                "`dvc repro` rebuilds it from DVC's run cache."
            )
    return messages
