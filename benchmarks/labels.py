"""Whether the report finds wrong labels, and whether its choice of images to label beats a random one.

It takes a project that has been run as far as `score` with the default teacher, and changes none of its results.
A CSV of the unlabelled images' true classes simulates the annotator.
"""

import argparse
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.tables import print_table
from stillhouse import Project
from stillhouse.data.label_store import LabelSheet
from stillhouse.data.prepared import PreparedDataset
from stillhouse.evaluation.metrics import compute_accuracy
from stillhouse.labeling.image_table_csv import list_images
from stillhouse.labeling.ranking import rank_suspect_labels, rank_unlabeled_images
from stillhouse.labeling.teacher_outputs import TeacherOutputs, load_teacher_outputs
from stillhouse.models.serialization import load_model
from stillhouse.teacher.linear_probe import fit_probe
from stillhouse.teacher.score_store import ScoreStore
from stillhouse.training.trainer import Trainer

DATASET, DRAW_COUNT = "images", 5
LABEL_ERROR_COUNT, REVIEWED_COUNT = 20, 40
ADDED_LABEL_COUNTS = (100, 200, 300, 400)


@dataclass(frozen=True)
class EditedDataset(PreparedDataset):
    """The prepared data with some arrays replaced, which saves decoding every image again."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def get_images(self, subset: str) -> np.ndarray:
        return self.arrays.get(f"{subset} images", super().get_images(subset))

    def get_labels(self, subset: str) -> np.ndarray | None:
        return self.arrays.get(f"{subset} labels", super().get_labels(subset))

    def get_duplicate_groups(self, subset: str) -> np.ndarray:
        groups = super().get_duplicate_groups(subset)
        return np.concatenate([groups, np.arange(len(groups), len(self.get_images(subset)))])


def load_scored_images(project: Project, data: PreparedDataset) -> tuple[dict[str, pd.DataFrame], TeacherOutputs]:
    outputs = project.layout.get_output_directory(DATASET)
    teacher_outputs = load_teacher_outputs(ScoreStore(outputs / "score"), outputs / "teacher", data)
    assert teacher_outputs
    return list_images(data, outputs / "prepare/files.csv"), teacher_outputs


def count_detected_label_errors(project: Project, draw: int) -> int:
    data = PreparedDataset(project.layout.get_prepared_directory(DATASET))
    rng = np.random.default_rng(draw)
    class_count = len(data.classes)
    split = len(data.get_images("labeled"))
    labels = np.concatenate([np.asarray(data.get_labels(subset)) for subset in ("labeled", "val")])
    error_indices = rng.choice(len(labels), LABEL_ERROR_COUNT, replace=False)
    labels[error_indices] = (labels[error_indices] + rng.integers(1, class_count, LABEL_ERROR_COUNT)) % class_count
    data = EditedDataset(data.directory, {"labeled labels": labels[:split], "val labels": labels[split:]})
    suspects = rank_suspect_labels(
        *load_scored_images(project, data), data
    )  # frozen features do not depend on the labels
    return int(np.isin(error_indices, suspects.index[:REVIEWED_COUNT]).sum())


def compute_teacher_accuracy(project: Project, added: pd.DataFrame) -> float:
    """On the test images, after these rows of label_next.csv have been given their `truth`."""
    layout, settings, added = project.layout, project.params.get_dataset(DATASET), added.sort_values("row")
    data = PreparedDataset(layout.get_prepared_directory(DATASET))
    arrays = {
        "labeled images": np.concatenate([data.get_images("labeled"), data.get_images("unlabeled")[added["row"]]]),
        "labeled labels": np.concatenate([data.get_labels("labeled"), added["truth"]]),
        "unlabeled images": np.delete(data.get_images("unlabeled"), added["row"], 0),
    }
    trainer = Trainer(EditedDataset(data.directory, arrays), project.params.compute)
    teacher = load_model(layout.get_output_directory(DATASET) / "teacher/model.safetensors")
    result = fit_probe(trainer, teacher, settings.teacher, settings.seed, layout.feature_cache_directory)
    return compute_accuracy(result.logits["test"], np.asarray(data.get_labels("test")))


def compute_learning_curves(project: Project, truth: Path) -> pd.DataFrame:
    """A row for each number of added labels, and a column for label_next and for each random draw."""
    data = PreparedDataset(project.layout.get_prepared_directory(DATASET))
    ranking, classes = rank_unlabeled_images(*load_scored_images(project, data), data), data.classes
    labels = {(truth.parent / entry.path).resolve(): entry.label for entry in LabelSheet(truth).entries}
    ranking["truth"] = [classes.index(labels[(project.root / path).resolve()]) for path in ranking["path"]]
    by_row = ranking.sort_values("row")
    orders = {"label_next": ranking} | {
        f"random {draw}": by_row.sample(frac=1, random_state=draw) for draw in range(DRAW_COUNT)
    }
    start = compute_teacher_accuracy(project, ranking[:0])
    accuracies = {
        name: [start, *(compute_teacher_accuracy(project, order[:n]) for n in ADDED_LABEL_COUNTS)]
        for name, order in orders.items()
    }
    return pd.DataFrame(accuracies, [0, *ADDED_LABEL_COUNTS])


def plot_learning_curves(table: pd.DataFrame, path: Path) -> None:
    figure = Figure((5.5, 3.3), layout="constrained")
    axes = figure.subplots()
    draws = table.drop(columns="label_next")
    axes.plot(table["label_next"], "o-", color="#0072b2", label="from label_next.csv")
    axes.plot(draws.mean(axis=1), "o-", color="#777777", label=f"at random: mean and range of {DRAW_COUNT} draws")
    axes.fill_between(table.index, draws.min(axis=1), draws.max(axis=1), color="#777777", alpha=0.2, linewidth=0)
    axes.set(xlabel="labels added", ylabel="the teacher's test accuracy", xticks=table.index)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.yaxis.get_major_locator().set_params(steps=[1, 2, 10])  # type: ignore[call-arg]
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper left")
    figure.savefig(path, dpi=120)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Project)
    parser.add_argument("truth", type=Path, help="a CSV of path and label, with paths from its own directory")
    parser.add_argument("--plot", type=Path, help="an image file to write")
    options = parser.parse_args()
    detected_counts = [count_detected_label_errors(options.project, draw) for draw in range(2 * DRAW_COUNT)]
    print(
        f"Of {LABEL_ERROR_COUNT} wrong labels, the first {REVIEWED_COUNT} suspects held: {detected_counts}\n",
        flush=True,
    )
    table = compute_learning_curves(options.project, options.truth.resolve())
    print_table([{"labels added": count, **row.map("{:.1%}".format)} for count, row in table.iterrows()])
    if options.plot:
        plot_learning_curves(table, options.plot)
