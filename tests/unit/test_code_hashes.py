import builtins
import re
import shutil

import pytest
from ruamel.yaml import YAML
from sandbox import CHECKOUT, TINY

from stillhouse.config import load_params, parse_params
from stillhouse.layout import get_project_layout
from stillhouse.pipeline import code_hash
from stillhouse.pipeline.fingerprints import compute_fingerprint
from stillhouse.pipeline.graph import build_stage_graph

PARAMS = load_params(TINY)
STUDENTS = {"baseline_student", "supervised_student", "distill_kl", "distill_hybrid"}


def compute_fingerprints(params=PARAMS):
    return {
        name: compute_fingerprint(get_project_layout(), params, "shapes", node)
        for name, node in build_stage_graph("shapes", params.get_dataset("shapes")).items()
    }


def find_stale_stages(files, edit_text):
    """Apply `edit_text` to the text of `files`, and return the stages whose fingerprints change."""
    before = compute_fingerprints()
    original_texts = {file: file.read_text() for file in files}
    for file, text in original_texts.items():
        file.write_text(edit_text(text))
    assert any(file.read_text() != text for file, text in original_texts.items())
    return {name for name, fingerprint in compute_fingerprints().items() if fingerprint != before[name]}


def hash_source(source, include_messages):
    return code_hash.parse_module(source.encode(), (), include_messages)[0]


@pytest.fixture
def package_copy(working_directory, monkeypatch):
    """Point the code hash at a copy of src/ and stages/, and return the copy's package directory."""
    for directory in ("src", "stages"):
        shutil.copytree(
            CHECKOUT / directory, working_directory / directory, ignore=shutil.ignore_patterns("__pycache__")
        )
    monkeypatch.setattr(code_hash, "PACKAGE_DIRECTORY", working_directory / "src/stillhouse")
    monkeypatch.setattr(code_hash, "TEMPLATE_DIRECTORY", working_directory)
    return code_hash.PACKAGE_DIRECTORY


@pytest.mark.usefixtures("package_copy")
def test_comments_docstrings_and_formatting_rerun_nothing(working_directory):
    files = list(working_directory.glob("**/*.py"))
    assert find_stale_stages(files, lambda text: text.replace("\n\n\ndef ", "\n\n# a comment\n\n\ndef ")) == set()
    assert find_stale_stages(files, lambda text: text.replace('."""\n', ', reworded."""\n')) == set()


@pytest.mark.parametrize("file", ["training/trainer.py", "config/stages.py", "distillation.py"])
def test_a_reworded_error_retrains_nothing(package_copy, file):
    files = [package_copy / file]
    function = '\n\ndef raise_error():\n    raise UserError("first wording")\n'
    assert find_stale_stages(files, lambda text: text + function) >= STUDENTS
    stale_stages = find_stale_stages(files, lambda text: text.replace("first wording", "second wording"))
    assert stale_stages <= {"prepare", "export", "report"}


@pytest.mark.parametrize(
    "template",
    [
        'print("TEXT")',
        'logger.info(f"TEXT {step}")',
        'logger.warning("TEXT %s", step)',
        'raise DivergenceError(f"{title}: TEXT")',
        'raise UnreadableImageError("TEXT")',
        'raise ValueError("TEXT")',
        'raise UserError(format_error_list("TEXT", items))',
    ],
)
def test_message_text_is_hashed_only_with_prose(template):
    first, second = template.replace("TEXT", "first"), template.replace("TEXT", "second")
    assert hash_source(first, include_messages=False) == hash_source(second, include_messages=False)
    assert hash_source(first, include_messages=True) != hash_source(second, include_messages=True)


def test_every_message_function_is_defined():
    """A renamed function would silently put the text of its messages back in the hash."""
    source = "".join(file.read_text() for file in code_hash.PACKAGE_DIRECTORY.rglob("*.py"))
    defined_names = {*re.findall(r"(?m)^(?:def|class) (\w+)", source), *dir(builtins), "logger.info", "logger.warning"}
    assert set(code_hash.MESSAGE_FUNCTIONS) <= defined_names


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("losses/responses/kl.py", {"distill_kl", "distill_hybrid"}),
        ("losses/features/cosine.py", {"distill_hybrid"}),
        ("losses/responses/dist.py", set()),
        ("losses/cross_entropy.py", {"teacher", "score", *STUDENTS, "export", "report"}),  # through the task
        ("distillation.py", STUDENTS),
        ("data/sources/shapes.py", {"prepare"}),
        ("report/page.html", {"report"}),
        ("report/summary.py", {"report"}),
        ("tracking/runs.py", set()),
    ],
)
def test_changed_code_reruns_exactly_the_stages_that_use_it(package_copy, file, expected):
    assert find_stale_stages([package_copy / file], lambda text: text + "\nADDED_CONSTANT = 1\n") == expected


def test_a_reworded_message_reruns_the_report(package_copy):
    files = [package_copy / "report/summary.py"]
    find_stale_stages(files, lambda text: text + '\nlogger.info("first wording")\n')
    assert find_stale_stages(files, lambda text: text.replace("first wording", "second wording")) == {"report"}


def test_removing_a_student_reruns_export_and_the_report():
    values = YAML(typ="safe").load(TINY)
    del values["datasets"]["shapes"]["distill_kl"]
    before = compute_fingerprints()
    after = compute_fingerprints(parse_params(values))
    assert {name for name in after if after[name] != before[name]} == {"export", "report"}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('torch.einsum("b i, b j -> i j", a, b)', 'torch.einsum("b i, b j -> j i", a, b)'),
        ('prompt = f"a photo of {name}"', 'prompt = f"a sketch of {name}"'),
        ('raise UserError(f"bad {check(1)}")', 'raise UserError(f"bad {check(2)}")'),
        ('logger.info(f"{check(1)}")', 'logger.info(f"{check(2)}")'),
        ('table.info("first")', 'table.info("second")'),
        ("value = 0", "value = False"),
        ("x[:1]", "x[1:]"),
        ('def f():\n    "a cat"\nprompt = f.__doc__', 'def f():\n    "a dog"\nprompt = f.__doc__'),
    ],
)
def test_the_hash_keeps_everything_that_can_affect_a_result(before, after):
    assert hash_source(before, include_messages=False) != hash_source(after, include_messages=False)


def test_the_hash_is_independent_of_the_python_version():
    source = b"import os\n\ndef f(a, /, *, b=1.5):\n    return f'{a!r:>{b}} \\n' + os.sep[::2]\n"
    assert code_hash.parse_module(source, (), include_messages=True)[0] == "179b7119149fd01e4144db1f2b9ea675"
