"""Rewrite the generated blocks of docs/settings.md from the config classes: `python scripts/generate_settings.py`.

A block lies between `<!-- generated from CLASS -->` and `<!-- end -->`, and holds the class's docstring and a table of
its fields. The text outside the blocks is edited by hand.
"""

import inspect
import json
import re
from pathlib import Path

from pydantic.fields import FieldInfo

from stillhouse.config.base import BaseConfig

PAGE_PATH = Path(__file__).resolve().parents[1] / "docs/settings.md"
BLOCK_PATTERN = re.compile(r"<!-- generated from (\w+) -->.*?<!-- end -->", re.DOTALL)


def main() -> None:
    PAGE_PATH.write_text(render_page(PAGE_PATH.read_text("utf-8")), "utf-8")


def render_page(page: str) -> str:
    """`page` with each block regenerated. Raises ValueError unless the blocks and the config classes correspond."""
    config_classes = {config_class.__name__: config_class for config_class in list_config_classes()}
    unmatched_names = config_classes.keys() ^ set(BLOCK_PATTERN.findall(page))
    if unmatched_names:
        raise ValueError(f"{PAGE_PATH.name} needs a block for each config class; unmatched: {sorted(unmatched_names)}")
    return BLOCK_PATTERN.sub(lambda match: render_block(config_classes[match[1]]), page)


def list_config_classes(parent: type[BaseConfig] = BaseConfig) -> list[type[BaseConfig]]:
    """The subclasses of `parent`, at any depth."""
    config_classes = []
    for child in parent.__subclasses__():
        config_classes += [child, *list_config_classes(child)]
    return config_classes


def render_block(config_class: type[BaseConfig]) -> str:
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    own_keys = inspect.get_annotations(config_class)  # inherited fields are in the parent's block
    for key, field in config_class.model_fields.items():
        if key in own_keys:
            description = " ".join((field.description or "").split()).replace("|", r"\|")
            rows.append(f"| `{key}` | {format_default(field)} | {description} |")
    paragraphs = [
        f"<!-- generated from {config_class.__name__} -->",
        inspect.cleandoc(config_class.__doc__ or ""),
        "\n".join(rows),
        "<!-- end -->",
    ]
    return "\n\n".join(filter(None, paragraphs))


def format_default(field: FieldInfo) -> str:
    """The default as it is written in YAML."""
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    if isinstance(default, BaseConfig):
        return "`{}`"
    if isinstance(default, str):
        return f"`{default}`"
    if isinstance(default, float):
        return f"`{default:g}`"
    return f"`{json.dumps(default)}`"


if __name__ == "__main__":
    main()
