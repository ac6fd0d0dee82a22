import copy
from itertools import islice

import numpy as np
import pytest
import torch

from stillhouse.config import (
    AugmentationConfig,
    ComputeConfig,
    DatasetConfig,
    LossConfig,
    ModelConfig,
    ScoreConfig,
    StudentConfig,
    TeacherConfig,
    TrainingConfig,
)
from stillhouse.distillation import OnlineTeacherLoader, StudentObjective, StudentTrainer
from stillhouse.errors import UserError
from stillhouse.files import hash_file
from stillhouse.models.classifier import Classifier
from stillhouse.models.introspection import FeatureExtractor
from stillhouse.teacher.finetuning import fit_all_layers, fit_head
from stillhouse.teacher.score_store import ScoreStore
from stillhouse.teacher.scoring import SubsetScorer, create_teacher_model
from stillhouse.training.checkpointing import CheckpointManager
from stillhouse.training.data_loader import BatchLoader
from stillhouse.training.device import select_compute_config
from stillhouse.training.objective import SupervisedObjective
from stillhouse.training.optimizers import Muon, compute_learning_rate, create_optimizers, step_optimizers
from stillhouse.training.reparameterization import apply_locality_mask, apply_whitening
from stillhouse.training.trainer import Trainer, run_training_loop

CPU = ComputeConfig(device="cpu")
CNN = ModelConfig(architecture="cnn", channels=[4, 8], pool_after=[1, 2], hidden=[12])
MLP = ModelConfig(architecture="mlp", hidden=[16], whiten=True, local=True)
AUGMENTATION = AugmentationConfig(crop=0.5, flip=0.5, shift=0.5, warp=0.5, mixup=0.5, cutmix=0.5)
SCORE = ScoreConfig(views=4, labeled_views=3, augment=AUGMENTATION)
KL = StudentConfig(subsets=["unlabeled"], loss=LossConfig(responses=1), steps=30, batch_size=16, learning_rate=0.01)
HYBRID = KL.model_copy(update={"loss": LossConfig(responses=1, features=1), "alpha": 0.25})


class InterruptingCheckpointManager(CheckpointManager):
    """Is always due, and raises KeyboardInterrupt after `save_count` saves."""

    is_due = True

    def __init__(self, directory, runtime, save_count):
        super().__init__(directory, runtime)
        self.remaining_saves = save_count

    def save_state(self, name, state):
        if self.remaining_saves == 0:
            raise KeyboardInterrupt
        self.remaining_saves -= 1
        super().save_state(name, state)


def get_subset_arrays(data, subset):
    return Trainer(data, CPU).get_subset_arrays(subset)


def store_scored_views(teacher, arrays, subset, checkpoints, directory):
    runtime = checkpoints.runtime
    teacher_model = create_teacher_model(teacher.model, teacher.layer, runtime)
    example_images = runtime.move_to_device(arrays["images"][:2])
    scorer = SubsetScorer(teacher_model, subset, arrays, example_images, SCORE, checkpoints)
    scorer.score_views(seed=0)
    score_store = ScoreStore(directory)
    scorer.move_to_store(score_store)
    return score_store


def iter_augmented_batches(loader, batch_size, seed=0):
    generator = loader.runtime.create_generator(seed)
    return (loader.augment_batch(raw_batch, generator) for raw_batch in loader.iter_batches(batch_size, seed))


def build_model(settings, data):
    return Classifier(settings, data.shape, data.classes)


def has_equal_state(first, second):
    tensor_pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in tensor_pairs)


@pytest.fixture
def teacher(data):
    return FeatureExtractor(build_model(CNN, data), "features")


@pytest.fixture(params=["stored", "online"])
def view_loader(request, data, teacher, runtime, working_directory):
    teacher.train()  # the code under test must switch it to eval mode
    arrays = get_subset_arrays(data, "unlabeled")
    if request.param == "online":
        return OnlineTeacherLoader(runtime, [arrays]).set_teacher(teacher, SCORE, ["unlabeled"])
    checkpoints = CheckpointManager(working_directory, runtime)
    score_store = store_scored_views(teacher, arrays, "unlabeled", checkpoints, working_directory)
    columns = {name: score_store.read_array("unlabeled", name) for name in ("images", "logits", "features")}
    return BatchLoader(runtime, [columns])


