import copy
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML
from sandbox import TINY

from scripts.generate_settings import PAGE_PATH, list_config_classes, render_page
from stillhouse.config import load_params, parse_params
from stillhouse.config.params_file import dump_yaml, edit_params, read_document
from stillhouse.errors import UserError
from stillhouse.layout import get_project_layout
from stillhouse.pipeline.dvc_file import build_entries
from stillhouse.preflight.model_checks import check_models
from stillhouse.scaffold.upgrade import FORMAT_1_STUDENTS, migrate_params

PARAMS_TEXT = TINY.read_text().replace("alpha: 0.5", "alpha: 0.5 # loss")
PARAMS_VALUES = YAML(typ="safe").load(PARAMS_TEXT)
MLP = {"architecture": "mlp", "hidden": [5]}
STUDENT_BLOCK = {"subsets": ["labeled"], "loss": {"labels": 1}, "steps": 5}


def iter_leaf_keys(section, prefix=""):
    for key, value in section.items():
        yield from iter_leaf_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]


def replace_value(dotted_key, value):
    values = copy.deepcopy(PARAMS_VALUES)
    section = values
    *parents, key = dotted_key.split(".")
    for parent in parents:
        section = section[parent]
    section[key] = value
    return values


leaf_keys = st.sampled_from([key for key in iter_leaf_keys(PARAMS_VALUES) if not key.endswith("source")])


@given(leaf_keys, st.sampled_from([-1, {"a": 1}, float("nan"), [[]]]))
def test_an_invalid_value_is_named_in_one_line(key, value):
    with pytest.raises(UserError, match=re.escape(key)) as error:
        parse_params(replace_value(key, value))
    assert "\n" not in str(error.value)


@given(leaf_keys)
def test_an_unknown_key_is_named(key):
    with pytest.raises(UserError, match=re.escape(f"{key}x: unknown key")):
        parse_params(replace_value(f"{key}x", 1))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("distill_hybrid.alpha", 1, "less than 1"),
        ("teacher.epochs", True, "valid integer"),
        ("teacher.epochs", "3", "valid integer"),
        ("student.channels", [8], "`channels` has no effect on mlp"),
        ("distill_kl.optimizer", "muon", "distill_kl: .* mlp has none"),
        ("score.augment", {}, "all views would be the original image"),
        ("score.augment.warp_strength", 0.2, "no effect without `warp`"),
        ("teacher", {"model": MLP, "train": "head", "weights": "w", "optimizer": "muon"}, "`optimizer` has no effect"),
        ("prepare", {"source": "fashion_mnist", "labeled": 50000}, "at most 60000"),
        ("score.teacher_layer", "conv9", "score.teacher_layer: .* features, flatten, fc1"),
        ("distill_kl.loss", {"responses": 1, "labels": 1}, "needs `labeled` among"),
        ("distill_kl.loss", {"features": 1}, "needs `labels` or `responses`"),
        ("distill_kl.augment", {"mixup": 0.5}, "teacher must score mixed images"),
        ("distill_kl.start", "distill_hybrid", "or a student above it"),
        ("supervised_student.subsets", ["labeled", "unlabeled"], "have no targets"),
        ("supervised_student.temperature", 2, "no effect without `loss.responses`"),
        ("report", STUDENT_BLOCK, "cannot name a student"),
        ("wide", STUDENT_BLOCK | {"model": MLP, "start": "baseline"}, "has another model"),
        (
            "wide",
            STUDENT_BLOCK | {"augment": {"crop": 1}, "train_scale": 0.5},
            "wide.train_scale: mlp takes images of one size",
        ),
        ("student", None, "needs a `model`"),
        ("distill_hybrid.projection_width", 50, "projection_width must be above"),
        ("student.hidden", [10**9], "student: this needs .* GB of memory"),
        ("teacher.model", {"architecture": "cnn", "channels": [4], "pool_after": [1] * 5}, "to nothing"),
    ],
)
def test_invalid_settings_are_refused_before_training(key, value, message):
    with pytest.raises(UserError, match=message):
        params = parse_params(replace_value(f"datasets.shapes.{key}", value))
        check_models(get_project_layout(), "shapes", params.get_dataset("shapes"), params.compute)


@pytest.mark.parametrize(
    "text",
    [
        PARAMS_TEXT.replace("learning_rate: 0.01", "learning_rate: 1e-2"),
        PARAMS_TEXT.replace("steps: 10\n", "steps: 1e1\n"),
        PARAMS_TEXT.replace("\n", "\r\n"),
        "\ufeff" + PARAMS_TEXT,
    ],
    ids=["exponent", "whole exponent", "crlf", "bom"],
)
def test_equivalent_yaml_gives_equal_params(working_directory, text):
    assert text != PARAMS_TEXT
    (working_directory / "params.yaml").write_bytes(text.encode())
    assert (
        load_params(get_project_layout().params_path).model_dump_json() == parse_params(PARAMS_VALUES).model_dump_json()
    )


def test_a_duplicate_key_is_refused(working_directory):
    (working_directory / "params.yaml").write_text(PARAMS_TEXT + "compute: {}\n")
    with pytest.raises(UserError, match="duplicate key"):
        load_params(get_project_layout().params_path)


def test_an_edit_changes_only_its_value(working_directory):
    (working_directory / "params.yaml").write_text(PARAMS_TEXT)
    edit_params({"datasets.shapes.distill_hybrid.alpha": 0.7}, get_project_layout().params_path)
    assert (working_directory / "params.yaml").read_text() == PARAMS_TEXT.replace(
        "alpha: 0.5 # loss", "alpha: 0.7 # loss"
    )


def test_optional_blocks_can_be_omitted():
    shapes = {"prepare": {"source": "shapes"}, "teacher": {"model": MLP}, "only": STUDENT_BLOCK | {"model": MLP}}
    stages = build_entries(parse_params({"datasets": {"shapes": shapes}}))
    assert list(stages) == ["check", "prepare", "teacher", "only", "export", "report", "publish"]


@pytest.mark.parametrize("config_class", list_config_classes(), ids=lambda config_class: config_class.__name__)
def test_every_field_has_a_description(config_class):
    assert [key for key, field in config_class.model_fields.items() if not field.description] == []


def test_the_settings_page_equals_the_generated_page():
    page = PAGE_PATH.read_text("utf-8")
    assert page == render_page(page), "run `python scripts/generate_settings.py`"


def test_the_generator_replaces_an_edited_table_and_requires_every_class():
    page = render_page(PAGE_PATH.read_text("utf-8"))
    assert "| `batch_size` | `128` |" in page
    assert render_page(page.replace("| `batch_size` | `128` |", "| `batch_size` | `64` |")) == page
    with pytest.raises(ValueError, match="LossConfig"):
        render_page(page.replace("<!-- generated from LossConfig -->", ""))


def test_migration_separates_students_that_share_a_yaml_anchor(working_directory):
    text_before_students = PARAMS_TEXT.partition("    baseline_student:")[0]
    blocks = "    baseline_student: &b {steps: 3}\n" + "".join(
        f"    {name}: *b\n" for name in list(FORMAT_1_STUDENTS)[1:]
    )
    (working_directory / "params.yaml").write_text(text_before_students + blocks)
    document = read_document(get_project_layout().params_path)
    migrate_params(document, "name")
    students = parse_params(YAML(typ="safe").load(dump_yaml(document))).get_dataset("shapes").students
    assert [list(student.weights) for student in students.values()] == [
        ["labels"],
        ["labels"],
        ["responses"],
        ["responses", "features"],
    ]
