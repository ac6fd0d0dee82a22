"""The MLflow loader module of a logged model.safetensors. Logged models store this module's path, and no pickle."""

from pathlib import Path

from stillhouse.models.torch_inference import TorchModel


class LoggedClassifier:
    def __init__(self, path: str) -> None:
        """`path` is the model file, or a directory that holds it together with its backbones."""
        model_path = Path(path, "model.safetensors") if Path(path).is_dir() else Path(path)
        self.predict = TorchModel(model_path).compute_logits


_load_pyfunc = LoggedClassifier
