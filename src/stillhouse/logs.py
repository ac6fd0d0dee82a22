"""The `stillhouse` logger: information goes to stdout as plain lines, and warnings go to stderr with a prefix."""

import logging
import sys
from collections.abc import Iterable

WARNING_PREFIX = "warning: "


class ConsoleHandler(logging.Handler):
    """Looks the streams up for each record, since notebooks and progress bars replace them."""

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        stream = sys.stderr if is_warning else sys.stdout
        prefix = WARNING_PREFIX if is_warning else ""
        stream.write(f"{prefix}{self.format(record)}\n")
        stream.flush()


def configure_logging() -> None:
    """Configure only the `stillhouse` logger, not the root logger. Raising its level silences the package."""
    logger = logging.getLogger("stillhouse")
    logger.addHandler(ConsoleHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def log_messages(logger: logging.Logger, messages: Iterable[str]) -> None:
    """Log messages that a function returned. Those that start with WARNING_PREFIX are warnings."""
    for message in messages:
        level = logging.WARNING if message.startswith(WARNING_PREFIX) else logging.INFO
        logger.log(level, message.removeprefix(WARNING_PREFIX))