def test_teacher_outputs_stay_aligned_with_shuffled_views(view_loader, teacher):
    for batch in islice(iter_augmented_batches(view_loader, 16, seed=1), 20):
        logits, features = teacher.eval()(batch["images"])
        assert torch.allclose(batch["logits"], logits, atol=1e-5)
        assert torch.allclose(batch["features"].float(), features, atol=1e-3)


def test_the_teacher_stays_in_eval_mode(view_loader, teacher, data):
    """Train mode would update its batch norm statistics."""
    run_training_loop(StudentObjective(build_model(MLP, data), KL), view_loader, KL, 5, seed=0)
    assert not teacher.model.training
    assert has_equal_state(teacher.model, build_model(CNN, data))


def test_the_student_projection_trains_and_the_teacher_projection_is_frozen(view_loader, data):
    sample = next(iter_augmented_batches(view_loader, 60))["features"].float()
    objective = StudentObjective(build_model(MLP, data), HYBRID, 0, sample)
    initial_objective = copy.deepcopy(objective)
    run_training_loop(objective, view_loader, HYBRID, 5, seed=0)
    assert not has_equal_state(objective.student_projection, initial_objective.student_projection)
    assert has_equal_state(objective.teacher_projection, initial_objective.teacher_projection)
    assert objective.teacher_projection(sample).mean(0).abs().max() < 1e-3
    assert objective.student_projection.out_features > 16


def test_the_hybrid_loss_equals_the_articles_formula(view_loader, data):
    batch = next(iter_augmented_batches(view_loader, 16))
    student = build_model(MLP, data)
    objective = StudentObjective(student, HYBRID, 0, batch["features"].float())
    student_projection = objective.student_projection(student.net[:2](batch["images"]))
    teacher_projection = objective.teacher_projection(batch["features"].float())
    cosine = torch.cosine_similarity(student_projection, teacher_projection).mean()
    expected = 0.25 * StudentObjective(student, KL)(batch)["loss"] - 0.75 * cosine
    assert torch.allclose(objective(batch)["loss"], expected, atol=1e-5)


def test_feature_stride_subsamples_only_the_feature_loss(view_loader, data):
    batch = next(iter_augmented_batches(view_loader, 16))
    student = build_model(MLP, data)
    sample = batch["features"].float()
    unstrided = StudentObjective(student, HYBRID, 0, sample)
    strided = StudentObjective(student, HYBRID.model_copy(update={"feature_stride": 4}), 0, sample)
    subsampled_batch = {name: column[::4] for name, column in batch.items()}
    assert torch.allclose(strided(batch)["feature_loss"], unstrided(subsampled_batch)["feature_loss"], atol=1e-5)
    assert torch.equal(strided(batch)["response_loss"], unstrided(batch)["response_loss"])


@pytest.mark.parametrize(("steps_for", "expected_steps"), [(None, 4), (100, 4), (24, 10)])
def test_the_step_count_scales_with_the_image_count_above_steps_for(data, working_directory, steps_for, expected_steps):
    control = {"subsets": ["labeled"], "loss": {"labels": 1}, "steps": 4, "batch_size": 8, "steps_for": steps_for}
    blocks = {"prepare": {"source": "shapes"}, "teacher": {"model": MLP}, "student": MLP, "control": control}
    dataset = DatasetConfig.model_validate(blocks)
    trainer = StudentTrainer(data, working_directory, dataset, "control", CPU)
    assert trainer.train_student(dataset.students["control"], seed=0).images_seen == 8 * expected_steps


def test_the_loss_is_a_weighted_sum_of_label_and_response_terms(data, runtime):
    logits = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
    parts = [get_subset_arrays(data, subset) | {"logits": logits} for subset in ("labeled", "unlabeled")]
    batch = next(iter_augmented_batches(BatchLoader(runtime, parts, class_count=3), 120))
    student = build_model(MLP, data)
    terms = StudentObjective(student, KL.model_copy(update={"loss": LossConfig(labels=3, responses=2)}))(batch)
    images = torch.tensor(parts[0]["images"])
    labels = torch.tensor(parts[0]["labels"])
    assert torch.allclose(terms["label_loss"], torch.nn.functional.cross_entropy(student(images), labels) / 2)
    assert torch.allclose(terms["loss"], 3 * terms["label_loss"] + 2 * terms["response_loss"])


