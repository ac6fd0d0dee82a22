"""The top levels of params.yaml: the project, its compute and tracking settings, and its data sets."""

import re
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from stillhouse.config.base import BaseConfig, Count, Integer, Seed
from stillhouse.config.model import ModelConfig
from stillhouse.config.small_objects import SmallObjectsConfig
from stillhouse.config.sources import ImagesConfig, SourceConfig
from stillhouse.config.stages import ExportConfig, ScoreConfig, TeacherConfig
from stillhouse.config.student import FRESH_START, StudentConfig
from stillhouse.errors import UserError

CONTROL_STUDENT_NAME = "supervised_student"  # the student that verdicts compare the others with
RESERVED_NAMES = ("check", "compute", "publish", "report", "tune", FRESH_START)

Name = Annotated[str, Field(pattern=r"^\w[\w-]*$")]


class ComputeConfig(BaseConfig):
    """The device, numeric precision and parallelism of training and scoring."""

    device: Literal["auto", "cpu", "cuda", "mps"] = Field(
        default="auto", description="`cpu`, `cuda` or `mps`. `auto` selects CUDA, then MPS, then the CPU."
    )
    precision: Literal["auto", "fp32", "bf16"] = Field(
        default="auto",
        description="`fp32` or `bf16`. `auto` uses bf16 where the hardware supports it, and int8 for frozen backbones "
        "on an x86 CPU. Reported metrics are computed in fp32, except a frozen teacher's.",
    )
    cuda_graphs: bool = Field(
        default=True,
        description="Replay each training step as [one CUDA graph](scaling.md#gpus). For a model of your own class, "
        "only if this is written.",
    )
    processes: Annotated[Count, Field(le=256)] = Field(
        default=1, description="The number of processes on each machine. See [scaling](scaling.md)."
    )
    nodes: Annotated[Count, Field(le=256)] = Field(
        default=1, description="The number of machines. See [scaling](scaling.md)."
    )

    @property
    def world_size(self) -> int:
        return self.processes * self.nodes


class TrackingConfig(BaseConfig):
    """These apply when `MLFLOW_TRACKING_URI` names a [store outside the project](tracking.md#a-tracking-server)."""

    project: Name | None = Field(
        default=None,
        description="The prefix of the names of experiments and registered models. `init` writes a unique one.",
    )
    upload_pictures: bool = Field(
        default=False,
        description="Also upload the sheet of sample images, the report with its images, and the lists of image paths "
        "and labels.",
    )
    upload_own_weights: bool = Field(
        default=False,
        description="Also upload models that start from a weights file of yours or from an `hf:` or `onnx:` model, "
        "and a teacher of your own class.",
    )


