"""`stillhouse.load`: open a model file with the runtime that its extension needs."""

from pathlib import Path

from stillhouse.inference.onnx_model import OnnxModel
from stillhouse.inference.predictor import FilePath, Predictor
from stillhouse.installation import require_full_install


def load(file: FilePath, threads: int | None = None) -> Predictor:
    """Open an exported ONNX file, which loads neither torch nor MLflow, or any stage's model.safetensors.

    `threads` is the number of threads that run an ONNX file. The default is one for each core.
    """
    path = Path(file).expanduser()
    if path.suffix != ".safetensors":
        return Predictor(OnnxModel(path, threads))
    require_full_install(f"the .safetensors file {path}")
    from stillhouse.models.torch_inference import TorchModel

    return Predictor(TorchModel(path))
