"""Centre and L2-normalise the teacher's features, so that a dot product is a cosine similarity."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array

MAX_WIDTH = 1024
MEAN_SAMPLE_SIZE = 2048
BLOCK_SIZE = 512  # rows in memory at once


class EmbeddingNormalizer:
    """Maps features (row_count, feature_width) to unit vectors (row_count, width), where width <= MAX_WIDTH.

    The mean is estimated from a strided sample of each of `feature_arrays`, which may be memory maps.
    """

    def __init__(self, *feature_arrays: np.ndarray) -> None:
        sample = np.concatenate([features[:: 1 + len(features) // MEAN_SAMPLE_SIZE] for features in feature_arrays])
        self.mean = sample.mean(0, dtype=np.float32)
        feature_width = sample.shape[1]
        self.width = min(feature_width, MAX_WIDTH)
        # A count sketch reduces wider features, and preserves their dot products in expectation.
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), feature_width)
        columns = np.arange(feature_width)
        self.projection = csr_array((signs, (columns, columns % self.width)))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return normalize_rows((features - self.mean) @ self.projection)

    def iter_blocks(self, features: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield each block's slice of `features`, and its embeddings."""
        for rows in iter_block_slices(len(features)):
            yield rows, self(features[rows])


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)


def iter_block_slices(row_count: int) -> Iterator[slice]:
    for start in range(0, row_count, BLOCK_SIZE):
        yield slice(start, min(start + BLOCK_SIZE, row_count))
