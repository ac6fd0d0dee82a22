"""The tables that the light install's Python calls return. pandas would exceed its size limit."""

from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd


def create_data_frame(rows: Iterable[Sequence[object]], column_names: Sequence[str]) -> pd.DataFrame:
    """A DataFrame or, without pandas, a NumPy record array. Both support `.label`, `["label"]` and `len`."""
    if not find_spec("pandas"):
        return np.array([tuple(row) for row in rows], [(name, object) for name in column_names]).view(np.recarray)
    import pandas as pd

    return pd.DataFrame(list(rows), columns=column_names)
