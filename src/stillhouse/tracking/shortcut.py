"""The MLflow loader module of `runs:/<id>/model`, an alias of the run's logged model. Runs store this module's path."""

from mlflow.models import Model
from mlflow.pyfunc import PyFuncModel, load_model


def _load_pyfunc(path: str) -> PyFuncModel:
    return load_model(Model.load(path).metadata["leads_to"])
