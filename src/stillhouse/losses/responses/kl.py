"""Hinton, Vinyals and Dean, "Distilling the Knowledge in a Neural Network", 2015."""

from torch import Tensor


def compute_kl_loss(student: Tensor, teacher: Tensor, temperature: float, reverse: bool = False) -> Tensor:
    """T² · the mean over rows of KL(softmax(teacher / T) ‖ softmax(student / T)). `reverse` swaps the two."""
    # With few classes, softmax vectorises far better along columns than along rows.
    log_q = (student.T / temperature).log_softmax(0)
    log_p = (teacher.T / temperature).log_softmax(0)
    if reverse:
        log_p, log_q = log_q, log_p
    return (log_p.exp() * (log_p - log_q)).sum() * (temperature**2 / len(student))
