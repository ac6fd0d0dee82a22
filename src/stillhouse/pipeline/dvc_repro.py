"""Run `dvc repro` in a subprocess, and turn its output into overall progress."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from stillhouse.config import ProjectConfig
from stillhouse.errors import UserError
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.time_estimates import estimate_stale_stages, select_stages
from stillhouse.progress import EVENT_PREFIX, SUPERVISED_VARIABLE

LOG_INTERVAL_SECONDS = 20  # between progress lines when stdout is not a terminal
PRIOR_SECONDS = 60  # the weight of the prior that the estimates are right, so that one short stage cannot rescale them
FAILURE_CONTEXT_LINES = 20  # shown when DVC fails without an error line
# The lines with which DVC announces a stage, and the reason why that stage is skipped.
STAGE_LINE_PATTERNS = {
    re.compile(r"Running stage '(.+)':"): None,
    re.compile(r"Stage '(.+)' didn't change, skipping"): "up to date",
    re.compile(r"Stage '(.+)' is cached - skipping run.*"): "restored from the cache",
}
HIDDEN_LINE_PATTERN = re.compile(
    r"> exec sh run-stage\.sh |(Updating|Generating) lock file|To track the changes with git|To enable auto staging"
    r"|\t(git add|dvc config) |Use `dvc push`"
)


def run_pipeline(layout: ProjectLayout, params: ProjectConfig, targets: Sequence[str], quiet: bool) -> None:
    """Reproduce `targets`, or every stage, and print each report's summary last. A failed stage raises UserError."""
    stages = select_stages(params, targets)
    runs_publish = not targets or "publish" in targets
    project_stage_count = 2 if runs_publish else 1  # `check` always runs
    display = RunDisplay(len(stages) + project_stage_count, quiet)
    output_lines: list[str] = []
    error_lines: list[str] = []  # from the first error on; the caller shows them
    previous_line = ""  # blank lines are kept only before text, since DVC prints one after every stage
    with start_dvc(layout, targets) as dvc:
        try:
            for raw_line in dvc.stdout or ():
                line = raw_line.rstrip("\n")
                if stage := parse_stage_line(line):
                    if display.stage_number == 1:  # `check` has written the fingerprints
                        display.pending_seconds = estimate_stale_stages(layout, params, stages)
                    display.start_stage(*stage)
                elif line.startswith(EVENT_PREFIX):
                    display.update_bar(**json.loads(line.removeprefix(EVENT_PREFIX)))
                elif error_lines or line.startswith(("error: ", "ERROR: ")):
                    error_lines.append(line)
                elif line and not HIDDEN_LINE_PATTERN.match(line):
                    output_lines.append(line)
                    display.write_line(line if previous_line else f"\n{line}")
                previous_line = line
        except KeyboardInterrupt:  # a notebook's interrupt reaches only this process
            dvc.send_signal(signal.SIGTERM)
            raise
    if dvc.returncode:
        raise UserError(describe_failure(error_lines or output_lines[-FAILURE_CONTEXT_LINES:]))
    for line in error_lines:  # printed by a stage that succeeded
        display.write_line(line)
    for dataset in params.datasets:
        if f"report@{dataset}" in stages:
            summary = (layout.get_output_directory(dataset) / "report/answer.txt").read_text("utf-8").rstrip()
            heading = f"{dataset}:\n" if len(params.datasets) > 1 else ""
            display.write_line(f"\n{heading}{summary}")


