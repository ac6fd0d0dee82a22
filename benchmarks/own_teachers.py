"""Four kinds of pretrained teacher on a directory of images, from `init` to `predict`, compared with their libraries.

Agreement is between the teacher stage's predictions, over ImageNet's 1,000 classes, and those of the model's own
library with its own preprocessing. The students train for a few steps only, and their accuracy means nothing.
"""

import argparse
import csv
import io
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import timm
import torch
from PIL import Image
from torchvision import transforms

from benchmarks.tables import print_table
from stillhouse import Project
from stillhouse.evaluation.logits import load_logits
from stillhouse.inference.onnx_runtime import onnxruntime
from tests.sandbox import Sandbox

RESNET, RESNET_50 = "resnet18.a1_in1k", "microsoft/resnet-50"
NAMES = [f"c{index}" for index in range(1000)]
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
ReferenceModel = Callable[[Image.Image], Any]


def create_huggingface_teacher(_: Path) -> tuple[str, ReferenceModel]:
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(RESNET_50, use_kernels=False)
    processor = AutoImageProcessor.from_pretrained(RESNET_50)
    return f"--teacher hf:{RESNET_50}", lambda image: model(**processor(image, return_tensors="pt")).logits


def create_timm_teacher(_: Path) -> tuple[str, ReferenceModel]:
    model = timm.create_model(RESNET, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return f"--teacher timm:{RESNET}", lambda image: model(transform(image)[None])


def create_onnx_teacher(directory: Path) -> tuple[str, ReferenceModel]:
    """With a softmax at its end, and the preprocessing of torchvision's tutorials."""
    model, path = (
        torch.nn.Sequential(timm.create_model(RESNET, pretrained=True), torch.nn.Softmax(1)),
        directory / "t.onnx",
    )
    torch.onnx.export(model.eval(), (torch.zeros(1, 3, 224, 224),), path, dynamo=False, input_names=["x"])
    onnx.helper.set_model_props(graph := onnx.load(path), {"classes": json.dumps(NAMES)})
    onnx.save(graph, path)
    steps = transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), transforms.Normalize(MEAN, STD)
    session, transform = onnxruntime.InferenceSession(path), transforms.Compose(steps)
    statistics = f"--teacher-mean {','.join(map(str, MEAN))} --teacher-std {','.join(map(str, STD))}"
    options = f"--teacher onnx:t.onnx --teacher-crop-from 256 {statistics}"
    return options, lambda image: session.run(None, {"x": transform(image)[None].numpy()})[0]


def create_lightning_teacher(directory: Path) -> tuple[str, ReferenceModel]:
    """Laid out as Lightning saves a module whose `model` is timm's network."""
    weights = {f"model.{name}": value for name, value in timm.create_model(RESNET, True).state_dict().items()}
    metadata = {"epoch": 4, "pytorch-lightning_version": "2.5.0", "hyper_parameters": argparse.Namespace(lr=0.001)}
    torch.save({"state_dict": weights, **metadata}, directory / "last.ckpt")
    return f"--teacher timm:{RESNET} --weights last.ckpt --classes {','.join(NAMES)}", create_timm_teacher(directory)[1]


KINDS = {
    "hf": create_huggingface_teacher,
    "timm": create_timm_teacher,
    "onnx": create_onnx_teacher,
    "lightning": create_lightning_teacher,
}


@torch.no_grad()
def measure_agreement(kind: str, directory: Path) -> dict[str, object]:
    options, reference_model = KINDS[kind](directory)
    Sandbox(directory).run(f"stillhouse init {kind} --unlabeled photos --student cnn {options}")
    # The teacher stage stores logits for validation and test images, so most images go to those subsets.
    changes = {"prepare.val_share": 0.4, "prepare.test_share": 0.4, "distill_hybrid.steps": 10}
    project = Project(directory / kind).set({f"datasets.images.{key}": value for key, value in changes.items()})
    shell, outputs = Sandbox(project.root), project.layout.get_output_directory("images")
    shell.run("dvc repro", seconds=3600)
    predicted = shell.run("stillhouse predict outputs/images/export/student.onnx ../photos")

    files, logits = list(csv.DictReader((outputs / "prepare/files.csv").open())), load_logits(outputs / "teacher")[0]
    paths = [row["path"] for subset in ("val", "test") for row in files if row["subset"] == subset]
    predictions = np.concatenate([logits["val"], logits["test"]]).argmax(1)
    reference_predictions = [
        int(reference_model(Image.open(project.root / path).convert("RGB")).argmax()) for path in paths
    ]
    row_count = len(list(csv.DictReader(io.StringIO(predicted))))
    return {
        "teacher": kind,
        "photos": len(paths),
        "agreement": f"{np.mean(predictions == reference_predictions):.1%}",
        "predicted": row_count,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a directory of JPEG files")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (image_directory := Path(temporary, "photos")).mkdir()
        for index, file in enumerate(sorted(arguments.photos.rglob("*.jpg"))[: arguments.count]):
            shutil.copy(file, image_directory / f"{index}.jpg")
        for name in arguments.kinds:
            print_table([measure_agreement(name, Path(temporary))])
