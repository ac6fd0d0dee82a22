"""The optimizers, AdamW and Muon, and the learning rate schedule."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from stillhouse.config import TrainingConfig
from stillhouse.training.objective import SupervisedObjective

WARMUP_FRACTION = 0.1
ADAMW_DEFAULTS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
ADAMW_UPDATE_RMS = 0.2  # Muon's updates are scaled to match it, so that both optimizers use one learning rate
MUON_MOMENTUM = 0.9
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # the paper's polynomial, which moves singular values towards 1

type Optimizer = AdamW | Muon


def compute_learning_rate(settings: TrainingConfig, step_index: int, step_count: int) -> float:
    """The learning rate at `step_index`. The one-cycle schedule is a linear warm-up and a linear decay to zero."""
    if settings.schedule == "constant":
        return settings.learning_rate
    warmup_factor = (step_index + 1) / (WARMUP_FRACTION * step_count)
    decay_factor = (step_count - step_index) / ((1 - WARMUP_FRACTION) * step_count)
    return settings.learning_rate * min(1, warmup_factor, decay_factor)


def create_optimizers(objective: SupervisedObjective, settings: TrainingConfig) -> list[Optimizer]:
    """AdamW, and Muon for its parameters if `settings.optimizer` is muon. Biases and norm scales do not decay."""
    multipliers = objective.get_learning_rate_multipliers()
    muon_parameters = []
    adamw_parameters = defaultdict(list)
    for parameter in objective.parameters():
        if not parameter.requires_grad:
            continue
        if settings.optimizer == "muon" and is_muon_parameter(parameter):
            muon_parameters.append(parameter)
        else:
            weight_decay = settings.weight_decay if parameter.ndim > 1 else 0.0
            adamw_parameters[weight_decay, multipliers.get(parameter, 1.0)].append(parameter)

    param_groups = [
        {"params": parameters, "weight_decay": weight_decay, "multiplier": multiplier}
        for (weight_decay, multiplier), parameters in adamw_parameters.items()
    ]
    optimizers: list[Optimizer] = [AdamW(param_groups)]
    if muon_parameters:
        optimizers.append(Muon(muon_parameters, settings.weight_decay))
    return optimizers


def is_muon_parameter(parameter: Tensor) -> bool:
    """Whether it is a convolution kernel with more than 3 input channels: neither the stem's nor a depthwise one."""
    return parameter.ndim == 4 and parameter.shape[1] > 3


def step_optimizers(optimizers: Iterable[Optimizer], learning_rate: Tensor) -> None:
    """Update the parameters at the scalar `learning_rate` times each group's multiplier, and clear the gradients."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * group.get("multiplier", 1.0)
        optimizer.step()
        optimizer.zero_grad()


def get_optimizer_state(optimizers: Iterable[Optimizer]) -> dict[str, Tensor]:
    """The state tensors themselves, not copies, for a checkpoint to read and overwrite."""
    tensors: list[Tensor] = []
    for optimizer in optimizers:
        for parameter_state in optimizer.state.values():
            tensors.extend(parameter_state.values())
    return {f"optimizer.{index}": tensor for index, tensor in enumerate(tensors)}


class AdamW:
    """torch's fused AdamW without its class, which imports torch's compiler and so doubles a stage's start-up time."""

    def __init__(self, param_groups: list[dict[str, Any]]) -> None:
        self.param_groups = param_groups
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        for group in param_groups:
            for parameter in group["params"]:
                self.state[parameter] = {
                    "step": parameter.new_zeros(()),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            states = [self.state[parameter] for parameter in parameters]
            adamw(
                parameters,
                grads=[parameter.grad for parameter in parameters],
                exp_avgs=[state["exp_avg"] for state in states],
                exp_avg_sqs=[state["exp_avg_sq"] for state in states],
                max_exp_avg_sqs=[],
                state_steps=[state["step"] for state in states],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                fused=True,
                **ADAMW_DEFAULTS,
            )

    def zero_grad(self) -> None:
        for parameter in self.state:
            parameter.grad = None


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with orthogonalised updates, for convolution kernels, which torch.optim.Muon rejects.

    Jordan and others, "Muon: An optimizer for hidden layers in neural networks", 2024.
    """

    def __init__(self, parameters: list[Any], weight_decay: float) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})
        for parameter in parameters:
            self.state[parameter] = {"momentum": torch.zeros_like(parameter)}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        [group] = self.param_groups
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            momentum = self.state[parameter]["momentum"].lerp_(parameter.grad, 1 - MUON_MOMENTUM)
            update = orthogonalize_matrix(parameter.grad.lerp(momentum, MUON_MOMENTUM).flatten(1))
            scale = ADAMW_UPDATE_RMS * max(update.shape) ** 0.5
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            parameter.sub_(update.reshape(parameter.shape).float() * (group["lr"] * scale))


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Newton–Schulz iteration: X ← a·X + (b·G + c·G²)·X, with the Gram matrix G = X·Xᵀ."""
    if matrix.shape[0] > matrix.shape[1]:  # the transpose has the smaller Gram matrix
        return orthogonalize_matrix(matrix.T).T
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=a)
    return matrix
