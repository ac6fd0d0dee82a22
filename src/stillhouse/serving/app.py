"""The server's routes, as a FastAPI application."""

import asyncio
from collections.abc import Collection
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import FileResponse, JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from stillhouse.errors import UserError
from stillhouse.inference.image_io import ImageTooLargeError, UnreadableImageError
from stillhouse.inference.inputs import Origin
from stillhouse.inference.predictor import Prediction, PredictionColumns, Predictor
from stillhouse.local_http import PAGE_HEADERS, is_allowed_host, is_same_origin
from stillhouse.serving.batching import BatchingPredictor
from stillhouse.serving.limits import Limits
from stillhouse.serving.schemas import PREDICT_ERRORS, PREDICT_REQUEST_BODY, HealthResponse, PredictionResponse
from stillhouse.serving.uploads import Upload, UploadQueue


def create_app(
    predictor: Predictor, model_name: str, limits: Limits, thread_count: int, allowed_hosts: Collection[str] | None
) -> FastAPI:
    """`allowed_hosts` are the accepted values of the Host header, without a port. None accepts any."""
    queue = UploadQueue(limits)
    batching_predictor = BatchingPredictor(predictor, thread_count, limits.max_pixels)
    app = FastAPI(
        title="Stillhouse",
        summary=f"Classifies images with {model_name}.",
        version="1",
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.add_middleware(CrossSiteGuard, allowed_hosts)

    @app.post(
        "/predict",
        response_model=PredictionResponse | list[PredictionResponse],
        responses=PREDICT_ERRORS,
        openapi_extra={"requestBody": PREDICT_REQUEST_BODY},
    )
    async def predict_images(
        request: Request,
        top: Annotated[int, Query(ge=1, description="The number of most probable classes to report.")] = 1,
        unsure: Annotated[bool, Query(description="Withhold the label if there is a `reason`.")] = False,
        as_list: Annotated[bool, Query(description="Respond with a list even for one image.")] = False,
    ) -> JSONResponse:
        """Classify the image in the body, or each file of a multipart form. Several files give a list, in order."""
        try:
            columns = PredictionColumns(predictor.model.metadata, top, unsure)
        except UserError as error:
            raise HTTPException(HTTPStatus.BAD_REQUEST, str(error)) from None
        async with queue.receive_uploads(request) as uploads:
            futures = [asyncio.wrap_future(batching_predictor.submit_image(upload.content)) for upload in uploads]
            results = await asyncio.gather(*futures, return_exceptions=True)
        return create_response(uploads, results, columns, as_list or len(uploads) > 1)

    @app.get("/health")
    async def get_health() -> HealthResponse:
        """The model, the queue's length and the limits. It responds even if the queue is full."""
        return HealthResponse(
            model=model_name,
            **predictor.model.metadata.describe_logits(),
            queue_length=queue.usage.image_count,
            queued_bytes=queue.usage.byte_count,
            max_queue=limits.max_queue,
            max_bytes=limits.max_bytes,
            max_pixels=limits.max_pixels,
        )

    @app.get("/", include_in_schema=False)
    async def get_page() -> FileResponse:
        return FileResponse(Path(__file__).with_name("page.html"), headers=PAGE_HEADERS)

    @app.get("/page.js", include_in_schema=False)
    async def get_script() -> FileResponse:
        return FileResponse(Path(__file__).with_name("page.js"), headers=PAGE_HEADERS, media_type="text/javascript")

    return app


def create_response(
    uploads: list[Upload], results: list[Prediction | BaseException], columns: PredictionColumns, as_list: bool
) -> JSONResponse:
    """The predictions or, if any upload is unreadable, an error that names each cause."""
    predictions: list[dict[str, Any] | None] = []
    causes = []
    for upload, result in zip(uploads, results, strict=True):
        if isinstance(result, UnreadableImageError):
            causes.append(f"{upload.filename}: {result.reason}" if upload.filename else str(result))
            predictions.append(None)
        elif isinstance(result, BaseException):
            raise result
        else:
            predictions.append(format_prediction(upload, result, columns))
    if not causes:
        return JSONResponse(predictions if as_list else predictions[0])
    is_too_large = any(isinstance(result, ImageTooLargeError) for result in results)
    content = {"detail": "\n".join(causes)} | ({"predictions": predictions} if as_list else {})
    return JSONResponse(content, HTTPStatus.CONTENT_TOO_LARGE if is_too_large else HTTPStatus.BAD_REQUEST)


def format_prediction(upload: Upload, prediction: Prediction, columns: PredictionColumns) -> dict[str, Any]:
    cells: dict[str, Any] = dict(zip(columns.names, columns.format_row(Origin(None), prediction), strict=True))
    del cells["path"]
    cells["reason"] = prediction.unsure_reason
    if columns.metadata.task.is_multilabel:
        cells = {"labels": None if columns.is_withheld(prediction) else prediction.labels, **cells}
    return cells if upload.filename is None else {"filename": upload.filename, **cells}


class CrossSiteGuard:
    """Middleware that refuses the requests that another site makes through a browser, directly or by DNS rebinding."""

    def __init__(self, app: ASGIApp, allowed_hosts: Collection[str] | None) -> None:
        self.app = app
        self.allowed_hosts = allowed_hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        violation = scope["type"] == "http" and self.describe_violation(Headers(scope=scope))
        handler = JSONResponse({"detail": violation}, HTTPStatus.FORBIDDEN) if violation else self.app
        await handler(scope, receive, send)

    def describe_violation(self, headers: Headers) -> str | None:
        host = headers.get("host", "")
        if self.allowed_hosts is not None and not is_allowed_host(host, self.allowed_hosts):
            return f"Host={host!r} is not a name of this server. Add its name with --allow-host."
        if "origin" in headers and not is_same_origin(headers["origin"], host):
            return f"Origin={headers['origin']!r} is not this server, and cross-origin requests are refused."
        return None
