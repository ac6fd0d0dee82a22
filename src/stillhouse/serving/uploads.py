"""Read the images of a request, and refuse it as soon as it exceeds a limit."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from stillhouse.serving.limits import UPLOAD_TIMEOUT_SECONDS, Limits


class Upload(NamedTuple):
    filename: str | None  # None if the request's body is the image
    content: bytes


@dataclass
class Usage:
    image_count: int = 0
    byte_count: int = 0


class UploadQueue:
    """Counts the images and bytes that are being received or await a prediction. Only the event loop uses it."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.usage = Usage()

    @asynccontextmanager
    async def receive_uploads(self, request: Request) -> AsyncIterator[list[Upload]]:
        """Yield the images of `request`, which count as queued until the context exits. Raises HTTPException."""
        request_usage = Usage()
        try:
            self._check_body_size(int(request.headers.get("content-length", 0)))
            self._reserve_capacity(request_usage, image_count=1)
            uploads = await self._read_uploads(request, self._stream_body(request, request_usage))
            self._reserve_capacity(request_usage, image_count=len(uploads) - 1)
            yield uploads
        finally:
            self.usage.image_count -= request_usage.image_count
            self.usage.byte_count -= request_usage.byte_count

    async def _read_uploads(self, request: Request, chunks: AsyncGenerator[bytes]) -> list[Upload]:
        try:
            async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
                if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
                    return await self._parse_multipart(request, chunks)
                return [Upload(None, b"".join([chunk async for chunk in chunks]))]
        except TimeoutError:
            message = f"the upload took more than {UPLOAD_TIMEOUT_SECONDS:g} seconds."
            raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, message, {"Connection": "close"}) from None
        except ClientDisconnect:
            raise HTTPException(HTTPStatus.BAD_REQUEST, "the client disconnected during the upload.") from None
        except MultiPartException as error:
            raise HTTPException(HTTPStatus.BAD_REQUEST, error.message) from None

    async def _parse_multipart(self, request: Request, chunks: AsyncGenerator[bytes]) -> list[Upload]:
        parser = MultiPartParser(request.headers, chunks, max_files=self.limits.max_queue)
        parser.spool_max_size = self.limits.max_bytes  # no upload is written to disk
        form = await parser.parse()
        files = [value for _, value in form.multi_items() if isinstance(value, UploadFile)]
        uploads = [Upload(file.filename, await file.read()) for file in files]
        await form.close()
        if not uploads:
            raise MultiPartException("the form has no file. Send each image as a part with a filename.")
        return uploads

    async def _stream_body(self, request: Request, request_usage: Usage) -> AsyncGenerator[bytes]:
        async for chunk in request.stream():
            self._check_body_size(request_usage.byte_count + len(chunk))  # a chunked request declares no length
            self._reserve_capacity(request_usage, byte_count=len(chunk))
            yield chunk

    def _check_body_size(self, byte_count: int) -> None:
        if byte_count > self.limits.max_bytes:
            message = f"the request exceeds the limit of {self.limits.max_bytes:,} bytes (--max-mb)."
            raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE, message)

    def _reserve_capacity(self, request_usage: Usage, image_count: int = 0, byte_count: int = 0) -> None:
        limits = self.limits
        if (
            self.usage.image_count + image_count > limits.max_queue
            or self.usage.byte_count + byte_count > limits.max_queued_bytes
        ):
            message = (
                f"the queue is full: it holds {limits.max_queue:,} images (--max-queue) "
                f"or {limits.max_queued_bytes:,} bytes. Try again shortly."
            )
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, message, {"Retry-After": "1"})
        for usage in (self.usage, request_usage):
            usage.image_count += image_count
            usage.byte_count += byte_count
