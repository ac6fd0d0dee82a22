"""Errors that a user can act on: one line with the cause and the remedy, and no traceback."""

import errno
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

FAILED_CHECK_STATUS = 3  # of a worse model or of drift; errors exit with 1, and invalid options with 2


class UserError(Exception):
    """A problem with the settings, the data or the machine. Its message is shown without a traceback."""


def format_error_list(heading: str, items: Sequence[str], max_items: int = 50) -> str:
    """Return `heading` and one indented line for each item. Items beyond the first `max_items` are only counted."""
    lines = [heading, *items[:max_items]]
    if len(items) > max_items:
        lines.append(f"and {len(items) - max_items} more")
    return "\n  ".join(lines)


def get_first_line(error: Exception) -> str:
    """Return the first line of the message of `error`, or its class name if the message is empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def describe_download_failure(error: Exception) -> str:
    """Return one line with the cause and the remedy, which the hub's libraries put in later lines of `error`."""
    text = str(error).lower()
    if "gated" in text or re.search(r"\b40[13]\b", text):
        return (
            "the hub refused access. If the name is right, the model is gated or private: accept its terms on "
            "huggingface.co, and log in with `hf auth login` or HF_TOKEN."
        )
    if type(error).__name__ in ("SafetensorError", "UnpicklingError", "EOFError"):
        return (
            f"its weights are cut short, or are a git-lfs pointer ({get_first_line(error)}). Run `git lfs pull` in a "
            "cloned directory, or delete a download from ~/.cache/huggingface/hub."
        )
    return get_first_line(error)


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Exit with a message and no traceback on Ctrl-C and on the errors that `describe_error` recognises."""
    try:
        yield
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to resume.", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        message = describe_error(error)
        if not message:
            raise
        sys.exit(f"error: {message}")


def describe_error(error: Exception) -> str | None:
    """Return a message for the user, or None if `error` may be a bug and needs its traceback."""
    text = str(error)
    if isinstance(error, UserError):
        return text
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"the disk is full ({error.strerror}). Free some space, for example with `dvc gc -w`, and run again."
    if type(error).__name__ == "OperationalError" and "disk is full" in text:  # raised by SQLite
        return describe_error(OSError(errno.ENOSPC, "no space for a database"))
    if isinstance(error, PermissionError):
        return f"no permission to use {error.filename}."
    # torch reports failed allocations as plain RuntimeErrors.
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return "out of memory. Lower batch_size, the image size or the model's size in params.yaml."
    return None
