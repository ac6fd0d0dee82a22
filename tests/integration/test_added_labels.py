"""What the next run makes of added labels that name a new class, no class or several."""

import numpy as np
import pytest
import torch
from multilabel_models import write_stripe_images
from sample_images import create_scene, save_image, write_images
from teachers import run_stages

import stillhouse
from stillhouse.config import TeacherConfig
from stillhouse.data.prepared import NEGATIVES, LabeledRows, PreparedDataset
from stillhouse.labeling.image_table_csv import list_images, write_list
from stillhouse.labeling.ranking import rank_suspect_labels, rank_unlabeled_images
from stillhouse.labeling.session import Answer, open_session
from stillhouse.labeling.teacher_outputs import RANKED_SUBSETS, TeacherOutputs
from stillhouse.models.serialization import load_model
from stillhouse.tasks import get_task
from stillhouse.teacher.linear_probe import fit_labeled_head

BACKBONES = [{"architecture": "timm:test_resnet", "size": 32}]
TEACHER = {"model": {"architecture": "frozen", "backbones": BACKBONES}, "train": "probe", "self_training": 1}
MULTILABEL_PARAMS = """
datasets:
  images:
    task: multilabel
    prepare: {source: images, labeled: labels.csv, unlabeled: unlabeled, size: 24}
    teacher: {model: {architecture: mlp, hidden: [8]}, epochs: 1}
    student: {architecture: mlp, hidden: [4]}
    distill_kl: {subsets: [labeled, unlabeled], loss: {responses: 1}, steps: 1, batch_size: 8, learning_rate: 0.01}
"""


def create_features(cluster_ids, seed=0):
    """Unit vectors around one centre for each cluster. Cluster 3 is nearer to cluster 0 than to the others."""
    centers = torch.eye(5, 16)
    centers[3, 0] = 1
    noise = torch.randn(len(cluster_ids), 16, generator=torch.Generator().manual_seed(seed))
    return torch.nn.functional.normalize(centers[cluster_ids] + 0.1 * noise)


def fit_head(labels, negative_count=0, **settings):
    features = {
        "labeled": create_features(labels),
        NEGATIVES: create_features([3] * negative_count, seed=1),
        "unlabeled": create_features([0, 1, 2, 3] * 10, seed=2),
    }
    labeled = LabeledRows({"labeled": len(labels)}, np.array(labels), np.arange(len(labels)))
    return fit_labeled_head(labeled, max(labels) + 1, features, TeacherConfig(**TEACHER | settings), 0, prior=None)


@pytest.mark.parametrize("balance", [False, True])
def test_negatives_flatten_the_probabilities_of_similar_images_only(balance):
    labels = [0] * 30 + [1] * 10 + [2] * 3
    images = create_features([0, 1, 3], seed=3)
    before, after = (fit_head(labels, count, balance=balance).head(images).softmax(1) for count in (0, 20))
    assert before[2, 0] > 0.9
    assert after[2].max() < 0.5
    assert after[0, 0] > 0.9 and after[1, 1] > 0.9


def test_a_class_with_one_label_does_not_change_the_penalty():
    labels = [0, 1, 2] * 10
    assert fit_head([*labels, 3], balance=True).penalty == fit_head(labels, balance=True).penalty


def test_a_frozen_teacher_is_fitted_to_a_new_class_and_to_negatives(working_directory, capsys):
    write_images(working_directory / "labeled", 8, 0)
    write_images(working_directory / "unlabeled", 6, 1000, labeled=False)
    for index in range(3):
        save_image(create_scene(index, 20), working_directory / f"unlabeled/scene{index}.png")
    project = stillhouse.init("project", labeled="labeled", unlabeled="unlabeled")
    project.set({"datasets.images.teacher": TEACHER})
    rows = [f"../unlabeled/scene{index}.png,{label}" for index, label in enumerate(["apple", "(none)", "(none)"])]
    (project.root / "added_labels.csv").write_text("\n".join(["path,label", *rows]))
    assert run_stages(project, "prepare", "teacher")["test_accuracy"] == 1
    output = capsys.readouterr().out
    assert "2 negative" in output
    assert "new class 'apple': 1 labelled" in output and "no test image" in output
    teacher = load_model(project.root / "outputs/images/teacher/model.safetensors")
    assert teacher.classes == ["blue", "green", "red", "apple"]


def prepare_and_rank(project):
    """Run `prepare`, and write the report's lists for a random teacher. Returns the data and its image tables."""
    run_stages(project, "prepare")
    data = PreparedDataset(project.layout.get_prepared_directory("images"))
    directory = project.layout.get_output_directory("images")
    tables = list_images(data, directory / "prepare/files.csv")
    rng = np.random.default_rng(0)
    logits = {subset: rng.normal(size=(len(tables[subset]), len(data.classes))) for subset in RANKED_SUBSETS}
    arguments = tables, TeacherOutputs(logits, features=logits), data
    (directory / "report").mkdir(exist_ok=True)
    write_list(directory / "report/label_next.csv", rank_unlabeled_images(*arguments, get_task("multilabel")))
    write_list(directory / "report/suspect_labels.csv", rank_suspect_labels(*arguments))
    return data, tables


def test_multilabel_answers_and_corrections_reach_the_next_prepared_data(working_directory):
    paths, class_names = write_stripe_images("labeled", 30)
    rows = [f"{path},{';'.join(names)}" for path, names in zip(paths, class_names, strict=True)]
    (working_directory / "labels.csv").write_text("\n".join(["path,label", *rows]))
    for index in range(5):
        save_image(create_scene(index, 24), working_directory / f"unlabeled/{index}.png")
    (working_directory / "params.yaml").write_text(MULTILABEL_PARAMS)
    project = stillhouse.Project(working_directory)
    prepare_and_rank(project)

    def save_answers(labels, suspects):
        session = open_session(project.layout, project.params, "images", suspects, count=len(labels))
        session.add_class("apple")
        session.save_answers(list(map(Answer, session.items, labels, strict=True)))
        return [item.path for item in session.items.values()]

    *answered_paths, skipped_path = save_answers(["red;blue", "(none)", "apple;green", ""], suspects=False)
    answered_paths += save_answers(["apple"], suspects=True)
    data, tables = prepare_and_rank(project)
    labels = {}
    for subset in ("labeled", "val"):
        labels |= zip(tables[subset]["path"], data.get_labels(subset).tolist(), strict=True)
    assert data.classes == ["blue", "green", "red", "apple"]
    assert [labels.pop(path) for path in answered_paths] == [[1, 0, 1, 0], [0, 0, 0, 0], [0, 1, 0, 1], [0, 0, 0, 1]]
    assert {label[-1] for label in labels.values()} == {0}
    assert skipped_path in [*tables["unlabeled"]["path"], *tables["held_out"]["path"]]
