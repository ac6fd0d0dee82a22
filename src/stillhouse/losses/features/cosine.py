"""Feature matching by direction, which ignores the length of each vector."""

from torch import Tensor


def compute_cosine_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """The negative mean cosine similarity of corresponding rows."""
    # Normalising the dot products is several times faster than normalising the rows, as F.cosine_similarity does.
    squared_norm_products = compute_dot_products(student, student) * compute_dot_products(teacher, teacher)
    cosines = compute_dot_products(student, teacher) * squared_norm_products.clamp(min=1e-16).rsqrt()
    return -cosines.mean()


def compute_dot_products(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1).float()
