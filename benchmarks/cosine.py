"""Ablate the feature loss in built image projects: retrain the distilled student without it."""

import argparse
from pathlib import Path

from benchmarks.tables import format_difference, format_percent, print_table, score_test_predictions
from stillhouse import Project
from stillhouse.data.prepared import PreparedDataset
from stillhouse.distillation import StudentTrainer
from stillhouse.evaluation.logits import load_logits
from stillhouse.pipeline.process_settings import reuse_freed_memory
from stillhouse.scaffold.params_template import DISTILLED_STUDENT_NAME


def compare_feature_loss(project: Project) -> dict[str, object]:
    data, dataset = (
        PreparedDataset(project.layout.get_prepared_directory("images")),
        project.params.get_dataset("images"),
    )
    outputs, settings = project.layout.get_output_directory("images"), dataset.students[DISTILLED_STUDENT_NAME]
    trainer = StudentTrainer(data, outputs, dataset, DISTILLED_STUDENT_NAME, project.params.compute)
    ablated_settings = settings.model_copy(update={"loss": settings.loss.model_copy(update={"features": 0.0})})
    with_term = score_test_predictions(load_logits(outputs / DISTILLED_STUDENT_NAME), data)
    without_term = score_test_predictions(
        [trainer.train_student(ablated_settings, seed).logits for seed in dataset.seeds], data
    )
    return {
        "photos": project.layout.root.name,
        "without": format_percent(without_term),
        "with": format_percent(with_term),
        "difference": format_difference(with_term, without_term),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("projects", nargs="+", type=Path)
    options = parser.parse_args()
    reuse_freed_memory()
    print_table([compare_feature_loss(Project(root)) for root in options.projects])
