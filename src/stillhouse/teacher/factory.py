"""Build the teacher that the settings describe, and load a user's own weights into it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from stillhouse.config import TeacherConfig
from stillhouse.errors import UserError
from stillhouse.layout import ProjectLayout
from stillhouse.models.class_mapping import match_class_names
from stillhouse.models.classifier import Classifier, OutputMapping
from stillhouse.models.introspection import find_heads
from stillhouse.models.providers import get_provider
from stillhouse.tasks import DEFAULT_TASK, Task
from stillhouse.teacher.weight_files import select_weights

PROBE_IMAGE_COUNT = 16


def build_teacher(
    settings: TeacherConfig,
    shape: Sequence[int],
    classes: Sequence[str],
    layout: ProjectLayout,
    seed: int = 0,
    download: bool = True,
    task: Task = DEFAULT_TASK,
) -> tuple[Classifier, list[str]]:
    """Build the teacher, before any training.

    Args:
        shape: (channels, height, width) of the prepared images.
        classes: The data set's class names. With `train: none`, the teacher's outputs are matched to them by name.
        layout: Resolves the paths in `settings`.
        seed: Seeds the weights that are not loaded.
        download: If false, random weights replace the published ones.

    Returns:
        The teacher, and messages for the user.
    """
    output_names = get_output_names(settings, task) if settings.train == "none" else list(classes)
    output_indices = None if output_names == list(classes) else match_class_names(output_names, classes)
    model_config = settings.model if download else settings.model.model_copy(update={"pretrained": False})
    errors = []
    for output_count in list_possible_output_counts(settings, len(output_names), task):
        try:
            model = Classifier(model_config, shape, classes, seed, OutputMapping(output_count, output_indices), task)
            messages = load_user_weights(model, settings, layout)
        except UserError as error:
            errors.append(error)
        else:
            return model, messages + detect_probabilities(model)
    raise errors[0]


def get_output_names(settings: TeacherConfig, task: Task) -> list[str]:
    """Return the class names of a teacher that is not trained here, in the order of its outputs."""
    if settings.classes and not settings.model.pretrained:
        return settings.classes
    name = settings.model.name
    published = get_provider(settings.model).read_pretrained_config()
    class_names = settings.classes or published.classes
    if not class_names:
        raise UserError(f"{name} does not name its outputs. List them in order as `teacher.classes`.")
    # With another number of classes, the library would replace the head with an untrained one.
    has_binary_output = len(class_names) == 2 and published.output_count == 1 and not task.is_multilabel
    if published.output_count not in (None, len(class_names)) and not has_binary_output:
        raise UserError(f"as published, {name} has {published.output_count} classes, and not {len(class_names)}.")
    return class_names


def list_possible_output_counts(settings: TeacherConfig, class_count: int, task: Task) -> list[int]:
    """A trained binary classifier may have two outputs or one."""
    if class_count != 2 or settings.train != "none" or task.is_multilabel:
        return [class_count]
    if settings.model.pretrained:
        return [get_provider(settings.model).read_pretrained_config().output_count or 2]
    return [2, 1]


def load_user_weights(model: Classifier, settings: TeacherConfig, layout: ProjectLayout) -> list[str]:
    """Load the model's file or the checkpoint `settings.weights`, if there is one, and return messages for the user."""
    if declared_preprocessing := model.provider.load_model_file(model.net, layout):
        model.set_preprocessing(declared_preprocessing)
    model.check_shapes()
    if not settings.weights:
        return []
    message = load_checkpoint(model, layout.resolve_path(settings.weights), settings)
    return [message, *(f"warning: {warning}" for warning in model.provider.list_checkpoint_warnings())]


def load_checkpoint(model: Classifier, path: Path, settings: TeacherConfig) -> str:
    """Load the checkpoint at `path`, without the head if that is to be trained, and return a message for the user."""
    ignored_prefixes = model.provider.auxiliary_prefixes
    if settings.train != "none":
        heads = find_heads(model)
        ignored_prefixes += tuple(f"{name}." for name, layer in model.net.named_modules() if layer in heads)
    weights, message = select_weights(
        path,
        expected=model.net.state_dict(),
        ignored_prefixes=ignored_prefixes,
        weights_key=settings.weights_key,
        model_description=f"{model.settings.architecture} with {model.outputs.count} classes",
        rename_weights=partial(model.provider.rename_weights, model.net),
    )
    model.net.load_state_dict(weights, strict=False)
    return message


@torch.no_grad()
def detect_probabilities(model: Classifier) -> list[str]:
    """Detect a final softmax or sigmoid, set `model.outputs` to invert it, and return messages for the user."""
    if not model.provider.may_output_probabilities:
        return []
    # Blends of saturated colours and noise, which drive some output outside [0, 1] if the outputs are logits.
    generator = torch.Generator().manual_seed(0)
    colors = torch.rand(PROBE_IMAGE_COUNT, model.shape[0], 1, 1, generator=generator).round()
    noise = torch.rand(PROBE_IMAGE_COUNT, *model.shape, generator=generator)
    noise_fractions = torch.linspace(0, 1, PROBE_IMAGE_COUNT).view(-1, 1, 1, 1)
    outputs = model.compute_raw_outputs(colors.lerp(noise, noise_fractions))
    if outputs.min() < 0 or outputs.max() > 1.001:
        return []
    is_softmax = model.outputs.count > 1 and torch.allclose(outputs.sum(1), torch.ones(PROBE_IMAGE_COUNT), atol=0.02)
    if is_softmax and not model.task.is_multilabel:
        model.outputs.are_probabilities = True
        return ["The teacher returns probabilities, so their logarithms are taken as its logits."]
    model.outputs.are_sigmoids = True
    if is_softmax:
        return ["warning: the teacher's probabilities add up to 1, so it cannot give an image several labels or none."]
    messages = ["The teacher returns probabilities from a sigmoid, which is inverted to get its logits."]
    if model.outputs.count > 1 and not model.task.is_multilabel:
        messages.append("Each image gets its most probable class. For several, set `task: multilabel` (--multi-label).")
    return messages
