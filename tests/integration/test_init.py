import csv
import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sample_images import COLORS, create_color_image, save_image, write_images
from teachers import run_stages
from typer.main import get_command

import stillhouse
from stillhouse.cli import app
from stillhouse.config.params_file import dump_yaml, read_document
from stillhouse.data.sources.images import list_classes
from stillhouse.errors import UserError
from stillhouse.scaffold import params_template, patch_recipe, student_selection
from stillhouse.scaffold.architectures import MOBILENET_V3
from stillhouse.scaffold.dataset_summary import DatasetSummary
from stillhouse.scaffold.effort import EFFORTS
from stillhouse.scaffold.image_sizes import round_to_stride
from stillhouse.scaffold.options import InitOptions
from stillhouse.scaffold.recipes import MachineProfile, plan_budget


@pytest.fixture
def labeled_directory(working_directory):
    write_images(working_directory / "labeled", 6, 0)
    return working_directory / "labeled"


def init_dataset_config(**options):
    return stillhouse.init("project", **options).params.get_dataset("images")


def test_labeled_images_are_sufficient_and_the_control_has_the_students_network(labeled_directory):
    settings = init_dataset_config(labeled="labeled")
    assert list(settings.students) == ["supervised_student", "distill_hybrid"]
    assert settings.get_model_config("supervised_student") == settings.get_model_config("distill_hybrid")
    assert settings.student.pretrained
    assert not settings.teacher.balance


def test_the_controls_step_count_grows_with_the_labeled_image_count(labeled_directory, working_directory):
    write_images(working_directory / "unlabeled", 3, 7000, labeled=False)
    control = init_dataset_config(labeled="labeled", unlabeled="unlabeled").students["supervised_student"]
    assert control.get_step_count(3 * len(list(labeled_directory.glob("*/*")))) == 3 * control.steps


def test_a_root_with_splits_gives_its_classes_and_its_splits(working_directory):
    for index, split in enumerate(("train", "valid", "test")):
        write_images(working_directory / "export" / split, 4, 1000 * index)
    assert init_dataset_config(labeled="export").prepare.labeled == "../export"
    with pytest.raises(UserError, match="two val subsets"):
        stillhouse.init("other", labeled="export", val="export/test")


def test_imbalanced_classes_are_balanced_for_every_model(labeled_directory):
    for index in range(10):
        create_color_image("red", 5000 + index).save(labeled_directory / f"red/more{index}.png")
    settings = init_dataset_config(labeled="labeled")
    assert all(block.balance for block in (settings.teacher, *settings.students.values()))


def test_rotated_16_bit_gray_files_give_their_upright_size_and_bit_depth(working_directory):
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: rotated by 90 degrees
    for index in range(8):
        pixels = np.random.default_rng(index).integers(0, 4096, (20, 60), np.uint16)
        save_image(Image.fromarray(pixels), working_directory / f"scans/{index % 2}/{index}.tif", exif=exif)
    prepare = init_dataset_config(labeled="scans").prepare
    assert (prepare.size, prepare.color, prepare.bit_depth) == ([60, 20], False, 12)


def test_named_students_each_get_a_control(labeled_directory):
    settings = init_dataset_config(labeled="labeled", student=["cnn", "resnet10t"])
    models = {name: settings.get_model_config(name).architecture for name in settings.students}
    assert models == {
        "supervised_student": "cnn",
        "distill_hybrid": "cnn",
        "supervised_resnet10t": "timm:resnet10t",
        "distill_resnet10t": "timm:resnet10t",
    }


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"max_mb": 3, "max_ms": 3}, [("mobilenetv3_small_100", 224)]),
        ({"max_ms": 1.3}, [("mobilenetv4_conv_small", 192), ("mobilenetv3_small_100", 224)]),
        ({"max_ms": 1.3, "effort": "quick"}, [("mobilenetv4_conv_small", 192)]),
        ({"max_mb": 1.5}, [("mobilenetv3_small_050", 224)]),
        ({"max_mb": 0.5}, [("cnn", 16)]),
    ],
)
def test_candidates_are_the_largest_that_fit(labeled_directory, monkeypatch, limits, expected):
    """On a simulated machine, where latency is proportional to the estimated cost."""
    monkeypatch.setattr(
        student_selection, "measure_latency_ms", lambda model: 0.55 * student_selection.estimate_cost(model)
    )
    settings = init_dataset_config(labeled="labeled", **limits)
    models = [settings.get_model_config(name) for name, student in settings.students.items() if student.uses_teacher]
    assert [(model.architecture.removeprefix("timm:").split(".")[0], model.size[0]) for model in models] == expected
    assert (settings.export.max_mb, settings.export.max_ms) == (limits.get("max_mb"), limits.get("max_ms"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unlabeled": "labeled"}, "give --labeled"),
        ({"labeled": "nowhere"}, "does not exist"),
        ({"labeled": "labeled", "max_mb": -1}, "--max-mb"),
        ({"labeled": "labeled", "effort": "most"}, "--effort: .*'quick', 'standard' or 'best'"),
        ({"labeled": "labeled", "labelled": "x"}, "--labelled"),
        pytest.param(
            {"labeled": "labeled", "student": "cnn", "max_ms": 1e-6}, "cnn does not fit", marks=pytest.mark.slow
        ),
        ({"labeled": "labeled", "student": "timm:nonesuch"}, "timm has no model nonesuch"),
        ({"labeled": "labeled", "student": "no such thing"}, "--student"),
        ({"labeled": "labeled", "unlabeled": "."}, "cannot be inside"),
    ],
)
def test_an_invalid_option_is_named_and_creates_no_directory(labeled_directory, working_directory, options, message):
    with pytest.raises(UserError, match=message):
        stillhouse.init("project", **options)
    assert not (working_directory / "project").exists()


