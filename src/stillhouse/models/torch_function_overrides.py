"""Substitute torch functions while a network runs. Calls are intercepted, so no layer is modified."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode


class FunctionOverrideMode(TorchFunctionMode):
    """Inside this context, a call of a key of `overrides` runs its value instead."""

    def __init__(self, overrides: dict[Callable, Callable]) -> None:
        super().__init__()
        self.overrides = overrides

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.overrides.get(func, func)(*args, **(kwargs or {}))
