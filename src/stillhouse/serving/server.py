"""`stillhouse.serve`: open a model, listen on a port, and run uvicorn."""

import ipaddress
import logging
import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import uvicorn

from stillhouse.errors import UserError
from stillhouse.inference.image_io import MAX_WORKERS
from stillhouse.inference.predictor import FilePath
from stillhouse.local_http import LOOPBACK_ADDRESS, LOOPBACK_HOSTS, normalize_host
from stillhouse.model_loading import load
from stillhouse.serving.app import create_app
from stillhouse.serving.limits import Limits

logger = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT_SECONDS = 10


def serve(
    model: FilePath,
    port: int = 8000,
    *,
    host: str = LOOPBACK_ADDRESS,
    allow_host: str | Iterable[str] = (),
    max_mb: float = Limits.max_mb,
    max_megapixels: float = Limits.max_megapixels,
    max_queue: int = Limits.max_queue,
    threads: int | None = None,
) -> None:
    """Serve `model` over HTTP until Ctrl-C or SIGTERM, and then finish the pending requests.

    Args:
        model: A file that `stillhouse.load` opens.
        port: The port to listen on. 0 selects a free one.
        host: The address to listen on. With 0.0.0.0, other machines can connect.
        allow_host: Further names that the Host header may have, such as a reverse proxy's. If there are none and
            `host` is not a loopback address, every name is accepted.
        max_mb: The maximum size of a request's body.
        max_megapixels: The maximum size of an image.
        max_queue: The maximum number of images that are being received or await a prediction.
        threads: The number of threads that decode and classify. The default is one for each core, up to 16.
    """
    limits = Limits(max_mb, max_megapixels, max_queue)
    thread_count = min(os.process_cpu_count() or 1, MAX_WORKERS) if threads is None else threads
    if thread_count < 1:
        raise UserError(f"`threads` must be at least 1, got threads={threads!r}.")
    predictor = load(model, threads=1)  # the threads run separate batches, which is faster than dividing each one

    with create_listener(host, port) as listener, suppress(KeyboardInterrupt):
        address, port, *_ = listener.getsockname()
        is_loopback = ipaddress.ip_address(address).is_loopback
        url_host = f"[{host}]" if ":" in host else host
        extra_hosts = [allow_host] if isinstance(allow_host, str) else list(allow_host)
        allowed_hosts = {normalize_host(name) for name in (*LOOPBACK_HOSTS, url_host, *extra_hosts)}
        checks_host = is_loopback or extra_hosts
        app = create_app(predictor, Path(model).name, limits, thread_count, allowed_hosts if checks_host else None)
        if not is_loopback:
            logger.warning(f"other machines can connect to {address}, and the server has no authentication or TLS.")
        logger.info(
            f"Serving {model} at http://{url_host}:{port}/\n"
            f"Limits: {max_mb:g} MB per request, {max_megapixels:g} megapixels per image, {max_queue} queued images\n"
            "POST images to /predict. Ctrl-C stops."
        )
        config = uvicorn.Config(
            app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS
        )
        uvicorn.Server(config).run([listener])


def create_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on host={host!r}, port={port}: {error}. Set --host or --port.") from None
    # Connections inherit this. Without it, a response's body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener
