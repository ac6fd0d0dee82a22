"""The third-party modules that the fork server imports. None may start an OpenMP pool, or initialise CUDA."""

from stillhouse.config import ProjectConfig
from stillhouse.pipeline.external_inputs import list_models

# Every stage that builds a model imports these.
COMMON_MODULES = (
    "numpy",
    "pydantic.main",
    "ruamel.yaml",
    "filelock",
    "tqdm",
    "PIL.Image",
    "torch",
    "safetensors.torch",
)
MODULES_BY_PROVIDER = {
    "timm": ("timm",),
    "torchvision": ("torchvision",),
    "hf": (
        "transformers.modeling_utils",
        "transformers.models.auto.image_processing_auto",
        "transformers.modeling_layers",
    ),
}
# In the order in which stages first need them.
DEFERRED_MODULES = ("scipy.cluster.hierarchy", "scipy.sparse.csgraph", "onnx", "pandas", "matplotlib.figure")


def list_required_modules(params: ProjectConfig) -> list[str]:
    """List the modules that building the models of `params` imports."""
    modules = list(COMMON_MODULES)
    for dataset in params.datasets.values():
        for model in list_models(dataset).values():
            for part in (model, *model.backbones):
                modules += MODULES_BY_PROVIDER.get(part.provider, ())
    return list(dict.fromkeys(modules))
