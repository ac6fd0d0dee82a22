"""`MODULE:CLASS`: a user's own subclass of `torch.nn.Module`."""

import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from torch import nn

from stillhouse.errors import UserError
from stillhouse.layout import get_project_layout
from stillhouse.models.providers import ModelProvider


class CustomProvider(ModelProvider):
    may_output_probabilities = True

    def build_network(self, shape: Sequence[int], class_count: int) -> nn.Module:
        architecture = self.settings.architecture
        module_name, class_name = architecture.split(":")
        layout = get_project_layout()
        try:
            # `home` too, since an experiment's copy of the project lacks untracked files.
            with extend_import_path(layout.root, layout.home):
                network_class = getattr(importlib.import_module(module_name), class_name)
        except (ImportError, AttributeError) as error:
            raise UserError(f"cannot import {architecture}: {error}. Put its file in the project directory.") from None
        # `architecture` can come from a model file's header, so it must not be able to name an arbitrary callable.
        if not (isinstance(network_class, type) and issubclass(network_class, nn.Module)):
            raise UserError(f"{architecture} must be a subclass of torch.nn.Module.")
        return network_class(**self.settings.arguments)


@contextmanager
def extend_import_path(*directories: Path) -> Iterator[None]:
    """Append `directories` to `sys.path` temporarily."""
    entries = [str(directory.resolve()) for directory in directories]
    sys.path.extend(entries)
    try:
        yield
    finally:
        for entry in entries:
            sys.path.remove(entry)