class DatasetConfig(BaseConfig):
    """One data set and its models. Any other key is the name of [a student](#a-student); at least one is required."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, StudentConfig]

    task: str = Field(
        default="multiclass",
        description="`multiclass`, with one label for each image, or [`multilabel`](multi-label.md), with any number.",
    )
    seed: Seed = Field(default=0, description="The random seed of the teacher, the views and the first student.")
    repeats: Annotated[Integer, Field(ge=1, le=1000)] = Field(
        default=1, description="The number of seeds for each student, up to 1,000, counting up from `seed`."
    )
    prepare: SourceConfig = Field(description="The source of the images, and their split. See [`prepare`](#prepare).")
    small_objects: SmallObjectsConfig | None = Field(
        default=None,
        description="See [`small_objects`](#small_objects). Null, or a `teacher.train` other than `probe`, leaves that "
        "stage out.",
    )
    teacher: TeacherConfig = Field(description="The teacher and its training. See [`teacher`](#teacher).")
    student: ModelConfig | None = Field(
        default=None, description="The [model](#models) of every student that has no `model` of its own."
    )
    score: ScoreConfig = Field(
        default=ScoreConfig(), description="The views that the teacher scores. See [`score`](#score)."
    )
    export: ExportConfig = Field(
        default=ExportConfig(), description="The limits and input of the exported file. See [`export`](#export)."
    )

    @property
    def is_multilabel(self) -> bool:
        """Importing `tasks` for this would put the losses in the code hash of `prepare`."""
        return self.task == "multilabel"

    @property
    def seeds(self) -> range:
        """Every student uses the same seeds, so that their results are paired."""
        return range(self.seed, self.seed + self.repeats)

    @property
    def subsets(self) -> list[str]:
        """The training subsets that the source provides."""
        names = ["labeled", "unlabeled"]
        if not isinstance(self.prepare, ImagesConfig):
            return names
        return [name for name in names if getattr(self.prepare, name)]

    @property
    def students(self) -> dict[str, StudentConfig]:
        """The students that have training images, by name. A control is omitted until there are labels."""
        available_subsets = set(self.subsets)
        return {
            name: student
            for name, student in self.__pydantic_extra__.items()
            if available_subsets.intersection(student.subsets)
        }

    @property
    def searches_small_objects(self) -> bool:
        """Whether there is a `small_objects` stage. Only a frozen teacher has competitors."""
        return bool(self.small_objects) and self.teacher.train == "probe"

    @property
    def is_scored(self) -> bool:
        """Whether a student needs the `score` stage."""
        return any(student.uses_teacher or student.reads_score_decisions for student in self.students.values())

    def get_model_config(self, name: str) -> ModelConfig:
        """The `model` of the student called `name`, or else the data set's `student`."""
        model = self.__pydantic_extra__[name].model or self.student
        if not model:
            raise ValueError(f"`{name}` needs a `model`, or the data set a `student` for all")
        return model

    def find_student(self, start: str) -> str | None:
        """The name of the student that a `start` value refers to: `baseline` also matches `baseline_student`."""
        return next((name for name in (start, f"{start}_student") if name in self.__pydantic_extra__), None)

    def get_start_student(self, student: StudentConfig) -> str | None:
        """The name of the student whose trained weights initialize `student`, if there is one."""
        start = self.find_student(student.start)
        return start if start in self.students else None

    @model_validator(mode="after")
    def _check_students(self) -> Self:
        earlier_names: list[str] = []
        for name, student in self.__pydantic_extra__.items():
            if name in RESERVED_NAMES or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
                raise ValueError(
                    f"`{name}` cannot name a student: use a-z, 0-9 and _, and none of {', '.join(RESERVED_NAMES)}"
                )
            model = self.get_model_config(name)
            start = self.find_student(student.start)
            if student.start != FRESH_START and start not in earlier_names:
                raise ValueError(f"`{name}.start` must be {FRESH_START}, or a student above it, not {student.start!r}")
            if start and self.get_model_config(start) != model:
                raise ValueError(f"`{name}` cannot start from `{start}`, which has another model")
            if model.provider_spec.is_teacher_only:
                raise ValueError(f"`{name}`: only a teacher can be `{model.provider}`")
            earlier_names.append(name)
        if not self.students:
            raise ValueError(f"there is no student whose `subsets` include one of {self.subsets}")
        if self.export.student not in (None, *self.students):
            raise ValueError(f"`export.student` must be one of {', '.join(self.students)}, not {self.export.student!r}")
        return self

    @model_validator(mode="after")
    def _check_data_requirements(self) -> Self:
        if "labeled" not in self.subsets and self.teacher.train not in ("none", "zero_shot"):
            raise ValueError(
                f"without `prepare.labeled` the teacher cannot be trained (train={self.teacher.train}); "
                "set `teacher.train` to none or zero_shot"
            )
        if self.is_multilabel:
            self._check_multilabel()
        if not isinstance(self.prepare, ImagesConfig):
            reason = f"on {self.prepare.source}, which is not read from image files"
            self.export.reject_unused_keys({"resize_inside"}, reason)
        if self.teacher.selection and self.score.teacher_layer != "features":
            raise ValueError(
                "`teacher.selection` decides which layers exist, so `score.teacher_layer` must be features; "
                f"got teacher_layer={self.score.teacher_layer!r}"
            )
        self._check_small_objects()
        models = [self.teacher.model, *map(self.get_model_config, self.students)]
        if self.prepare.source == "shapes" and any(model.sqrt for model in models):
            raise ValueError("`sqrt` needs pixel values of 0 or more, and source=shapes has negative ones")
        return self

    def _check_small_objects(self) -> None:
        if self.small_objects and not isinstance(self.prepare, ImagesConfig):
            raise ValueError(f"`small_objects` needs `prepare.source: images`; got source={self.prepare.source}")
        for name, student in self.students.items():
            start = self.get_start_student(student)
            if start and self.small_objects and bool(self.students[start].patch_steps) != bool(student.patch_steps):
                raise ValueError(f"`{name}` starts from `{start}`, so both or neither must have `patch_steps`")

    def _check_multilabel(self) -> None:
        if not isinstance(self.prepare, ImagesConfig):
            raise ValueError(f"task={self.task} needs `prepare.source: images`; got source={self.prepare.source}")
        for name, student in self.students.items():
            if student.standardize or student.response_loss != "kl":
                raise ValueError(
                    f"`{name}`: with task={self.task}, `response_loss` must be kl and `standardize` false, since the "
                    "alternatives compare an image's classes with each other"
                )


class ProjectConfig(BaseConfig):
    """The top level of the file."""

    compute: ComputeConfig = Field(
        default=ComputeConfig(), description="The hardware that stages run on. See [`compute`](#compute)."
    )
    tracking: TrackingConfig = Field(
        default=TrackingConfig(), description="What is sent to a shared MLflow store. See [`tracking`](#tracking)."
    )
    datasets: dict[Name, DatasetConfig] = Field(
        min_length=1, description="A [block](#a-block-under-datasets) for each data set, under its name."
    )

    def get_dataset(self, name: str) -> DatasetConfig:
        """The block called `name` under `datasets`. Raises UserError if there is none."""
        if name not in self.datasets:
            raise UserError(f"params.yaml has no data set {name!r}. It has: {', '.join(self.datasets)}.")
        return self.datasets[name]
