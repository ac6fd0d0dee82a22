"""Settings of the `small_objects` stage."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from stillhouse.config.base import Count, Integer, Size
from stillhouse.config.model import ModelConfig
from stillhouse.config.providers import is_public_architecture
from stillhouse.config.stages import AugmentationConfig, TrainingConfig


class SmallObjectsConfig(TrainingConfig):
    """[Find out](small-objects.md) whether the labels depend on small regions, and if so train a patch network.

    It also takes the keys of [every stage that trains](#every-stage-that-trains), with only `flip` and `tone` under
    `augment`.
    """

    model: ModelConfig = Field(description="The patch network: a `timm` [model](#models) with a `patch_layer`.")
    steps: Count = Field(description="The number of optimizer steps on the labelled images.")
    whole_size: Size = Field(
        default=[224, 224], description="The size of the whole images that patches are compared with: the student's."
    )
    max_images: Annotated[Integer, Field(ge=20, le=4000)] = Field(
        default=400, description="The most labelled images in the trials."
    )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not self.model.patch_layer or not is_public_architecture(self.model.architecture):
            raise ValueError(f"`model` must be timm:NAME with a `patch_layer`; got {self.model.architecture}")
        self.model.reject_unused_keys({"arguments", "centre"}, "under `small_objects`")
        self.augment.reject_unused_keys(set(AugmentationConfig.model_fields) - {"flip", "tone"}, "on tiles")
        return self