def test_at_a_repositorys_root_its_own_files_are_kept(labeled_directory, working_directory):
    subprocess.run(["git", "init", "-q"], check=True)
    (working_directory / ".gitignore").write_text("*.log")
    (working_directory / ".dvc").mkdir()
    (working_directory / ".dvc/config").write_text("[core]\n    remote = mine\n")
    stillhouse.init(".", labeled="labeled", student="cnn")
    assert (working_directory / ".gitignore").read_text().startswith("*.log\n")
    assert {"remote = mine", "analytics = false"} <= set(map(str.strip, (working_directory / ".dvc/config").open()))
    untracked = subprocess.run(["git", "status", "--short", "-uall"], capture_output=True, text=True).stdout
    assert "params.yaml" in untracked
    assert not any(color in untracked for color in COLORS)


@pytest.mark.parametrize(
    ("image_size", "expected_size", "expected_center"),
    [([166, 222], [160, 160], 0.88), ([32, 32], [160, 160], None), ([144, 256], [128, 192], 0.88)],
)
def test_the_default_student_is_square_unless_images_are_elongated_and_center_crops_all_but_thumbnails(
    image_size, expected_size, expected_center
):
    settings = student_selection.build_model_settings(MOBILENET_V3.architecture, [3, *image_size], 160, InitOptions())
    assert (settings["size"], settings.get("centre")) == (expected_size, expected_center)


@pytest.mark.parametrize("effort", ["quick", "standard", "best"])
def test_a_gpu_gets_the_same_students_and_no_smaller_a_teacher(labeled_directory, monkeypatch, effort):
    monkeypatch.setattr(params_template, "estimate_run_seconds", lambda *arguments: 60)
    projects = []
    for machine in (MachineProfile(1, 1), MachineProfile(20, 60, has_gpu=True)):
        monkeypatch.setattr(MachineProfile, "detect_current", lambda machine=machine: machine)
        project = stillhouse.init(f"gpu-{machine.has_gpu}", labeled="labeled", effort=effort)
        projects.append(project.params.get_dataset("images"))
    cpu, gpu = projects
    assert (gpu.student, gpu.students) == (cpu.student, cpu.students)
    cpu_area, gpu_area = (
        sum(math.prod(part.size) for part in settings.teacher.model.backbones) for settings in projects
    )
    assert gpu_area == cpu_area if effort == "best" else gpu_area > cpu_area


@given(st.integers(12, 5000), st.integers(0, 1_000_000))
def test_more_effort_is_never_fewer_samples_and_the_control_makes_as_many_epochs(labeled_count, unlabeled_count):
    summary = DatasetSummary(
        {"labeled": labeled_count, "unlabeled": unlabeled_count}, ["a", "b"], False, [200, 200], True, 16
    )
    budgets = [plan_budget(summary, effort, cost=1) for effort in EFFORTS.values()]
    sample_counts = [budget.distilled.sample_count for budget in budgets]
    assert sample_counts == sorted(sample_counts)
    for budget in budgets:
        distilled_epochs = (budget.distilled.sample_count - budget.distilled.batch_size) / summary.image_count
        assert budget.control.sample_count / labeled_count >= distilled_epochs > 1.9
        assert unlabeled_count or budget.control == budget.distilled


def test_sizes_keep_their_aspect_ratio_in_multiples_of_the_stride():
    assert [round_to_stride(size, 160, 32) for size in ([30, 30], [300, 400], [10, 900])] == [
        [160, 160],
        [128, 192],
        [64, 256],
    ]


def test_init_prints_the_classes_and_their_counts(labeled_directory, capsys):
    init_dataset_config(labeled="labeled", student="cnn")
    assert "3 classes: blue (6), green (6), red (6)." in capsys.readouterr().out


def test_init_refuses_classes_that_prepare_could_not_split(working_directory):
    write_images(working_directory / "labeled", 2, 0)
    with pytest.raises(UserError, match="each class needs 3 or more"):
        init_dataset_config(labeled="labeled")