def test_views_of_labeled_images_keep_their_labels(data, teacher, runtime, working_directory):
    labels = data.get_labels("labeled")
    images = np.ones((60, 1, 16, 16), np.float32) * labels[:, None, None, None].astype(np.float32)
    checkpoints = CheckpointManager(working_directory, runtime)
    arrays = {"images": images, "labels": labels}
    score_store = store_scored_views(teacher, arrays, "labeled", checkpoints, working_directory)
    view_labels = score_store.read_array("labeled", "labels")
    assert len(view_labels) == 180
    np.testing.assert_allclose(score_store.read_array("labeled", "images")[:, 0, 8, 8], view_labels, atol=1e-4)


def test_each_epoch_has_each_row_once(runtime):
    loader = BatchLoader(runtime, [{"images": np.arange(5.0)}, {"images": np.arange(5.0, 12)}])
    rows = torch.cat([batch["images"] for batch in islice(loader.iter_batches(4, 0), 6)]).tolist()
    assert sorted(rows[:12]) == sorted(rows[12:]) == list(range(12))
    assert rows[:12] != rows[12:]


def test_weight_decay_applies_to_matrices_and_kernels_but_not_biases(data):
    model = build_model(CNN, data)
    initial_model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizers = create_optimizers(SupervisedObjective(model), TrainingConfig(optimizer="muon", weight_decay=0.5))
    step_optimizers(optimizers, torch.tensor(0.1))
    for updated, initial in zip(model.parameters(), initial_model.parameters(), strict=True):
        assert torch.allclose(updated, initial * (0.95 if updated.ndim > 1 else 1))


def test_one_cycle_warms_up_for_a_tenth_of_the_steps_and_decays_to_zero():
    learning_rates = [compute_learning_rate(TrainingConfig(learning_rate=2), step, 100) for step in (0, 4, 9, 55, 99)]
    assert learning_rates == pytest.approx([0.2, 1, 2, 1, 2 / 90])
    assert compute_learning_rate(TrainingConfig(learning_rate=2, schedule="constant"), 99, 100) == 2


def test_the_muon_update_is_the_negative_orthogonalized_gradient():
    weight = torch.zeros(8, 4, 3, 3, requires_grad=True)
    noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    gradient = noise * torch.logspace(0, 1, 8).view(-1, 1, 1, 1)
    weight.grad = gradient
    step_optimizers([Muon([weight], 0)], torch.tensor(1.0))
    left, _, right = torch.linalg.svd(gradient.flatten(1), full_matrices=False)
    assert torch.cosine_similarity(weight.flatten(), -(left @ right).flatten(), 0) > 0.97
    assert 0.14 < weight.square().mean().sqrt() < 0.24


@torch.no_grad()
def test_whitening_and_the_locality_mask_fold_into_the_weights(data):
    model = build_model(MLP, data)
    images = torch.tensor(data.get_images("val"))
    initial_logits = model(images)
    with apply_whitening(model, images, keep_function=True), apply_locality_mask(model, 0, keep_function=True):
        assert torch.allclose(model(images), initial_logits, atol=1e-4)
        for parameter in model.parameters():
            parameter.mul_(1.5)
        updated_logits = model(images)
    assert torch.allclose(model(images), updated_logits, atol=1e-4)
    assert model.parameter_count == 4163


def test_resumed_training_is_byte_identical(data, runtime, working_directory, capsys):
    settings = TrainingConfig(batch_size=16, optimizer="muon")
    loader = BatchLoader(runtime, [get_subset_arrays(data, "labeled")], 3, AUGMENTATION)

    def train_model(checkpoints):
        model = build_model(CNN, data)
        model.net.fc1.append(torch.nn.Dropout())
        history = run_training_loop(SupervisedObjective(model, 0.1), loader, settings, 25, 0, checkpoints=checkpoints)
        return model, history

    with pytest.raises(KeyboardInterrupt):
        train_model(InterruptingCheckpointManager(working_directory, runtime, save_count=11))
    resumed_model, resumed_history = train_model(CheckpointManager(working_directory, runtime))
    expected_model, expected_history = train_model(None)
    assert "resuming at step 11" in capsys.readouterr().out
    assert has_equal_state(resumed_model, expected_model)
    assert resumed_history == expected_history


