"""The modules that the fork server of forking.py imports once, so that its children start quickly."""

from importlib import import_module

from stillhouse.pipeline.process_settings import raise_gc_threshold

MODULES = (
    *("dvc.cli", "dvc.repo", "dvc.repo.reproduce", "dvc.repo.experiments", "dvc.stage.run", "scmrepo.git"),
    *("stillhouse.tracking.publisher", "stillhouse.preflight.model_checks", "stillhouse.report.page", "stillhouse.cli"),
    *("mlflow.onnx", "mlflow.store.tracking.sqlalchemy_store", "mlflow.store.model_registry.sqlalchemy_store"),
    *("stillhouse.pipeline.stage_runner", "stillhouse.distillation", "stillhouse.export.onnx_conversion", "timm"),
)

raise_gc_threshold()
for name in MODULES:
    import_module(name)
