"""Run git commands."""

import subprocess
from pathlib import Path


def run_git(directory: Path, *arguments: str) -> str | None:
    """Run git with `arguments` in `directory`. Returns its stdout, or None if it failed."""
    result = subprocess.run(
        ["git", *arguments], cwd=directory, capture_output=True, text=True, errors="surrogateescape"
    )
    return None if result.returncode else result.stdout.rstrip("\n")


def add_to_index(path: Path) -> None:
    """Add `path` to git's index, so that the next commit includes it whichever files the user adds."""
    # During an experiment DVC detaches HEAD and manages the index itself.
    is_head_detached = run_git(path.parent, "symbolic-ref", "-q", "HEAD") is None
    if not is_head_detached:
        run_git(path.parent, "add", "--force", "--", path.name)
