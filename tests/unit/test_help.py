import re

from typer.testing import CliRunner

from stillhouse.cli import app
from stillhouse.scaffold.options import InitOptions


def test_every_option_of_init_is_listed_in_a_section():
    output = CliRunner().invoke(app, ["init", "--help"]).stdout
    sections = {
        section.partition(":")[0]: re.findall(r"^  --([\w-]+)", section, re.MULTILINE)
        for section in output.split("\n\n")
    }
    assert sections.pop("Other options") == ["help"]
    assert sections["Images"][:2] == ["labeled", "unlabeled"]
    assert "teacher-mean" in sections["Your own teacher"]
    listed_fields = [option.replace("-", "_") for options in sections.values() for option in options]
    assert sorted(listed_fields) == sorted(InitOptions.model_fields)
