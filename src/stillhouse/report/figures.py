"""Plot the report's charts as inline SVG. Each is about as wide as a phone screen, so its text is never scaled down."""

import io
from itertools import cycle

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from stillhouse.report.findings import Findings

# These colours are legible on both light and dark backgrounds.
STUDENT_COLORS = ["#e69f00", "#2b8fd6", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#a68a3c", "#9a7fe0"]
TEACHER_COLOR = "#888888"
LIMIT_COLOR = "#e0483c"
TEXT_COLOR_PLACEHOLDER = "#010203"  # `render_svg` replaces it with the page's text colour
FIGURE_SIZE = (3.7, 2.8)  # inches
COVERAGE_POINT_COUNT = 100

matplotlib.rcParams.update(
    {
        "svg.fonttype": "none",  # the browser draws the text
        "svg.hashsalt": "stillhouse",
        "font.size": 9.5,
        "figure.facecolor": "none",
        "axes.facecolor": "none",
        "text.color": TEXT_COLOR_PLACEHOLDER,
        "axes.edgecolor": TEXT_COLOR_PLACEHOLDER,
        "axes.labelcolor": TEXT_COLOR_PLACEHOLDER,
        "xtick.color": TEXT_COLOR_PLACEHOLDER,
        "ytick.color": TEXT_COLOR_PLACEHOLDER,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
)


def plot_learning_curves(findings: Findings) -> list[Figure]:
    """The validation metric and the training loss of each trained model, against the fraction of its steps."""
    histories = {name: history for name, history in findings.histories.items() if len(history)}
    colors = assign_colors(findings)
    validation_metric = list(histories.values())[-1].columns[-1]
    validation_figure, validation_axes = create_chart("share of training", validation_metric)
    loss_figure, loss_axes = create_chart("share of training", "training loss (each its own)")
    for name, history in histories.items():
        progress = history["step"] / history["step"].max()
        validation_axes.plot(progress, history.iloc[:, -1], color=colors[name])
        loss_axes.plot(progress, history["loss"], color=colors[name])
    validation_axes.yaxis.set_major_formatter(PercentFormatter(1))
    return [validation_figure, loss_figure]


def plot_costs(findings: Findings) -> list[Figure]:
    """Each model's primary metric against its latency, and against its file size."""
    return [
        plot_cost(findings, "ms for one image", speed_key="latency_ms", divisor=1, limit_key="max_ms"),
        plot_cost(findings, "MB", speed_key="bytes", divisor=1e6, limit_key="max_mb"),
    ]


def plot_cost(findings: Findings, x_label: str, speed_key: str, divisor: float, limit_key: str) -> Figure:
    figure, axes = create_chart(x_label, findings.metric)
    colors = assign_colors(findings)
    marker_sizes = np.linspace(6, 15, len(findings.predictions))  # rings of different sizes cannot hide one another
    for name, size in zip(findings.predictions, marker_sizes, strict=True):
        if speed := get_model_speed(findings, name):
            cost = speed[speed_key] / divisor
            score = findings.models.loc[name, findings.metric]
            axes.plot(cost, score, "o", color=colors[name], fillstyle="none", markersize=size, markeredgewidth=1.6)
    if limit_key in findings.export["limits"]:
        axes.axvline(findings.export["limits"][limit_key], color=LIMIT_COLOR, linestyle=":")
    axes.set_xscale("log")
    axes.margins(0.12)
    low, high = axes.get_xlim()
    axes.set_xlim(low / 1.6, high * 1.6)  # wide enough to contain a tick
    locator = LogLocator(subs=(1, 2, 5) if high / low < 20 else (1,))
    axes.xaxis.set(major_locator=locator, major_formatter="{x:g}", minor_formatter=NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def get_model_speed(findings: Findings, name: str) -> dict[str, float] | None:
    """Only the best student of each model configuration is benchmarked, so the others use its result."""
    if name == "teacher":
        return findings.speed.to_dict("index").get("teacher")
    get_config = findings.settings.get_model_config
    candidates = findings.export["candidates"]
    return next((speed for other, speed in candidates.items() if get_config(other) == get_config(name)), None)


def plot_risk_coverage(findings: Findings, test_predictions: pd.DataFrame) -> Figure:
    """The shipped file's selective accuracy against coverage, with a marker at the `--unsure` threshold."""
    figure, axes = create_chart("share answered, surest first", f"{findings.answer_metric_title} of the answers")
    color = assign_colors(findings)[findings.export["source"]]

    image_count = len(test_predictions)
    confidences = test_predictions["confidence"].to_numpy()
    is_correct = findings.is_shipped_correct
    order = np.argsort(-confidences, kind="stable")
    accuracies = np.cumsum(is_correct[order]) / np.arange(1, image_count + 1)
    counts = np.unique(np.ceil(np.linspace(0.05, 1, COVERAGE_POINT_COUNT) * image_count).astype(int))
    axes.plot(counts / image_count, accuracies[counts - 1], color=color)
    if accepted_count := np.count_nonzero(confidences >= findings.export["unsure_below"]):
        axes.plot(accepted_count / image_count, accuracies[accepted_count - 1], "o", color=color)
    axes.set_xlim(0, 1.03)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def assign_colors(findings: Findings) -> dict[str, str]:
    return {"teacher": TEACHER_COLOR} | dict(zip(findings.settings.students, cycle(STUDENT_COLORS)))


def create_chart(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(FIGURE_SIZE, layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label.replace("_", " "))
    return figure, axes


def render_svg(figure: Figure) -> str:
    """The <svg> element alone, without the XML prolog or metadata."""
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    document = buffer.getvalue()
    return document[document.index("<svg") :].replace(TEXT_COLOR_PLACEHOLDER, "currentColor")
