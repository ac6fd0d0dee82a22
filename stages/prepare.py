"""Write the labelled, unlabelled, validation, test and held-out subsets."""

import logging

from threadpoolctl import threadpool_limits

from stillhouse.data.overview import format_data_summary, iter_class_warnings, list_data_warnings, save_overview
from stillhouse.data.prepared import SUBSETS, PreparedDataset
from stillhouse.data.sources import get_data_source
from stillhouse.pipeline.stage_context import Metrics, StageContext

logger = logging.getLogger("stillhouse.stages.prepare")


def run(stage: StageContext) -> Metrics:
    settings = stage.settings.prepare
    source = get_data_source(settings)
    data = PreparedDataset(stage.prepared_directory)
    with threadpool_limits(1, "blas"):  # images are processed in parallel threads, which would contend for BLAS's pool
        inventory = source.prepare_dataset(settings, data, stage.layout.home, stage.settings.is_multilabel)
    data.write_split_off(inventory.split_off)

    save_overview(data, inventory, stage.output_directory)
    logger.info(format_data_summary(data, inventory, stage.output_directory))
    for warning in [*list_data_warnings(inventory), *iter_class_warnings(data)]:
        logger.warning(warning)

    image_counts = {f"{subset}_images": len(data.get_images(subset)) for subset in SUBSETS}
    return image_counts | {"left_out": len(inventory.exclusion_reasons), "skipped": len(inventory.skip_reasons)}
