"""Fit a head without labels, from the image-text similarities of a model such as SigLIP or CLIP."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.config import ModelConfig, TeacherConfig
from stillhouse.errors import UserError
from stillhouse.models.providers import get_provider
from stillhouse.models.providers.huggingface import load_pretrained_network, load_pretrained_part
from stillhouse.tasks import DEFAULT_TASK, Task
from stillhouse.teacher.logistic_regression import LinearHead, fit_logistic_regression, run_self_training

TEXT_BATCH_SIZE = 64
L2_PENALTY = 0.1
MIN_IMAGES_PER_CLASS = 50  # on average; with fewer, an image's nearest neighbours are often of other classes
BIAS_CORRECTION_FRACTION = 0.5  # the bias is only an estimate, and subtracting all of it harms rare classes
MIN_CLASSES_FOR_OFFSET = 5  # with fewer, most of them may be in one image
INITIAL_Z_SCORE = 0.5  # from here the fit reaches both rare and common classes
MIXTURE_ITERATIONS = 50


class TextHead:
    """Classifies the raw features of `backbone`, an image-text model, by their similarity to each class's prompts."""

    @torch.no_grad()
    def __init__(self, backbone: ModelConfig, class_prompts: list[list[str]]) -> None:
        network = load_pretrained_network(backbone)
        tokenizer = load_pretrained_part(backbone, "Tokenizer")

        texts = [prompt.lower() for prompts in class_prompts for prompt in prompts]
        # SigLIP pools its last token, and so needs the padding that it was trained with.
        max_length = network.config.text_config.max_position_embeddings
        tokens = tokenizer(texts, padding="max_length", truncation=True, max_length=max_length)
        batches = torch.tensor(tokens["input_ids"]).split(TEXT_BATCH_SIZE)
        text_embeddings = F.normalize(torch.cat([network.get_text_features(batch).pooler_output for batch in batches]))
        embeddings_by_class = text_embeddings.split([len(prompts) for prompts in class_prompts])
        class_embeddings = F.normalize(torch.stack([embeddings.mean(0) for embeddings in embeddings_by_class]))
        self.class_weights = network.logit_scale.exp() * class_embeddings
        self.projection = getattr(network, "visual_projection", torch.nn.Identity())  # CLIP has one, without a bias

    @torch.no_grad()
    def compute_logits(self, features: Tensor) -> Tensor:
        """Scaled cosine similarities, shape (image_count, class_count)."""
        return (F.normalize(self.projection(features.cpu())) @ self.class_weights.T).to(features.device)

    @torch.no_grad()
    def compute_linear_weights(self, features: Tensor) -> Tensor:
        """The matrix (class_count, feature_count) that gives `compute_logits` at the mean norm of `features`."""
        mean_norm = self.projection(features.cpu()).norm(dim=1).mean()
        projection_matrix = self.projection(torch.eye(features.shape[1]))
        return (self.class_weights @ projection_matrix.T / mean_norm).to(features.device)


def compute_zero_shot_logits(features: Tensor, settings: TeacherConfig, classes: Sequence[str]) -> Tensor:
    """Logits of shape (image_count, class_count) from the first backbone's raw `features`."""
    return TextHead(settings.model.backbones[0], build_prompts(settings, classes)).compute_logits(features)


def build_prompts(settings: TeacherConfig, classes: Sequence[str]) -> list[list[str]]:
    """For each class, every description in every prompt template. The default description is the class name."""
    backbone = settings.model.backbones[0]
    if settings.train == "zero_shot" and not get_provider(backbone).has_text_encoder():
        raise UserError(
            f"{backbone.name} has no text encoder. With `teacher.train: zero_shot`, the first of "
            "`teacher.model.backbones` must be an image-text model such as SigLIP."
        )
    unknown_classes = sorted(settings.descriptions.keys() - set(classes))
    if unknown_classes:
        raise UserError(
            f"`descriptions` has {', '.join(unknown_classes)}, but the classes are {', '.join(classes[:20])}."
        )
    class_prompts = []
    for name in classes:
        descriptions = settings.descriptions.get(name, [name.replace("_", " ").replace("-", " ")])
        class_prompts.append([template.replace("{}", text) for text in descriptions for template in settings.prompts])
    return class_prompts


def fit_zero_shot_head(
    features: Tensor, zero_shot_logits: Tensor, round_count: int, task: Task = DEFAULT_TASK
) -> LinearHead:
    """Fit a head on standardised `features` to the debiased `zero_shot_logits`; self-train for `round_count` rounds."""
    logits = estimate_presence_logits(zero_shot_logits) if task.is_multilabel else remove_class_bias(zero_shot_logits)
    probabilities = task.compute_soft_targets(logits)
    head = fit_logistic_regression(features, probabilities, L2_PENALTY, task=task)
    if not has_enough_neighbors(*zero_shot_logits.shape):
        return head
    return run_self_training(
        head,
        features,
        targets=probabilities[:0],  # no row is labelled
        class_weights=probabilities.new_ones(1),
        penalty=L2_PENALTY,
        round_count=round_count,
        prior_probabilities=probabilities,
        task=task,
    )


def has_enough_neighbors(image_count: int, class_count: int) -> bool:
    return image_count >= MIN_IMAGES_PER_CLASS * class_count


def remove_class_bias(logits: Tensor) -> Tensor:
    """Subtract a fraction of each class's mean logit, since some prompts are more similar to every image than others.

    The mean is balanced over the predicted classes. An unweighted mean would penalise a class for being frequent.
    """
    predictions = logits.argmax(1)
    class_means = torch.stack([logits[predictions == label].mean(0) for label in predictions.unique()])
    return logits - BIAS_CORRECTION_FRACTION * class_means.mean(0)


def estimate_presence_logits(similarities: Tensor) -> Tensor:
    """The log-odds that each class is in each image, from `similarities` of shape (image_count, class_count).

    No similarity means "present" for every prompt. So each class's are modelled as a mixture of two Gaussians of equal
    variance, fitted by expectation-maximisation. This assumes that each class is in some images, and not in all.
    """
    scores = similarities - similarities.median(0).values
    if scores.shape[1] >= MIN_CLASSES_FOR_OFFSET:  # some images are more similar to every prompt than others
        scores = scores - scores.median(1, keepdim=True).values
    presence = (scores > scores.mean(0) + INITIAL_Z_SCORE * scores.std(0)).float()
    for _ in range(MIXTURE_ITERATIONS):
        weights = torch.stack([1 - presence, presence]).clamp(min=1e-6)
        counts = weights.sum(1)
        means = (weights * scores).sum(1) / counts
        variance = (weights * (scores - means[:, None]).square()).sum((0, 1)) / len(scores)
        slope = (means[1] - means[0]) / variance.clamp(min=1e-6)
        logits = slope * (scores - means.mean(0)) + (counts[1] / counts[0]).log()
        presence = logits.sigmoid()
    return logits
