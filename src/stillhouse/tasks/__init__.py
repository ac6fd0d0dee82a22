"""The registry of tasks. A data set's `task` setting, and every stored model, names one of them."""

from stillhouse.errors import UserError
from stillhouse.tasks.base import Task
from stillhouse.tasks.multiclass import MulticlassTask
from stillhouse.tasks.multilabel import MultilabelTask

__all__ = ["DEFAULT_TASK", "Task", "get_task"]

DEFAULT_TASK = MulticlassTask()
TASKS: dict[str, Task] = {task.name: task for task in [DEFAULT_TASK, MultilabelTask()]}


def get_task(name: str) -> Task:
    """The registered task called `name`."""
    if name not in TASKS:
        raise UserError(f"task={name!r} must be one of: {', '.join(TASKS)}.")
    return TASKS[name]
