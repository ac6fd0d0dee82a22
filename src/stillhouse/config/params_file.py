"""Read params.yaml as DVC does (YAML 1.2), report validation errors in one line, and edit it with its comments kept."""

import io
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, YAMLError

from stillhouse.config.project import CONTROL_STUDENT_NAME, DatasetConfig, ProjectConfig
from stillhouse.errors import UserError
from stillhouse.files import write_atomic

MAX_REPORTED_ERRORS = 5


def load_params(path: Path) -> ProjectConfig:
    """Read and validate the params.yaml at `path`. Raises UserError if it is missing or invalid."""
    try:
        return parse_params(load_yaml(path.read_text(encoding="utf-8")))
    except FileNotFoundError:
        raise UserError(f"there is no {path} here. Go to a project, or create one with `stillhouse init`.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def parse_params(values: Any) -> ProjectConfig:
    """Validate the parsed YAML `values`. Raises a UserError that names each invalid key by its dotted path."""
    try:
        return ProjectConfig.model_validate(values)
    except ValidationError as validation_error:
        errors = validation_error.errors()
    if any(_is_format_1_error(error) for error in errors):
        raise UserError("params.yaml is from Stillhouse 0.1, whose students have no `loss`. Run `stillhouse upgrade`.")
    raise UserError("params.yaml: " + "; ".join(map(_format_validation_error, errors[:MAX_REPORTED_ERRORS])))


def edit_params(changes: dict[str, Any], path: Path) -> None:
    """Write `changes` to the file at `path`. Keys are dotted paths, such as `datasets.fashion.distill_kl.steps`."""
    document = read_document(path)
    for dotted_key, value in changes.items():
        *parents, key = dotted_key.split(".")
        section = document
        for parent in parents:
            section = section.setdefault(parent, {})
        section[key] = value
    write_atomic(path, dump_yaml(document))


def load_yaml(text: str) -> Any:
    """Parse `text` into plain dicts, lists and scalars."""
    return YAML(typ="safe").load(text)


def read_document(path: Path) -> Any:
    """Parse the file into a round-trip document, which `dump_yaml` serializes with its comments and quotes."""
    return _create_round_trip_yaml().load(path.read_text(encoding="utf-8"))


def dump_yaml(document: Any) -> str:
    buffer = io.StringIO()
    _create_round_trip_yaml().dump(document, buffer)
    return buffer.getvalue()


def _create_round_trip_yaml() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 4096  # no line is wrapped
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    return yaml


def _is_format_1_error(error: ErrorDetails) -> bool:
    return (
        error["type"] == "missing"
        and error["loc"][2:] == (CONTROL_STUDENT_NAME, "loss")
        and "subsets" not in error["input"]
    )


def _format_validation_error(error: ErrorDetails) -> str:
    path = [str(part) for part in error["loc"] if part != "[key]"]
    if path[2:3] == ["prepare"]:
        del path[3:4]  # pydantic inserts the discriminator's value
    match error["type"]:
        case "extra_forbidden":
            message = "unknown key"
        case "model_type" if len(path) == 3 and path[2] not in DatasetConfig.model_fields:
            message = "unknown key"  # only a mapping could be a student
        case "missing":
            message = "missing"
        case "model_type" | "model_attributes_type":
            message = f"must be a section of keys and values, not {error['input']!r:.60}"
        case "value_error":
            message = error["msg"].removeprefix("Value error, ")
        case _:
            message = f"{error['msg'].replace('Input should', 'must')}, not {error['input']!r:.60}"
    return f"{'.'.join(path) or 'top level'}: {message}"
