"""Classify images with LiteRT: python predict.py [--model model.int8.tflite] IMAGE...

This file is copied into each bundle. It runs without Stillhouse, on Python 3.11 or later.
"""

import argparse
import io
import json
import math
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image, ImageCms, ImageOps


class Model:
    def __init__(self, content: bytes, thread_count: int | None = None) -> None:
        """`content` is that of a float or an integer .tflite file."""
        self.runner = Interpreter(model_content=content, num_threads=thread_count).get_signature_runner()
        self.input_details = self.runner.get_input_details()["images"]
        self.output_details = self.runner.get_output_details()

    def compute_outputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        """Return each output as floats, for `pixels` in [0, 1] of shape (height, width, channels)."""
        data_type = self.input_details["dtype"]
        scale, zero_point = self.input_details["quantization"]  # the scale of a float tensor is 0
        if scale:
            pixels = np.round(pixels / scale + zero_point).clip(np.iinfo(data_type).min, np.iinfo(data_type).max)
        outputs = {}
        for name, values in self.runner(images=pixels[None].astype(data_type)).items():
            scale, zero_point = self.output_details[name]["quantization"]
            outputs[name] = (values[0].astype(np.float32) - zero_point) * (scale or 1)
        return outputs


class Classifier:
    def __init__(self, model_path: str | Path, thread_count: int | None = None) -> None:
        """`model_path` is a .tflite file with model.json beside it."""
        self.model = Model(Path(model_path).read_bytes(), thread_count)
        self.metadata = json.loads(Path(model_path).with_name("model.json").read_bytes())

    def predict(self, image: str | Path | BinaryIO | Image.Image) -> dict[str, Any]:
        """Return `label`, `confidence`, `logits`, and the `reason` to distrust the label, or None.

        A multi-label model adds the list `labels`, which `label` joins with `;`, and each `probability_<class>`.
        """
        metadata = self.metadata
        outputs = self.model.compute_outputs(preprocess_image(image, metadata))
        logits = outputs["logits"]
        decode_logits = decode_sigmoids if metadata["task"] == "multilabel" else decode_softmax
        prediction = decode_logits(logits, metadata)
        reason = None
        if "unfamiliarity" in outputs and outputs["unfamiliarity"][0] > metadata["unfamiliar_above"]:
            reason = "unfamiliar"
        elif prediction["confidence"] < (metadata["unsure_below"] or 0):
            reason = "low_confidence"
        return prediction | {"reason": reason, "logits": logits.tolist()}


def decode_softmax(logits: np.ndarray, metadata: dict[str, Any]) -> dict[str, Any]:
    return {"label": metadata["classes"][logits.argmax()], "confidence": float(1 / np.exp(logits - logits.max()).sum())}


def decode_sigmoids(logits: np.ndarray, metadata: dict[str, Any]) -> dict[str, Any]:
    probabilities = np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
    is_present = probabilities >= metadata["thresholds"]
    labels = [metadata["classes"][index] for index in np.flatnonzero(is_present)]
    confidence = float(np.where(is_present, probabilities, 1 - probabilities).prod())
    columns = {f"probability_{name}": float(probabilities[index]) for index, name in enumerate(metadata["classes"])}
    return {"label": ";".join(labels), "labels": labels, "confidence": confidence, **columns}


def preprocess_image(image: str | Path | BinaryIO | Image.Image, metadata: dict[str, Any]) -> np.ndarray:
    """Return the model's input as in training: floats in [0, 1], of shape (height, width, channels)."""
    if isinstance(image, Image.Image):
        rendered = render_image(image, metadata["bit_depth"])
    else:
        with Image.open(image) as file:
            file.draft(None, (metadata["jpeg_draft_side"],) * 2)  # a large JPEG is decoded at a reduced scale
            rendered = render_image(file, metadata["bit_depth"])
    channel_count, height, width = metadata["input_shape"]
    rendered = rendered.convert("RGB" if channel_count == 3 else "L")
    framed = frame_image(rendered, *metadata["decode_shape"][1:], **metadata["framing"])
    pixels = np.asarray(framed.resize((width, height), Image.Resampling.BILINEAR))
    return np.atleast_3d(pixels) / np.float32(255)


def render_image(file: Image.Image, bit_depth: int) -> Image.Image:
    """Return the image as a viewer shows it: upright, in sRGB, and composited on white."""
    image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255
        return Image.fromarray((np.asarray(image) >> (bit_depth - 8)).clip(0, 255).astype(np.uint8))
    if (profile := file.info.get("icc_profile")) and image.mode in ("RGB", "RGBA", "CMYK"):
        with suppress(ImageCms.PyCMSError):  # viewers ignore a corrupt profile too
            srgb, mode = ImageCms.createProfile("sRGB"), image.mode.replace("CMYK", "RGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode=mode) or image
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def frame_image(
    image: Image.Image, height: int, width: int, crop_from: Any, interpolation: str, crop_rounding: str
) -> Image.Image:
    """Resize to `height` and `width`, or resize to `crop_from`, the shorter side or both sides, and crop the centre."""
    if isinstance(crop_from, int):
        crop_from = [crop_from * side // min(image.size) for side in (image.height, image.width)]
    full_height, full_width = crop_from or (height, width)
    round_offset = round if crop_rounding == "even" else math.floor
    left, top = round_offset((full_width - width) / 2), round_offset((full_height - height) / 2)
    x_scale, y_scale = image.width / full_width, image.height / full_height
    right, bottom = min((left + width) * x_scale, image.width), min((top + height) * y_scale, image.height)
    box = (left * x_scale, top * y_scale, right, bottom)
    return image.resize((width, height), Image.Resampling[interpolation.upper()], box)


def main() -> None:
    parser = argparse.ArgumentParser(description="Print one line of JSON for each image.")
    parser.add_argument("--model", default=Path(__file__).with_name("model.tflite"), help="a .tflite file")
    parser.add_argument("--threads", type=int, help="the number of CPU threads")
    parser.add_argument("paths", nargs="+", metavar="IMAGE")
    arguments = parser.parse_args()
    classifier = Classifier(arguments.model, arguments.threads)
    errors = []
    for path in arguments.paths:
        try:
            prediction = classifier.predict(path)
        except OSError as error:
            errors.append(f"{path}: {error}")
        else:
            del prediction["logits"]
            print(json.dumps({"path": path} | prediction))
    sys.exit("\n".join(errors) or None)


if __name__ == "__main__":
    main()
