"""Park, Kim, Lu and Cho, "Relational Knowledge Distillation", 2019."""

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP_SIZE = 32


def compute_rkd_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """The Huber loss on the distances between pairs of rows, plus twice that on the angles within triples.

    The triple count is cubic in the batch size, so rows are compared within groups of about GROUP_SIZE.
    """
    distances, cosines = compute_relations(split_into_groups(student))
    target_distances, target_cosines = compute_relations(split_into_groups(teacher))
    return F.smooth_l1_loss(distances, target_distances) + 2 * F.smooth_l1_loss(cosines, target_cosines)


def split_into_groups(features: Tensor) -> Tensor:
    """Reshape to (group_count, group_size, width), and drop the remaining rows."""
    group_count = max(1, len(features) // GROUP_SIZE)
    row_count = len(features) // group_count * group_count
    return features[:row_count].float().unflatten(0, (group_count, -1))


def compute_relations(groups: Tensor) -> tuple[Tensor, Tensor]:
    """For each group: the distances (i, j) divided by their mean, and the cosines at i of the triangles (i, j, k)."""
    groups = groups - groups.mean(1, keepdim=True)
    gram = groups @ groups.mT
    squared_norms = gram.diagonal(dim1=1, dim2=2)
    squared_distances = squared_norms[:, :, None] + squared_norms[:, None] - 2 * gram

    # The square root has an infinite gradient at zero, so coincident rows are masked.
    is_distinct = squared_distances > 1e-6 * squared_norms.mean()
    safe_squared_distances = torch.where(is_distinct, squared_distances, 1)
    distances = safe_squared_distances.sqrt() * is_distinct
    inverse_distances = safe_squared_distances.rsqrt() * is_distinct

    # The law of cosines.
    dot_products = (squared_distances[:, :, :, None] + squared_distances[:, :, None] - squared_distances[:, None]) / 2
    mean_distances = distances.sum((1, 2), keepdim=True) / is_distinct.sum((1, 2), keepdim=True).clamp(min=1)
    normalized_distances = distances / mean_distances.clamp(min=1e-12)
    cosines = dot_products * inverse_distances[:, :, :, None] * inverse_distances[:, :, None]
    return normalized_distances, cosines
