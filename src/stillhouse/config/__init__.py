"""The typed and validated contents of params.yaml."""

from stillhouse.config.model import ModelConfig
from stillhouse.config.params_file import load_params, parse_params
from stillhouse.config.project import CONTROL_STUDENT_NAME, ComputeConfig, DatasetConfig, ProjectConfig, TrackingConfig
from stillhouse.config.small_objects import SmallObjectsConfig
from stillhouse.config.sources import FashionMnistConfig, ImagesConfig, ShapesConfig
from stillhouse.config.stages import AugmentationConfig, ExportConfig, ScoreConfig, TeacherConfig, TrainingConfig
from stillhouse.config.student import LossConfig, StudentConfig

__all__ = [
    "CONTROL_STUDENT_NAME",
    "AugmentationConfig",
    "ComputeConfig",
    "DatasetConfig",
    "ExportConfig",
    "FashionMnistConfig",
    "ImagesConfig",
    "LossConfig",
    "ModelConfig",
    "ProjectConfig",
    "ScoreConfig",
    "ShapesConfig",
    "SmallObjectsConfig",
    "StudentConfig",
    "TeacherConfig",
    "TrackingConfig",
    "TrainingConfig",
    "load_params",
    "parse_params",
]
