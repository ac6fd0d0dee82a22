"""Warnings about models that did not become `current`. They are stored, so each run repeats them without MLflow."""

import logging
from functools import cache

from stillhouse.files import read_json, write_json
from stillhouse.layout import ProjectLayout

logger = logging.getLogger(__name__)

FILE_NAME = "registry-warnings.json"


def save_registry_warnings(layout: ProjectLayout, messages: list[str]) -> None:
    """Replace the stored warnings with `messages`, and log those that are new."""
    path = layout.state_directory / FILE_NAME
    previous_messages = read_json(path, [])
    write_json(path, messages)
    for message in messages:
        if message not in previous_messages:
            log_warning_once(message)


def log_registry_warnings(layout: ProjectLayout) -> None:
    for message in read_json(layout.state_directory / FILE_NAME, []):
        log_warning_once(message)


@cache
def log_warning_once(message: str) -> None:
    logger.warning(message)
