"""Render the report as one self-contained HTML page."""

import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from stillhouse.report import caveats, figures, tables
from stillhouse.report.figures import render_svg
from stillhouse.report.findings import Findings, compute_confusion_matrices, rank_hardest_classes
from stillhouse.report.galleries import Galleries
from stillhouse.report.per_image_tables import ImageLists
from stillhouse.report.summary import format_summary

MAX_NAME_LENGTH = 300


class ReportPage:
    """Builds the tables and charts once, so that the page can be rendered with and without images."""

    def __init__(self, dataset: str, findings: Findings, image_lists: ImageLists) -> None:
        environment = Environment(
            loader=FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, undefined=StrictUndefined
        )
        environment.filters |= {"format_prose": format_prose, "format_name": format_name, "format_text": format_text}
        self.template = environment.get_template("page.html")
        class_indices = rank_hardest_classes(findings)
        self.context: dict[str, Any] = {
            "dataset": dataset,
            "findings": findings,
            "image_lists": image_lists,
            "summary": format_summary(findings, image_lists),
            "notes": list(caveats.iter_notes(findings)),
            "warnings": list(caveats.iter_warnings(findings)),
            "verdicts_table": tables.format_verdicts_table(findings),
            "models_table": tables.format_models_table(findings),
            "speed_table": tables.format_speed_table(findings),
            "candidates_table": tables.format_candidates_table(findings),
            "colors": figures.assign_colors(findings),
            "coverage_chart": render_svg(figures.plot_risk_coverage(findings, image_lists.test_predictions)),
            "cost_charts": [render_svg(figure) for figure in figures.plot_costs(findings)],
            "learning_charts": [render_svg(figure) for figure in figures.plot_learning_curves(findings)],
            "trained_models": [name for name, history in findings.histories.items() if len(history)],
            "class_indices": class_indices,
        }
        if findings.task.is_multilabel:
            self.context["class_table"] = tables.format_class_table(findings, class_indices)
        else:
            self.context["confusion_matrices"] = compute_confusion_matrices(findings, class_indices)

    def render_html(self, galleries: Galleries | None) -> str:
        """With `galleries=None` the page contains no image and no file path, and may go to a tracking server."""
        return self.template.render(self.context, galleries=galleries)


def format_prose(text: str) -> Markup:
    """Escape `text`, and convert its backtick spans to <code> elements."""
    return Markup(re.sub("`(.+?)`", r"<code>\1</code>", str(escape(format_text(text)))))


def format_name(name: str, max_length: int = MAX_NAME_LENGTH) -> str:
    """`format_text` for a class or file name, without the middle of one that exceeds `max_length`."""
    if len(name) > max_length:
        half_length = max_length // 2
        name = f"{name[:half_length]}…{name[-half_length:]}"
    return format_text(name)


def format_text(text: str) -> str:
    """Replace the surrogates of undecodable bytes."""
    return text.encode(errors="replace").decode()