def start_dvc(layout: ProjectLayout, targets: Sequence[str]) -> subprocess.Popen[str]:
    environment = {name: value for name, value in os.environ.items() if name != "DVC_ROOT"}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    environment |= {SUPERVISED_VARIABLE: "1", "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, "-m", "dvc", "repro", *targets]
    return subprocess.Popen(
        command, cwd=layout.root, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )


def parse_stage_line(line: str) -> tuple[str, str | None] | None:
    """Return the title and the skip reason of the stage that `line` announces, or None for any other line."""
    for pattern, skip_reason in STAGE_LINE_PATTERNS.items():
        if match := pattern.fullmatch(line):
            return match[1], skip_reason
    return None


def describe_failure(lines: list[str]) -> str:
    """Return the stage's own error message if there is one, without DVC's line about its exit status."""
    text = "\n".join(lines).strip()
    return text.removeprefix("error: ").partition("\nERROR: ")[0].removeprefix("ERROR: ")


class RunDisplay:
    """The output of `stillhouse run`: the stage number, the current progress bar, and the time left for the run."""

    def __init__(self, stage_count: int, quiet: bool) -> None:
        self.stage_count = stage_count
        self.quiet = quiet
        self.stage_number = 0  # of the current stage, counted from 1
        self.pending_seconds: dict[str, float] = {}  # the estimates of the stages still to run, by title
        self.stage_title = ""
        self.stage_estimate = 0.0
        self.stage_start_time = time.monotonic()
        # The estimated and the measured seconds of the finished stages.
        self.finished_estimate = float(PRIOR_SECONDS)
        self.finished_seconds = float(PRIOR_SECONDS)
        self.bar_width = 0  # 0 while no bar is drawn
        self.next_log_time = 0.0

    def start_stage(self, title: str, skip_reason: str | None = None) -> None:
        now = time.monotonic()
        # Whether a patch network is trained depends on the data, so that stage's time says nothing about the machine.
        if self.stage_estimate and not self.stage_title.startswith("small_objects@"):
            self.finished_estimate += self.stage_estimate
            self.finished_seconds += now - self.stage_start_time
        estimate = self.pending_seconds.pop(title, 0.0)
        self.stage_estimate = 0.0 if skip_reason else estimate
        self.stage_title = title
        self.stage_start_time = now
        self.next_log_time = 0.0
        self.stage_number += 1
        self.stage_count = max(self.stage_count, self.stage_number)  # users add stages of their own

        line = f"stage {self.stage_number} of {self.stage_count}: {title}"
        if skip_reason:
            line += f", {skip_reason}"
        elif self.stage_estimate or self.pending_seconds:
            line += f", {format_time_left(self.estimate_seconds_left())}"
        self.write_line(line)

    def estimate_seconds_left(self, bar_seconds: float | None = None) -> float:
        """Scale the remaining estimates by the finished stages' ratio of measured to estimated time.

        `bar_seconds`, the time left on the current bar, replaces the stage's estimate unless the bar is a minor step.
        """
        scale = self.finished_seconds / self.finished_estimate
        elapsed_seconds = time.monotonic() - self.stage_start_time
        stage_seconds = max(scale * self.stage_estimate - elapsed_seconds, 0)
        if bar_seconds is not None and bar_seconds > stage_seconds / 3:
            stage_seconds = bar_seconds
        return stage_seconds + scale * sum(self.pending_seconds.values())

    def update_bar(self, title: str, count: int, total: int | None, rate: float) -> None:
        """Show one progress event: `count` of `total` images, at `rate` images per second."""
        if self.quiet:
            return
        bar_seconds = (total - count) / rate if total and rate else None
        counts = f"{count:,}/{total:,}" if total else f"{count:,}"
        suffix = f"{counts} images, {rate:,.0f}/s; {format_time_left(self.estimate_seconds_left(bar_seconds))}"
        if sys.stdout.isatty():
            self.bar_width = shutil.get_terminal_size().columns - 1
            bar_format = "  {desc}: " + ("|{bar}| " if total else "") + suffix
            bar = tqdm.format_meter(count, total, 0, self.bar_width, title, bar_format=bar_format)
            print(f"\r{bar:{self.bar_width}}", end="", flush=True)
        elif time.monotonic() >= self.next_log_time:
            self.next_log_time = time.monotonic() + LOG_INTERVAL_SECONDS
            self.write_line(f"  {title}: {suffix}")

    def write_line(self, text: str) -> None:
        """Print `text`, erasing the progress bar first if one is drawn."""
        if not self.quiet:
            erase_sequence = f"\r{' ' * self.bar_width}\r" if self.bar_width else ""
            self.bar_width = 0
            print(erase_sequence + text, flush=True)


def format_time_left(seconds: float) -> str:
    if seconds < 55:
        return f"about {max(10, round(seconds, -1)):.0f} s left"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"about {hours} h {minutes} min left" if hours else f"about {minutes} min left"
