"""The stage graph: the stages that a data set's settings define, with the settings, inputs and outputs of each."""

from dataclasses import dataclass, field
from pathlib import Path

from stillhouse.config import DatasetConfig, ImagesConfig, ModelConfig
from stillhouse.config.providers import list_provider_modules
from stillhouse.export.registry import list_artifacts
from stillhouse.layout import ProjectLayout

LAYOUT = ProjectLayout()  # paths are relative to the workspace
PREPARED_FILES = (
    *(f"{subset}/images.npy" for subset in ("labeled", "unlabeled", "val", "test", "held_out")),
    *(f"{subset}/{name}.npy" for subset in ("labeled", "val", "test") for name in ("labels", "families")),
    *(f"labeled/from_{subset}_rows.npy" for subset in ("unlabeled", "held_out")),
    *(f"{subset}/{name}_rows.npy" for name in ("labeled", "negative") for subset in ("unlabeled", "held_out")),
    "classes.json",
    "split_off.json",
)
# The settings of image decoding, which every model's header stores.
DECODING_KEYS = [f"prepare.{key}" for key in ("bit_depth", "crop_from", "crop_rounding", "interpolation")]
EVALUATION_INPUTS = ("val", "test", "held_out", "classes.json")
OVERVIEW_FILES = ("samples.png", "class_counts.csv", "left_out.csv", "files.csv")
MODEL_FILES = ("model.safetensors", "logits.safetensors", "metrics.json", "history.csv")
PATCH_NETWORK_FILES = ("network.safetensors", "network.json")
SCORE_FILES = {
    "unlabeled": ("images.npy", "logits.npy", "features.npy"),
    "labeled": ("labeled_images.npy", "labeled_logits.npy", "labeled_features.npy", "labeled_labels.npy"),
    "centering": ("sample_features.npy", "val_features.npy"),
}
EXPORT_FILES = ("metrics.json", "speed.json", "choice.json")
REPORT_FILES = (
    *("answer.txt", "index.html", "without_photos.html", "comparison.csv", "differences.csv", "recall.csv"),
    *("class_metrics.csv", "predictions.csv", "mistakes.csv", "label_next.csv", "suspect_labels.csv"),
)


@dataclass(frozen=True)
class StageNode:
    """The declaration of one stage.

    Attributes:
        script: The name of its script in stages/.
        settings: The settings that it reads: blocks of the data set, single keys as `block.key`, and `compute`.
        inputs: The files and directories that it reads.
        outputs: The files that it writes. Never a directory, which may contain a user's files: DVC deletes outputs.
        modules: The modules that it imports by name: model providers, and the losses that its settings select.
        model: The model that it builds, if any.
    """

    script: str
    settings: list[str]
    inputs: list[Path]
    outputs: list[Path]
    modules: list[str] = field(default_factory=list)
    model: ModelConfig | None = None

    @property
    def uses_compute(self) -> bool:
        """Whether the stage trains or scores a model."""
        return "compute" in self.settings


def build_stage_graph(dataset: str, settings: DatasetConfig) -> dict[str, StageNode]:
    """Return the stages of `dataset` by name, in topological order."""
    builder = StageGraphBuilder(dataset, settings)
    graph = {"prepare": builder.build_prepare_node()}
    if settings.searches_small_objects:
        graph["small_objects"] = builder.build_small_objects_node()
    graph["teacher"] = builder.build_teacher_node()
    if settings.is_scored:
        graph["score"] = builder.build_score_node()
    for name in settings.students:
        graph[name] = builder.build_student_node(name)
    graph["export"] = builder.build_export_node()
    graph["report"] = builder.build_report_node()
    return graph


