"""The OpenAPI description of the server's requests and responses."""

from http import HTTPStatus
from typing import Any

from pydantic import BaseModel, Field

from stillhouse.inference.predictor import UnsureReason


class PredictionResponse(BaseModel, extra="allow"):
    """The columns of `stillhouse predict`. `top` adds `label_2`, `confidence_2` and so on.

    A multi-label model adds `labels`, and `probability_<class>` for each class.
    """

    label: str | None = Field(
        description="The most probable class, or a multi-label model's `labels` joined by `;`. With `unsure` and a "
        "`reason` it is null, or `?` for a multi-label model."
    )
    labels: list[str] | None = Field(
        None, description="The classes that reach their thresholds, if any. With `unsure`, null if there is a `reason`."
    )
    confidence: float = Field(description="The probability that the label is exactly right.")
    reason: UnsureReason | None = Field(description="Why the label is unreliable, or null.")
    guess: str | None = Field(None, description="With `unsure`, the label even if it is withheld.")
    filename: str | None = Field(None, description="In a multipart request, the name of the file.")


class ErrorResponse(BaseModel):
    detail: str = Field(description="The cause.")
    predictions: list[PredictionResponse | None] | None = Field(
        None, description="If the response would have been a list, that list, with null for each unreadable file."
    )


class HealthResponse(BaseModel):
    status: str = "ok"
    model: str = Field(description="The name of the model's file.")
    task: str = Field(description="`multiclass` or `multilabel`.")
    classes: list[str]
    thresholds: list[float] | None = Field(None, description="A multi-label model's, for each of `classes`.")
    queue_length: int = Field(description="The number of images that are being received or await a prediction.")
    queued_bytes: int
    max_queue: int
    max_bytes: int
    max_pixels: int


BINARY_SCHEMA = {"type": "string", "format": "binary"}
FORM_SCHEMA = {"type": "object", "properties": {"files": {"type": "array", "items": BINARY_SCHEMA}}}
PREDICT_REQUEST_BODY = {
    "required": True,
    "content": {"multipart/form-data": {"schema": FORM_SCHEMA}, "application/octet-stream": {"schema": BINARY_SCHEMA}},
}
PREDICT_ERRORS: dict[int | str, dict[str, Any]] = {
    status.value: {"model": ErrorResponse, "description": description}
    for status, description in {
        HTTPStatus.BAD_REQUEST: "An image is unreadable, or the form is malformed.",
        HTTPStatus.FORBIDDEN: "The Host or Origin header names another site.",
        HTTPStatus.REQUEST_TIMEOUT: "The upload was too slow.",
        HTTPStatus.CONTENT_TOO_LARGE: "The request has too many bytes, or an image has too many pixels.",
        HTTPStatus.SERVICE_UNAVAILABLE: "The queue is full.",
    }.items()
}