def test_images_are_stored_at_the_size_of_a_larger_student(working_directory, monkeypatch):
    for index in range(6):
        save_image(create_color_image("red", index, (300, 300)), working_directory / f"labeled/{index % 2}/{index}.jpg")
    monkeypatch.setattr(student_selection, "measure_latency_ms", lambda model: 1)
    monkeypatch.setattr(patch_recipe, "SIDE", 200)
    settings = init_dataset_config(labeled="labeled", max_ms=100, student=MOBILENET_V3.architecture)
    assert (settings.student.size, settings.student.centre, settings.prepare.size) == ([224, 224], 0.88, [255, 255])


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["b/blue", "g_to_r/green", "g_to_r/red"], "3 classes: blue (3), green (3), red (3)"),
        (["cat/2024-01", "cat/2024-02", "dog/2024-03"], "2 classes: cat (6), dog (3)"),
        (["cat/images", "dog/images"], "2 classes: cat (3), dog (3)"),
        (["wrapper/cat", "wrapper/dog"], "2 classes: cat (3), dog (3)"),
        (["north/cat", "north/dog", "south/cat"], None),
    ],
)
def test_nested_directories_give_their_classes_or_name_the_option(working_directory, capsys, directories, expected):
    for index, directory in enumerate(directories * 3):
        save_image(create_color_image("red", index), working_directory / f"labeled/{directory}/{index}.png")
    if not expected:
        with pytest.raises(UserError, match="--class-level top or --class-level leaf"):
            init_dataset_config(labeled="labeled", student="cnn")
    prepare = init_dataset_config(labeled="labeled", student="cnn", class_level=None if expected else "leaf").prepare
    output = capsys.readouterr().out
    assert (expected or "2 classes: cat (6), dog (3)") in output
    assert all(f"{name} (" in output for name in list_classes(prepare, working_directory / "project"))


def test_upgrade_keeps_format_3_added_labels_when_images_are_renamed_afterwards(labeled_directory, working_directory):
    unlabeled_directory = working_directory / "unlabeled"
    write_images(unlabeled_directory, 3, 7000, labeled=False)
    project = stillhouse.init("project", labeled="labeled", unlabeled="unlabeled", student="cnn")
    document = read_document(project.layout.params_path)
    del document["datasets"]["images"]["prepare"]["added_labels"]
    project.layout.params_path.write_text(dump_yaml(document))
    sheet = "path,label\n../unlabeled/red0.png,red\n../unlabeled/blue1.png,blue\n"
    (project.root / "added_labels.csv").write_text(sheet)

    assert any("named added_labels.csv" in message for message in project.upgrade())
    assert project.upgrade() == []
    for path in list(unlabeled_directory.iterdir()):
        path.rename(path.with_name(f"renamed-{path.name}"))
    run_stages(project, "prepare")

    [listing_path] = project.root.rglob("files.csv")
    with listing_path.open() as file:
        rows = [row for row in csv.DictReader(file) if "renamed-" in row["path"] and row["label"]]
    assert {row["path"]: (row["subset"], row["label"]) for row in rows} == {
        "../unlabeled/renamed-red0.png": ("labeled", "red"),
        "../unlabeled/renamed-blue1.png": ("labeled", "blue"),
    }


def test_the_commands_have_their_documented_names():
    expected = {"init", "run", "label", "tune", "ui", "join", "promote", "repair", "relocate", "upgrade"}
    expected |= {"predict", "evaluate", "drift", "explain", "serve", "bundle"}
    assert set(get_command(app).commands) == expected


def test_importing_the_cli_loads_no_heavy_library():
    code = "import sys, stillhouse.cli; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"numpy", "PIL", "pydantic", "onnxruntime", "pandas", "torch", "mlflow"}.isdisjoint(modules)


def write_frames(directory, size):
    for index in range(8):
        save_image(create_color_image("red", index).resize(size), directory / "ab"[index % 2] / f"{index}.jpg")


def test_size_sets_every_size_and_crops_no_border(working_directory):
    write_frames(working_directory / "labeled", (1280, 720))
    default = init_dataset_config(labeled="labeled")
    settings = stillhouse.init("larger", labeled="labeled", size=384).params.get_dataset("images")
    assert settings.prepare.size == settings.student.size == [288, 512]
    assert default.prepare.size == [240, 427]
    assert settings.student.centre == 1
    assert settings.small_objects.model.size is None  # the prepared size
    first_backbones = [config.teacher.model.backbones[0] for config in (settings, default)]
    assert math.prod(first_backbones[0].size) > 2.5 * math.prod(first_backbones[1].size)


def test_a_named_student_is_never_replaced_by_the_patch_network(working_directory):
    write_frames(working_directory / "labeled", (320, 320))
    assert all(student.patch_steps for student in init_dataset_config(labeled="labeled").students.values())
    settings = stillhouse.init("named", labeled="labeled", student="cnn").params.get_dataset("images")
    assert settings.small_objects and not any(student.patch_steps for student in settings.students.values())
