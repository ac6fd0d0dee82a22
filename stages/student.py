"""Train one student, once for each seed. Its block in params.yaml gives its subsets and its loss terms."""

from stillhouse.data.prepared import PreparedDataset
from stillhouse.distillation import StudentTrainer
from stillhouse.pipeline.stage_context import Metrics, StageContext
from stillhouse.training.device import select_compute_config
from stillhouse.training.results import save_results
from stillhouse.training.warm_start import save_seed_weights


def run(stage: StageContext) -> Metrics:
    data = PreparedDataset(stage.prepared_directory)
    settings = stage.settings.students[stage.name]
    subset_size = sum(len(data.get_images(subset)) for subset in settings.subsets)
    image_count = settings.get_step_count(subset_size) * settings.batch_size * stage.settings.repeats
    compute = select_compute_config(stage.compute, stage.settings.get_model_config(stage.name), image_count)
    trainer = StudentTrainer(
        data, stage.dataset_directory, stage.settings, stage.name, compute, stage.checkpoint_directory, stage.title
    )

    runs = {seed: trainer.train_student(settings, seed) for seed in stage.settings.seeds}

    if trainer.runtime.is_main:
        save_seed_weights(stage.output_directory, runs)
    return save_results(trainer, list(runs.values()), stage.output_directory, stage.model_metadata)
