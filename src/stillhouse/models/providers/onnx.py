"""`onnx:FILE`: an ONNX model, for inference only. It has no layers to read or to train."""

import ast
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stillhouse.config import ModelConfig
from stillhouse.errors import UserError
from stillhouse.inference.metadata import REQUIRED_KEYS, ModelMetadata
from stillhouse.inference.resizing import ResizeTransform
from stillhouse.layout import ProjectLayout, get_project_layout
from stillhouse.models.class_mapping import make_names_unique
from stillhouse.models.providers import ModelProvider, PretrainedConfig, get_provider

MAX_FILE_SIZE = 2**31 - 1  # protobuf's limit
INPUT_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(uint8)": np.uint8}
CLASS_METADATA_KEYS = ("classes", "names", "labels", "id2label")
# ONNX's standard Image.NominalPixelRange, as a mean and a standard deviation for pixels in [0, 1].
PIXEL_RANGES = {"nominalrange_0_255": (0.0, 1 / 255), "normalized_0_1": (0.0, 1.0), "normalized_1_1": (0.5, 0.5)}


class OnnxProvider(ModelProvider):
    may_output_probabilities = True

    def build_network(self, shape: Sequence[int], class_count: int) -> nn.Module:
        return OnnxNetwork(self.settings.name)

    def load_model_file(self, network: Any, layout: ProjectLayout) -> dict[str, Any]:
        network.load_file(layout.resolve_path(self.settings.name))
        return {} if self.settings.channel_order else {"channel_order": network.channel_order}

    def count_parameters(self, network: Any) -> int:
        import onnx

        graph = onnx.load_from_string(network.graph_bytes).graph
        return sum(math.prod(initializer.dims) for initializer in graph.initializer)

    def read_pretrained_config(self) -> PretrainedConfig:
        path = get_project_layout().resolve_path(self.settings.name)
        network = OnnxNetwork(self.settings.name)
        network.load_file(path)
        _, channel_count, height, width = network.input_shape
        channel_count = channel_count or 3
        if all((path.parent / name).exists() for name in self.settings.provider_spec.side_files):
            # An export from transformers has its configuration in the same directory.
            config = get_provider(ModelConfig(architecture=f"hf:{path.parent}")).read_pretrained_config()
        else:
            config = read_declared_preprocessing(network, channel_count)
        return replace(
            config,
            classes=read_class_names(network.metadata) or config.classes,
            size=[height, width] if height and width else config.size,
            channels=channel_count,
            channel_order=network.channel_order or config.channel_order,
        )


