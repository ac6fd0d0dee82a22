"""Round weights to int8, with one scale for each output channel.

Without VNNI, x86 adds the products of two adjacent input channels in 16 bits, with saturation. Activations are
unsigned bytes, so that cannot saturate if the two weights' sum is within ±MAX_PAIR_SUM. Other CPUs then give the same
results.
"""

import math
from collections.abc import Sequence

import numpy as np

MAX_LEVEL = 127
MAX_PAIR_SUM = 128
DAMPING = 0.03  # of the mean input variance
BLOCK_SIZE = 64


def compute_row_scales(weight: np.ndarray) -> np.ndarray:
    """The scales that bring each row of `weight`, shape (output_count, input_count), within ±MAX_LEVEL."""
    return np.maximum(np.abs(weight).max(1) / MAX_LEVEL, np.finfo(np.float32).tiny)  # a row may be all zeros


def list_pair_partners(shape: Sequence[int]) -> np.ndarray:
    """For each value of one filter of a weight of `shape`, the flat index of the other value in its pair.

    Kernels read a filter in (row, column, channel) order. The last of an odd number of values is its own partner.
    """
    indices = np.moveaxis(np.arange(math.prod(shape[1:])).reshape(shape[1:]), 0, -1).ravel()
    return indices[np.minimum(np.argsort(indices) ^ 1, len(indices) - 1)]


def round_with_error_compensation(levels: np.ndarray, patches: np.ndarray, partners: np.ndarray) -> np.ndarray:
    """Round `levels`, shape (output_count, input_count), to minimise the output error on `patches` of inputs.

    The sum of each column and its column in `partners` stays within ±MAX_PAIR_SUM.

    This is GPTQ (Frantar et al., 2022): columns are rounded in order of falling input variance, and each column's
    error is projected onto the columns that remain. The mean error is left to bias correction.
    """
    centered = patches - patches.mean(0)
    covariance = (centered.T @ centered).astype(np.float64)
    order = np.argsort(-covariance.diagonal(), kind="stable")
    # Few patches for each input would overfit the covariance.
    damping = max(DAMPING, (len(order) / len(patches)) ** 2 / 10) * covariance.diagonal().mean() + 1e-20
    covariance = covariance[np.ix_(order, order)] + damping * np.eye(len(order))
    # With covariance = R·Rᵀ and R upper triangular, column i is corrected by the errors so far times R[:i, i]/R[i, i].
    factor = np.linalg.cholesky(covariance[::-1, ::-1])[::-1, ::-1]
    feedback = np.ascontiguousarray((factor / factor.diagonal()).T, np.float32)

    columns = np.ascontiguousarray(levels.T[order], np.float32)
    ranks = np.argsort(order)
    partner_ranks = ranks[partners[order]]
    rounded = np.zeros_like(columns)
    errors = np.empty_like(columns)
    for start in range(0, len(columns), BLOCK_SIZE):
        block = slice(start, start + BLOCK_SIZE)
        for index, target in enumerate(columns[block] + feedback[block, :start] @ errors[:start], start):
            corrected = target + feedback[index, start:index] @ errors[start:index]
            partner = rounded[partner_ranks[index]]
            pair_sum = np.maximum(np.minimum(np.rint(corrected) + partner, MAX_PAIR_SUM), -MAX_PAIR_SUM)
            rounded[index] = np.maximum(np.minimum(pair_sum - partner, MAX_LEVEL), -MAX_LEVEL)
            errors[index] = columns[index] - rounded[index]
    return rounded[ranks].T
