"""A model's metadata, and its two stored forms: ONNX metadata properties and the safetensors header."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from stillhouse.files import FORMAT_VERSION, check_format_version
from stillhouse.inference.resizing import FULL_BIT_DEPTH, ResizeTransform
from stillhouse.tasks import DEFAULT_TASK, Task, get_task
from stillhouse.tasks.multilabel import DEFAULT_THRESHOLD, MultilabelTask

REQUIRED_KEYS = ("format", "classes", "input_shape")
OPTIONAL_KEYS = (
    "task",
    "decode_shape",
    "bit_depth",
    "framing",
    "temperature",
    "unsure_below",
    "thresholds",
    "reference_unfamiliarity",
)


class ModelMetadata:
    """What inference needs to know besides the weights.

    The attributes have their defaults filled in. Serialization writes only the fields that were given, in the order
    given, so that the bytes of a model file, and hence its DVC hash, do not depend on the defaults.

    Attributes:
        format_version: The version of the file format.
        thresholds: With several labels, the probability from which each class is predicted; None if uncalibrated.
        task: What the logits mean. It decodes them with `thresholds`.
        classes: The class name of each logit.
        input_shape: (channels, height, width) of the model's input.
        decode_shape: (channels, height, width) of the prepared images, to which image files are decoded first.
        bit_depth: The number of significant bits in 16-bit image files.
        resize_transform: How an image is brought to `decode_shape`. It is stored under the key `framing`.
        temperature: The calibration temperature, by which the model already divides its logits; None if uncalibrated.
        unsure_below: The confidence threshold for `predict --unsure`; None if uncalibrated.
        reference_unfamiliarity: The unfamiliarity of sample images from the training distribution, in ascending order;
            None if the model computes none.
    """

    def __init__(self, stored_fields: Mapping[str, Any]) -> None:
        self._stored_fields = dict(stored_fields)
        fields = migrate_fields(stored_fields)
        self.format_version: int = fields["format"]
        self.thresholds: list[float] | None = fields["thresholds"]
        self.task: Task = MultilabelTask(self.thresholds) if self.thresholds else get_task(fields["task"])
        self.classes: list[str] = fields["classes"]
        self.input_shape: list[int] = fields["input_shape"]
        self.decode_shape: list[int] = fields["decode_shape"]
        self.bit_depth: int = fields["bit_depth"]
        self.resize_transform = ResizeTransform(**fields["framing"])
        self.temperature: float | None = fields["temperature"]
        self.unsure_below: float | None = fields["unsure_below"]
        self.reference_unfamiliarity: list[float] | None = fields["reference_unfamiliarity"]

    @classmethod
    def create(
        cls,
        classes: Sequence[str],
        input_shape: Sequence[int],
        task: Task = DEFAULT_TASK,
        extra_fields: Mapping[str, Any] | None = None,
    ) -> Self:
        """Metadata in the current format. `extra_fields` are stored as they are, such as `bit_depth` or `code`."""
        fields = {"format": FORMAT_VERSION, "classes": list(classes), "input_shape": list(input_shape)}
        if task.name != DEFAULT_TASK.name:
            fields["task"] = task.name
        return cls({**fields, **(extra_fields or {})})

    @classmethod
    def from_onnx_properties(cls, properties: Mapping[str, str], path: Path) -> Self:
        """Parse the metadata properties of the ONNX file at `path`. Invalid ones raise KeyError or ValueError."""
        check_format_version(json.loads(properties["format"]), path)
        # Other tools add properties too, whose values need not be JSON.
        known_keys = REQUIRED_KEYS + OPTIONAL_KEYS
        return cls({key: json.loads(value) for key, value in properties.items() if key in known_keys})

    @classmethod
    def from_safetensors_header(cls, header: Mapping[str, Any], path: Path) -> Self:
        """Parse the `header` of the model.safetensors at `path`."""
        check_format_version(header["format"], path)
        fields = {"format": header["format"], "classes": header["classes"], "input_shape": header["shape"]}
        return cls(fields | {key: value for key, value in header.items() if key in OPTIONAL_KEYS})

    def add_decoding(self, decode_shape: Sequence[int], bit_depth: int | None, framing: Mapping[str, Any]) -> Self:
        """A copy that records how image files were decoded for training. `framing` holds ResizeTransform's fields."""
        fields = {"decode_shape": list(decode_shape), "bit_depth": bit_depth or FULL_BIT_DEPTH, "framing": framing}
        return type(self)(self._stored_fields | fields)

    def add_calibration(self, temperature: float, unsure_below: float) -> Self:
        """A copy that records the calibration."""
        return type(self)(self._stored_fields | {"temperature": temperature, "unsure_below": unsure_below})

    def add_thresholds(self, thresholds: Sequence[float]) -> Self:
        """A copy that records a decision threshold for each class."""
        return type(self)(self._stored_fields | {"thresholds": list(thresholds)})

    def add_reference_unfamiliarity(self, scores: Sequence[float]) -> Self:
        """A copy that records the sample with which `drift` compares a batch."""
        return type(self)(self._stored_fields | {"reference_unfamiliarity": sorted(scores)})

    def describe_logits(self) -> dict[str, Any]:
        """What a program without Stillhouse needs to turn logits into labels."""
        description = {"task": self.task.name, "classes": self.classes}
        if not self.task.is_multilabel:
            return description
        return description | {"thresholds": self.thresholds or [DEFAULT_THRESHOLD] * len(self.classes)}

    def to_onnx_properties(self) -> dict[str, str]:
        return {key: json.dumps(value) for key, value in self._stored_fields.items()}

    def to_safetensors_header(self, model_config: Mapping[str, Any]) -> dict[str, Any]:
        """`model_config` is the dumped ModelConfig that rebuilds the network."""
        header = {
            "format": self.format_version,
            "model": model_config,
            "shape": self.input_shape,
            "classes": self.classes,
        }
        return header | {key: value for key, value in self._stored_fields.items() if key not in REQUIRED_KEYS}


def migrate_fields(stored_fields: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the fields that are absent or null.

    Format 1 has only REQUIRED_KEYS, and formats 2 and 3 have some of the others. The current format omits the
    default task, the decoding fields unless the data came from image files, and the calibration unless exported.
    """
    defaults = {
        "task": DEFAULT_TASK.name,
        "decode_shape": stored_fields["input_shape"],
        "bit_depth": FULL_BIT_DEPTH,
        "framing": {},
        "temperature": None,
        "unsure_below": None,
        "thresholds": None,
        "reference_unfamiliarity": None,
    }
    return defaults | {key: value for key, value in stored_fields.items() if value is not None}
