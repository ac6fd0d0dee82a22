"""Compare the models, recommend a file to deploy, and list the images to review."""

import logging

from stillhouse.data.prepared import PreparedDataset
from stillhouse.export.registry import get_artifact, get_exporter
from stillhouse.files import read_json, write_atomic
from stillhouse.labeling.image_table_csv import write_list
from stillhouse.labeling.teacher_outputs import TeacherOutputs, compute_teacher_outputs, load_teacher_outputs
from stillhouse.pipeline.stage_context import Metrics, StageContext
from stillhouse.progress import is_supervised, track_progress
from stillhouse.report.findings import collect_findings
from stillhouse.report.galleries import build_galleries
from stillhouse.report.heat_maps import HeatMapRenderer
from stillhouse.report.mistakes import rank_mistakes
from stillhouse.report.page import ReportPage
from stillhouse.report.per_image_tables import build_image_lists
from stillhouse.report.summary import format_summary
from stillhouse.report.tables import format_class_csv, format_terminal_tables
from stillhouse.teacher.score_store import ScoreStore

logger = logging.getLogger("stillhouse.stages.report")


def run(stage: StageContext) -> Metrics:
    data = PreparedDataset(stage.prepared_directory)
    output_directory = stage.output_directory
    export_directory = stage.dataset_directory / "export"
    artifact = get_artifact(read_json(export_directory / "metrics.json")["file"])
    shipped_model = get_exporter(artifact).open_artifact(export_directory / artifact.file_name)

    test_images = data.get_images("test")
    with track_progress("testing the file", len(test_images)) as advance:
        shipped_logits = shipped_model.compute_logits(test_images, advance)
    findings = collect_findings(data, stage.dataset_directory, stage.settings, shipped_logits)
    write_atomic(output_directory / "comparison.csv", findings.models.round(6).to_csv())
    write_atomic(output_directory / "differences.csv", findings.differences.round(6).to_csv(index=False))
    write_atomic(output_directory / "recall.csv", format_class_csv(findings.recall, data.classes))
    write_atomic(output_directory / "class_metrics.csv", format_class_csv(findings.class_metrics, data.classes))

    teacher_outputs = get_teacher_outputs(stage, data)
    files_csv = stage.dataset_directory / "prepare/files.csv"
    image_lists = build_image_lists(data, files_csv, shipped_model, shipped_logits, teacher_outputs)
    mistakes = rank_mistakes(findings, image_lists.test_predictions)
    for name, table in (vars(image_lists) | {"mistakes": mistakes}).items():
        write_list(output_directory / f"{name}.csv", table)

    renderer = HeatMapRenderer(stage.dataset_directory, findings.export["source"], findings.shipped_speed["latency_ms"])
    galleries = build_galleries(findings, image_lists, mistakes, data, renderer)
    page = ReportPage(stage.dataset, findings, image_lists)
    page_path = output_directory / "index.html"
    write_atomic(page_path, page.render_html(galleries))
    write_atomic(output_directory / "without_photos.html", page.render_html(galleries=None))

    summary = "\n".join([*format_summary(findings, image_lists), f"Report: {page_path}"])
    write_atomic(output_directory / "answer.txt", summary + "\n")
    logger.info(f"\n{format_terminal_tables(findings)}\n")
    if not is_supervised():  # `stillhouse run` prints the summary itself, after the last stage
        print(summary)
    return {f"{row['model']}_minus_{row['against']}": row["mean"] for row in findings.differences.to_dict("records")}


def get_teacher_outputs(stage: StageContext, data: PreparedDataset) -> TeacherOutputs:
    """Reuse the score stage's arrays if it stored them, and otherwise run the teacher."""
    teacher_directory = stage.dataset_directory / "teacher"
    if stage.settings.is_scored:
        scores = ScoreStore(stage.dataset_directory / "score")
        if stored_outputs := load_teacher_outputs(scores, teacher_directory, data):
            return stored_outputs
    return compute_teacher_outputs(teacher_directory, data, stage.compute, stage.layout.feature_cache_directory)