def test_resumed_scoring_is_byte_identical(data, teacher, runtime, working_directory, capsys):
    def hash_scored_views(checkpoints):
        store_scored_views(teacher, get_subset_arrays(data, "unlabeled"), "unlabeled", checkpoints, working_directory)
        return [hash_file(file) for file in sorted(working_directory.glob("*.npy"))]

    expected_hashes = hash_scored_views(CheckpointManager(working_directory, runtime))
    with pytest.raises(KeyboardInterrupt):
        hash_scored_views(InterruptingCheckpointManager(working_directory, runtime, save_count=2))
    assert hash_scored_views(CheckpointManager(working_directory, runtime)) == expected_hashes
    assert "resuming at view 120" in capsys.readouterr().out


def test_the_divergence_error_names_the_learning_rate(data):
    settings = TeacherConfig(model=MLP, epochs=20, learning_rate=1e30)
    with pytest.raises(UserError, match=r"NaN.*learning_rate=1e\+30"):
        fit_all_layers(Trainer(data, ComputeConfig()), build_model(MLP, data), settings, 0)


def test_fit_head_leaves_the_backbone_unchanged(data):
    model = build_model(MLP, data)
    settings = TeacherConfig(model=MLP, train="head", weights="-", epochs=200, learning_rate=0.1)
    result = fit_head(Trainer(data, ComputeConfig()), model, settings, 0)
    assert result.history[-1]["val_accuracy"] > 0.55
    assert has_equal_state(model.cpu().net.fc1, build_model(MLP, data).net.fc1)


def test_frozen_layers_keep_their_weights_and_statistics(view_loader, data):
    student = build_model(CNN, data)
    initial_net = copy.deepcopy(student.net)
    objective = StudentObjective(student, KL.model_copy(update={"freeze": ["conv1", "*2.0"]}))
    run_training_loop(objective, view_loader, KL, 20, seed=0)
    unchanged_layers = [
        name
        for name in ("conv1", "conv2.0", "conv2.2", "head")
        if has_equal_state(student.net.get_submodule(name), initial_net.get_submodule(name))
    ]
    assert unchanged_layers == ["conv1", "conv2.0"]


def test_head_rate_multiplies_the_learning_rate_of_the_head(view_loader, data):
    student = build_model(MLP, data)
    initial_student = copy.deepcopy(student)
    settings = KL.model_copy(update={"head_rate": 5, "schedule": "constant"})
    run_training_loop(StudentObjective(student, settings), view_loader, settings, 1, seed=0)
    parameter_pairs = zip(student.parameters(), initial_student.parameters(), strict=True)
    max_updates = [(updated - initial).abs().max().item() for updated, initial in parameter_pairs]
    assert max_updates == pytest.approx([0.01, 0.01, 0.05, 0.05], rel=0.01)  # Adam's first update is the learning rate


def test_dropout_applies_only_inside_the_objective_in_train_mode(data):
    batch = {"images": torch.tensor(data.get_images("val")), "logits": torch.zeros(1, 3)}
    student = build_model(MLP, data)
    objective = StudentObjective(student, KL.model_copy(update={"dropout": 0.5}))
    initial_logits = student(batch["images"])
    assert objective.train()(batch)["loss"] != objective(batch)["loss"]
    assert objective.eval()(batch)["loss"] == StudentObjective(student, KL)(batch)["loss"]
    assert torch.equal(student.train()(batch["images"]), initial_logits)


def test_a_corrupt_checkpoint_is_ignored(runtime, working_directory):
    checkpoints = CheckpointManager(working_directory, runtime)
    checkpoints.save_state("seed0", {"weights": torch.ones(64)})
    path = checkpoints.directory / "seed0"
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    state = {"weights": torch.zeros(64)}
    checkpoints.restore_state("seed0", state)
    assert not state["weights"].any()


def test_a_user_class_is_captured_as_a_cuda_graph_only_on_request():
    custom, builtin = ModelConfig(architecture="mine:Net"), ModelConfig(architecture="timm:resnet18")
    assert not select_compute_config(ComputeConfig(), custom, 1).cuda_graphs
    assert select_compute_config(ComputeConfig(cuda_graphs=True), custom, 1).cuda_graphs
    assert select_compute_config(ComputeConfig(), builtin, 1).cuda_graphs