@dataclass(frozen=True)
class StageGraphBuilder:
    dataset: str
    settings: DatasetConfig

    def build_prepare_node(self) -> StageNode:
        outputs = self.list_prepared_paths(*PREPARED_FILES)
        outputs += self.list_output_paths("prepare", *OVERVIEW_FILES, "record.json")
        return StageNode("prepare", ["task", "prepare"], [], outputs)

    def build_small_objects_node(self) -> StageNode:
        assert self.settings.small_objects
        keys = ["compute", "task", "seed", "small_objects", "prepare.size", "prepare.color", "prepare.bit_depth"]
        inputs = self.list_prepared_paths("labeled", "val", "classes.json") + self.list_output_paths(
            "prepare", "files.csv"
        )
        outputs = self.list_output_paths("small_objects", *PATCH_NETWORK_FILES, "trials.csv", "record.json")
        return StageNode(
            "small_objects", keys, inputs, outputs, list_provider_modules(), self.settings.small_objects.model
        )

    def build_teacher_node(self) -> StageNode:
        teacher = self.settings.teacher
        keys = ["compute", "task", "seed", "teacher", *DECODING_KEYS]
        inputs = self.list_prepared_paths("labeled", *EVALUATION_INPUTS, "split_off.json")
        if teacher.model.provider_spec.is_ensemble or teacher.train == "none":
            inputs += self.list_prepared_paths("unlabeled")
        if self.settings.searches_small_objects:
            inputs += self.list_output_paths("small_objects", *PATCH_NETWORK_FILES)
        outputs = self.list_output_paths(
            "teacher", *MODEL_FILES, "record.json", "backbones.safetensors", "candidates.csv"
        )
        return StageNode("teacher", keys, inputs, outputs, list_provider_modules(), teacher.model)

    def build_score_node(self) -> StageNode:
        inputs = self.list_prepared_paths("labeled", "unlabeled", "val")
        inputs += self.list_output_paths("teacher", "model.safetensors", "backbones.safetensors")
        outputs = self.list_score_paths(*SCORE_FILES) + self.list_output_paths("score", "decisions.json", "record.json")
        return StageNode("score", ["compute", "seed", "score"], inputs, outputs, list_provider_modules())

    def build_student_node(self, name: str) -> StageNode:
        student = self.settings.students[name]
        keys = ["compute", "task", "seed", "repeats"]
        if not student.model:
            keys.append("student")
        keys += [name, *DECODING_KEYS, "export.resize_inside"]

        inputs = self.list_prepared_paths(*student.subsets, *EVALUATION_INPUTS)
        if student.uses_teacher:
            keys.append("score")
            teacher_files = ("model.safetensors", "logits.safetensors", "backbones.safetensors")
            inputs += self.list_output_paths("teacher", *teacher_files)
            inputs += self.list_score_paths(*student.subsets, "centering")
        if student.reads_score_decisions:
            inputs += self.list_output_paths("score", "decisions.json")
        if student.patch_steps and self.settings.searches_small_objects:
            inputs += self.list_output_paths("small_objects", *PATCH_NETWORK_FILES)
        if start_student := self.settings.get_start_student(student):
            inputs += self.list_output_paths(start_student, "model.safetensors", "starts.safetensors")

        modules = list_provider_modules()
        if student.loss.responses:
            modules.append(f"stillhouse.losses.responses.{student.response_loss}")
        if student.standardize:
            modules.append("stillhouse.losses.responses.standardize")
        if student.loss.features:
            modules.append(f"stillhouse.losses.features.{student.feature_loss}")

        outputs = self.list_output_paths(name, *MODEL_FILES, "starts.safetensors", "record.json")
        return StageNode("student", keys, inputs, outputs, modules, self.settings.get_model_config(name))

    def build_export_node(self) -> StageNode:
        keys = ["export", "task", "repeats", "student", *DECODING_KEYS]
        keys += [f"{name}.{key}" for name in self.settings.students for key in ("model", "loss")]
        inputs = self.list_prepared_paths("labeled", "unlabeled", *EVALUATION_INPUTS)
        inputs += self.list_output_directories("teacher", *self.settings.students)
        artifact_names = [artifact.file_name for artifact in list_artifacts()]
        outputs = self.list_output_paths("export", *artifact_names, *EXPORT_FILES, "record.json")
        return StageNode("export", keys, inputs, outputs, list_provider_modules())

    def build_report_node(self) -> StageNode:
        keys = ["compute.device", "compute.precision", "task", "repeats", "prepare.source", "teacher.train", "student"]
        keys += self.settings.students
        inputs = self.list_prepared_paths("labeled", "unlabeled", *EVALUATION_INPUTS, "split_off.json")
        inputs += self.list_output_directories("teacher", *self.settings.students, "export")
        inputs += self.list_output_paths("prepare", "files.csv")
        if self.settings.is_scored:
            names = ("logits.npy", "features.npy", "labeled_logits.npy", "labeled_features.npy", "val_features.npy")
            inputs += self.list_output_paths("score", *names, "decisions.json")
        if self.settings.searches_small_objects:
            inputs += self.list_output_paths("small_objects", "trials.csv")
        outputs = self.list_output_paths("report", *REPORT_FILES, "record.json")
        return StageNode("report", keys, inputs, outputs, list_provider_modules())

    def list_prepared_paths(self, *names: str) -> list[Path]:
        # Added labels refer to rows of the unlabelled and held-out images.
        if "labeled" in names and isinstance(self.settings.prepare, ImagesConfig):
            names += tuple(f"{subset}/images.npy" for subset in ("unlabeled", "held_out") if subset not in names)
        return [LAYOUT.get_prepared_directory(self.dataset) / name for name in names]

    def list_score_paths(self, *groups: str) -> list[Path]:
        names = [name for group in groups for name in SCORE_FILES[group]]
        return self.list_output_paths("score", *names)

    def list_output_paths(self, stage: str, *names: str) -> list[Path]:
        return [LAYOUT.get_output_directory(self.dataset) / stage / name for name in names]

    def list_output_directories(self, *stages: str) -> list[Path]:
        return [LAYOUT.get_output_directory(self.dataset) / stage for stage in stages]
