"""The base class and the field types that the sections of params.yaml have in common."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from stillhouse.inference.image_files import normalize_name

MAX_SIDE = 1024
MAX_THUMBNAIL_AREA = 64 * 64  # in pixels
MAX_IMAGES = 5_000_000
MAX_CLASSES = 50_000


class BaseConfig(BaseModel):
    """A section of params.yaml. docs/settings.md is generated from each subclass's docstring and field descriptions."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False, defer_build=True)

    def reject_unused_keys(self, keys: set[str], reason: str) -> None:
        """Raise ValueError if one of `keys` is not at its default. `reason` completes "`key` has no effect ..."."""
        fields = type(self).model_fields
        unused_keys = [f"`{key}`" for key in sorted(keys) if getattr(self, key) != fields[key].default]
        if unused_keys:
            verb, pronoun = ("has", "it") if len(unused_keys) == 1 else ("have", "them")
            raise ValueError(f"{', '.join(unused_keys)} {verb} no effect {reason}; remove {pronoun}")


def _coerce_integer(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value  # YAML reads 1e4 as a float


def _coerce_pair(value: Any) -> Any:
    return [value, value] if isinstance(value, int) else value


def _coerce_class_name(value: Any) -> Any:
    return str(value) if type(value) is int else value  # not isinstance, which would accept a bool


def _check_unique_classes(names: list[str]) -> list[str]:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise ValueError(f"the class {name!r} is listed twice")
        seen.add(name)
    return names


Integer = Annotated[int, BeforeValidator(_coerce_integer)]
Count = Annotated[Integer, Field(ge=1, le=10**9)]
Seed = Annotated[Integer, Field(ge=0, lt=2**31)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Side = Annotated[int, Field(ge=4, le=MAX_SIDE)]
Size = Annotated[list[Side], Field(min_length=2, max_length=2), BeforeValidator(_coerce_pair)]
ClassName = Annotated[str, BeforeValidator(_coerce_class_name), AfterValidator(normalize_name)]
ClassNames = Annotated[
    list[ClassName], Field(min_length=1, max_length=MAX_CLASSES), AfterValidator(_check_unique_classes)
]
