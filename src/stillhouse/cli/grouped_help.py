"""Plain-text `--help` with a section for each group of options."""

from typing import Any

from typer.core import TyperCommand


class GroupedHelpCommand(TyperCommand):
    """Groups the options by `rich_help_panel`, which Typer itself does only in its Rich output."""

    def format_options(self, ctx: Any, formatter: Any) -> None:  # Typer keeps the types of both private
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                default_title = "Arguments" if parameter.param_type_name == "argument" else "Other options"
                sections.setdefault(getattr(parameter, "rich_help_panel", None) or default_title, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)
