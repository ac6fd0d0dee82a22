"""`stillhouse promote`: make the workspace's model the registry's `current` one, even if it is worse."""

from stillhouse.config import ProjectConfig
from stillhouse.errors import UserError, get_first_line
from stillhouse.layout import ProjectLayout
from stillhouse.tracking import get_publisher_lock
from stillhouse.tracking.publisher import Publisher
from stillhouse.tracking.sync import load_current_records, remove_credentials


def promote_model(layout: ProjectLayout, params: ProjectConfig, dataset: str) -> str:
    """Move `current` to the exported model of `dataset`, and return a message for the user."""
    try:
        with get_publisher_lock(layout):
            publisher = Publisher(layout, params.tracking, promoted_dataset=dataset)
            publisher.publish_records(load_current_records(layout, params), {})
    except Exception as error:  # MLflow's, SQLAlchemy's and requests' errors share no base class
        raise UserError(f"could not update the registry ({remove_credentials(get_first_line(error))}).") from None
    version = publisher.model_versions.get(dataset)
    if not version:
        raise UserError(
            f"{dataset} has no registered model. Run `stillhouse run` first. A tracking server gets a model that "
            "starts from your own weights only with `tracking.upload_own_weights`."
        )
    return f"models:/{version.name}@current is version {version.version}."