class OnnxNetwork(nn.Module):
    """Runs an ONNX model. The file's bytes are its only buffer, so it is saved and loaded like any other network."""

    graph: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.register_buffer("graph", torch.zeros(0, dtype=torch.uint8))
        self.register_load_state_dict_pre_hook(resize_graph_buffer)

    def load_file(self, path: Path) -> None:
        """Load the model at `path`, and embed its external data."""
        import onnx

        if not path.is_file():
            raise UserError(f"there is no file {path}.")
        try:
            content = onnx.load(path, "protobuf").SerializeToString() if path.stat().st_size < MAX_FILE_SIZE else b""
        except Exception as error:  # protobuf's and ONNX's errors share no base class
            raise UserError(f"{path} is not a valid ONNX model of under 2 GB: {error}") from None
        if not content:
            raise UserError(f"{path} is empty, or larger than 2 GB.")
        self.graph = torch.frombuffer(bytearray(content), dtype=torch.uint8)

    def forward(self, images: Tensor) -> Tensor:
        pixels = images.permute(0, 2, 3, 1) if self.has_channels_last else images
        batch_size = self.input_shape[0] or len(pixels)
        outputs = [self.run_batch(batch, batch_size) for batch in pixels.float().cpu().split(batch_size)]
        return torch.cat(outputs).to(images.device)

    def run_batch(self, pixels: Tensor, batch_size: int) -> Tensor:
        """Pad `pixels` to `batch_size`, which the file may fix, and return the outputs of the unpadded rows."""
        padded: np.ndarray = np.zeros((batch_size, *pixels.shape[1:]), INPUT_DTYPES[self.input.type])
        padded[: len(pixels)] = (pixels.round() if padded.dtype == np.uint8 else pixels).numpy()
        float_outputs = [output.name for output in self.session.get_outputs() if output.type.startswith("tensor(float")]
        output_names = ["logits"] if "logits" in float_outputs else float_outputs[:1]
        try:
            [output] = self.session.run(output_names, {self.input.name: padded})
        except Exception as error:
            raise RuntimeError(" ".join(str(error).split())) from None
        return torch.from_numpy(output).float().reshape(batch_size, -1)[: len(pixels)]

    @cached_property
    def session(self) -> Any:
        from stillhouse.inference.onnx_runtime import create_session

        try:
            session = create_session(self.graph_bytes, torch.get_num_threads())
        except Exception as error:
            raise UserError(f"ONNX Runtime cannot open {self.name}: {error}") from None
        inputs = session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in INPUT_DTYPES:
            signature = ", ".join(f"{node.type} {node.shape}" for node in inputs)
            raise UserError(f"{self.name} must take one 4-D input of float32, float16 or uint8; got {signature}.")
        return session

    @property
    def graph_bytes(self) -> bytes:
        return self.graph.cpu().numpy().tobytes()

    @property
    def metadata(self) -> dict[str, str]:
        return self.session.get_modelmeta().custom_metadata_map

    @property
    def input(self) -> Any:
        return self.session.get_inputs()[0]

    @property
    def input_shape(self) -> list[int | None]:
        """(batch, channels, height, width), with None for a dynamic axis."""
        axes = (0, 3, 1, 2) if self.has_channels_last else (0, 1, 2, 3)
        lengths = [self.input.shape[axis] for axis in axes]
        return [length if isinstance(length, int) and length > 0 else None for length in lengths]

    @property
    def has_channels_last(self) -> bool:
        return self.input.shape[3] in (1, 3) and self.input.shape[1] not in (1, 3)

    @property
    def channel_order(self) -> str | None:
        """The order that the file declares under ONNX's standard key."""
        pixel_format = self.metadata.get("Image.BitmapPixelFormat", "")
        return {"bgr8": "bgr", "rgb8": "rgb"}.get(pixel_format.lower())


def resize_graph_buffer(network: OnnxNetwork, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    network.graph = torch.empty_like(state_dict[f"{prefix}graph"])


def read_declared_preprocessing(network: OnnxNetwork, channel_count: int) -> PretrainedConfig:
    """Read the normalisation and resizing that the metadata or the input's dtype implies."""
    metadata = network.metadata
    pixel_range = metadata.get("Image.NominalPixelRange", "").lower()
    resize = ResizeTransform()
    if metadata.keys() >= set(REQUIRED_KEYS):  # a Stillhouse export, which normalises inside the graph
        mean, std = 0.0, 1.0
        resize = ModelMetadata.from_onnx_properties(metadata, Path(network.name)).resize_transform
    elif pixel_range in PIXEL_RANGES:
        mean, std = PIXEL_RANGES[pixel_range]
    elif network.input.type == "tensor(uint8)":
        mean, std = PIXEL_RANGES["nominalrange_0_255"]
    else:
        return PretrainedConfig()
    return PretrainedConfig(mean=[mean] * channel_count, std=[std] * channel_count, resize=resize)


def read_class_names(metadata: dict[str, str]) -> list[str] | None:
    for key in CLASS_METADATA_KEYS:
        if names := parse_class_names(metadata.get(key, "")):
            return names
    return None


def parse_class_names(text: str) -> list[str] | None:
    """Parse a list, or a dictionary keyed by index, from JSON or a Python literal."""
    try:
        try:
            names = json.loads(text)
        except ValueError:
            names = ast.literal_eval(text)
        if isinstance(names, dict):
            names = [names[key] for key in sorted(names, key=int)]
    except ValueError, SyntaxError:
        return None
    return make_names_unique(names) if isinstance(names, list) else None
