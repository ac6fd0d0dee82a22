"""The validated options of `init`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    ValidationError,
    model_validator,
)

from stillhouse.config.base import MAX_SIDE, ClassNames, Side
from stillhouse.config.providers import PROVIDER_SPECS
from stillhouse.config.sources import Interpolation
from stillhouse.errors import UserError
from stillhouse.scaffold.effort import EffortName

MIN_SIZE = 32
STUDENT_PATTERN = r"^(timm:hf[-_]hub:\S+|([\w.]+:)?[\w.@-]+)$"


def _split_commas(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


def _format_option(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


CommaSeparated = BeforeValidator(_split_commas)


class InitOptions(BaseModel):
    """A field for each option of `stillhouse init`, whose help text describes it."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    labeled: Path | None = None
    unlabeled: Path | None = None
    val: Path | None = None
    test: Path | None = None
    image_folder: Path | None = None
    path_column: str | None = None
    label_column: str | None = None
    label_delimiter: str | None = None
    split_column: str | None = None
    class_level: Literal["top", "leaf"] | None = None
    bit_depth: int | None = None
    multi_label: bool = False
    flip: bool = False
    effort: EffortName = "standard"

    teacher: str | None = None
    weights: Path | None = None
    classes: ClassNames | None = None
    teacher_size: Side | None = None
    teacher_crop_from: NonNegativeInt | None = None
    teacher_interpolation: Interpolation | None = None
    teacher_channels: Literal["rgb", "bgr"] | None = None
    teacher_mean: Annotated[list[float], CommaSeparated] | None = None
    teacher_std: Annotated[list[PositiveFloat], CommaSeparated] | None = None

    size: Annotated[int, Field(ge=MIN_SIZE, le=MAX_SIDE)] | None = None
    student: list[Annotated[str, Field(pattern=STUDENT_PATTERN)]] = []
    max_mb: PositiveFloat | None = None
    max_ms: PositiveFloat | None = None

    @classmethod
    def from_arguments(cls, **options: Any) -> Self:
        """Validate `options`. Raises a UserError that names the first invalid one as the command line spells it."""
        try:
            return cls(**options)
        except ValidationError as validation_error:
            error = validation_error.errors()[0]
            prefix = f"{_format_option(str(error['loc'][0]))}: " if error["loc"] else ""
            raise UserError(prefix + error["msg"].removeprefix("Value error, ")) from None

    @property
    def is_for_demos(self) -> bool:
        """Whether no option was given."""
        return not self.model_dump(exclude_defaults=True)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        for name in self.model_dump(exclude_none=True):
            if name.startswith(("teacher_", "weights")) and not self.teacher:
                raise ValueError(f"{_format_option(name)} needs --teacher.")
        patterns = [spec.pattern for spec in PROVIDER_SPECS.values() if not spec.required_keys]
        if self.teacher and not re.fullmatch("|".join(patterns), self.teacher):
            raise ValueError(
                "--teacher must be hf:NAME, hf:DIRECTORY, timm:NAME, onnx:FILE, torchvision:NAME or MODULE:CLASS, "
                f"not {self.teacher!r}."
            )
        if self.weights and (self.teacher or "").startswith("onnx:"):
            raise ValueError("an ONNX file holds its weights, so omit --weights.")
        if (len(self.teacher_mean or []), len(self.teacher_std or [])) not in ((0, 0), (1, 1), (3, 3)):
            raise ValueError("--teacher-mean and --teacher-std go together, with one value or three each.")
        if not (self.is_for_demos or self.labeled or (self.unlabeled and (self.teacher or self.classes))):
            raise ValueError("give --labeled, or --unlabeled with --classes or your own --teacher.")
        return self
