"""An objective holds all trainable parameters, and maps a batch to named loss terms."""

from torch import Tensor, nn

from stillhouse.tasks import DEFAULT_TASK, Task
from stillhouse.training.data_loader import Batch


class SupervisedObjective(nn.Module):
    """The label loss of `task` on the logits of `model`, with label `smoothing` and `class_weights`.

    `distillation.StudentObjective` adds the teacher's terms.
    """

    terms: tuple[str, ...] = ("loss",)  # the first is minimised; the others are its components, and are only logged
    class_weights: Tensor | None

    def __init__(
        self, model: nn.Module, smoothing: float = 0.0, class_weights: Tensor | None = None, task: Task = DEFAULT_TASK
    ) -> None:
        super().__init__()
        self.model = model
        self.smoothing = smoothing
        self.task = task
        self.register_buffer("class_weights", class_weights, persistent=False)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """A scalar for each name in `terms`, in that order."""
        return {"loss": self.compute_label_loss(self.model(batch["images"]), batch)}

    def compute_label_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        return self.task.compute_label_loss(logits.float(), batch["targets"], self.smoothing, self.class_weights)

    def get_learning_rate_multipliers(self) -> dict[Tensor, float]:
        """A factor on the learning rate for each parameter that has one. The default factor is 1."""
        return {}
