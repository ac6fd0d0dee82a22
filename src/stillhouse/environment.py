"""Temporary overrides of environment variables."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def override_environment_variable(name: str, value: str) -> Iterator[None]:
    """Set the variable `name` to `value` inside the context, and restore or unset it on exit."""
    previous_value = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if previous_value is None:
            del os.environ[name]
        else:
            os.environ[name] = previous_value
