"""Training-time reparameterisations of an MLP's first layer: input whitening and a locality mask.

Each is a context manager that folds itself into the weights on exit, so that the saved layer is a plain dense one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from stillhouse.models.classifier import Classifier

WHITENING_RANK = 64
WHITENING_SAMPLE_VALUES = 2**22  # the pixel values from which the covariance is estimated
MIN_WHITENING_IMAGES = 256
MIN_WINDOW_STD, MAX_WINDOW_STD = 0.07, 0.28  # as fractions of the image's side
MASK_FLOOR = 0.05  # so that distant pixels still contribute, and any dense layer can be a warm start


@contextmanager
def apply_whitening(model: Classifier, images: Tensor, keep_function: bool) -> Iterator[None]:
    """If `model.settings.whiten` is set, whiten the first layer's inputs with statistics of a sample of `images`.

    With `keep_function` the weights are transformed so that the outputs do not change. Without it, they act on the
    whitened inputs as they are, which suits a random initialisation.
    """
    if not model.settings.whiten:
        yield
        return
    first_layer = next(layer for layer in model.net.modules() if isinstance(layer, nn.Linear))
    weight = first_layer.weight.data
    bias = first_layer.bias.data
    value_count = len(images) * first_layer.in_features
    stride = max(1, min(len(images) // MIN_WHITENING_IMAGES, value_count // WHITENING_SAMPLE_VALUES))
    sample = model.preprocess(images[::stride].to(weight.device)).flatten(1)
    whitening = Whitening(sample.cpu()).to(weight.device)
    if keep_function:
        bias += weight @ whitening.mean
        weight.copy_(whitening.transform_rows(weight, inverse=True))
    original_flatten = model.net.flatten
    model.net.flatten = whitening

    yield

    model.net.flatten = original_flatten
    weight = first_layer.weight.data
    weight.copy_(whitening.transform_rows(weight))
    bias -= weight @ whitening.mean


@contextmanager
def apply_locality_mask(model: Classifier, seed: int, keep_function: bool) -> Iterator[None]:
    """If `model.settings.local` is set, bias each first-layer unit towards one image patch, as in a convolution.

    `seed` determines the patches. With `keep_function` the weights are rescaled so that the outputs do not change.
    """
    if not model.settings.local:
        yield
        return
    first_layer = model.net.get_submodule("fc1.0")
    weight = first_layer.get_parameter("weight").data
    mask = LocalityMask(len(weight), model.preprocess.shape, seed).to(weight.device)
    if keep_function:
        weight /= mask.windows
    parametrize.register_parametrization(first_layer, "weight", mask)

    yield

    parametrize.remove_parametrizations(first_layer, "weight")


class Whitening(nn.Module):
    """Low-rank ZCA whitening, fitted to a `sample` of shape (image_count, feature_count).

    1 is added to the eigenvalues. That leaves low-variance components almost unchanged, so only the largest are kept.
    """

    mean: Tensor
    components: Tensor
    shrinkage: Tensor

    def __init__(self, sample: Tensor) -> None:
        super().__init__()
        mean = sample.mean(0)
        centered = sample - mean
        self.scale = 1 / max(float(centered.std()), 1e-6)
        torch.manual_seed(0)  # svd_lowrank is randomised
        _, singular_values, components = torch.svd_lowrank(centered * self.scale, min(WHITENING_RANK, *sample.shape))
        shrinkage = 1 - (singular_values**2 / len(sample) + 1).rsqrt()
        self.register_buffer("mean", mean, persistent=False)
        self.register_buffer("components", components.contiguous(), persistent=False)
        self.register_buffer("shrinkage", shrinkage, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.transform_rows(images.flatten(1) - self.mean.to(images.dtype))

    def transform_rows(self, rows: Tensor, inverse: bool = False) -> Tensor:
        scale = 1 / self.scale if inverse else self.scale
        shrinkage = self.shrinkage / (self.shrinkage - 1) if inverse else self.shrinkage
        return torch.addmm(rows, (rows @ self.components) * shrinkage, self.components.T, beta=scale, alpha=-scale)


class LocalityMask(nn.Module):
    """Multiplies the weights of each unit by a fixed Gaussian window of random centre and width."""

    windows: Tensor

    def __init__(self, unit_count: int, image_shape: Sequence[int], seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        center_y, center_x, std_exponents = torch.rand(3, unit_count, 1, 1, 1, generator=generator)
        y, x = (torch.linspace(-0.06, 1.06, side) for side in image_shape[1:])  # a side has length 1.12
        squared_distances = (y[:, None] - center_y) ** 2 + (x - center_x) ** 2
        stds = 1.12 * MIN_WINDOW_STD * (MAX_WINDOW_STD / MIN_WINDOW_STD) ** std_exponents
        gaussians = torch.exp(-squared_distances / 2 / stds**2)
        windows = ((gaussians + MASK_FLOOR) / (1 + MASK_FLOOR)).expand(unit_count, *image_shape).flatten(1)
        self.register_buffer("windows", windows.contiguous(), persistent=False)

    def forward(self, weight: Tensor) -> Tensor:
        return weight * self.windows
