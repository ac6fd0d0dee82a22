"""The labelling page's HTTP server. It listens on loopback, and rejects requests from other origins."""

import json
import logging
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from stillhouse.errors import UserError, describe_error
from stillhouse.labeling.session import Answer, LabelingSession
from stillhouse.local_http import LOOPBACK_ADDRESS, PAGE_HEADERS, is_allowed_host, is_same_origin

logger = logging.getLogger(__name__)

STATIC_FILES = {
    "/": ("page.html", "text/html"),
    **{f"/{name}": (name, "text/javascript") for name in ("page.js", "grid.js", "classes.js", "drafts.js")},
}
MAX_IMAGE_SIDES = {"/image": 640, "/zoom": 8192}  # in pixels, by route
MAX_REQUEST_BYTES = 2**20


class Response(NamedTuple):
    status: HTTPStatus
    content_type: str
    body: bytes


def serve_labeling_page(session: LabelingSession, port: int) -> None:
    """Serve `session` until Ctrl-C. With `port=0` the operating system chooses a free port."""
    with LabelingServer(session, port) as server, suppress(KeyboardInterrupt):
        logger.info(f"Label at {server.url}\nEach answer is saved to {session.store.path}. Ctrl-C stops.")
        server.serve_forever()
    session.store.synchronize()
    logger.info("\nNext: stillhouse run")


class LabelingServer(ThreadingHTTPServer):
    def __init__(self, session: LabelingSession, port: int) -> None:
        try:
            super().__init__((LOOPBACK_ADDRESS, port), LabelingHandler)
        except OSError as error:
            raise UserError(f"cannot listen on port={port} ({error.strerror}). Choose another with --port.") from None
        self.session = session
        self.url = f"http://{LOOPBACK_ADDRESS}:{self.server_port}/"


class LabelingHandler(BaseHTTPRequestHandler):
    """Routes: GET for STATIC_FILES, /state, /image/ID and /zoom/ID; POST for POST_ROUTES."""

    server: LabelingServer

    def do_GET(self) -> None:
        self.process_request()

    def do_POST(self) -> None:
        self.process_request()

    def process_request(self) -> None:
        try:
            response = self.route_request()
        except (UserError, OSError) as error:
            response = create_text_response(HTTPStatus.CONFLICT, describe_error(error) or str(error))
        headers = PAGE_HEADERS | {"Content-Type": response.content_type, "Content-Length": str(len(response.body))}
        with suppress(ConnectionError):  # the browser cancels an image request when the page advances
            self.send_response(response.status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.body)

    def route_request(self) -> Response:
        if not self.is_trusted_request():
            return create_text_response(HTTPStatus.FORBIDDEN)
        session = self.server.session
        path = urlsplit(self.path).path
        if self.command == "POST":
            return self.process_post(path) if path in POST_ROUTES else create_text_response(HTTPStatus.NOT_FOUND)
        if path in STATIC_FILES:
            name, content_type = STATIC_FILES[path]
            body = Path(__file__).with_name(name).read_bytes()
            return Response(HTTPStatus.OK, f"{content_type}; charset=utf-8", body)
        if path == "/state":
            return create_json_response(session.get_state())
        route, _, image_id = path.rpartition("/")
        if route in MAX_IMAGE_SIDES and image_id in session.items:
            return Response(HTTPStatus.OK, "image/jpeg", session.render_jpeg(image_id, MAX_IMAGE_SIDES[route]))
        return create_text_response(HTTPStatus.NOT_FOUND)

    def is_trusted_request(self) -> bool:
        """Browsers send Origin with every POST."""
        host = self.headers.get("Host", "")
        origin = self.headers.get("Origin", f"http://{host}" if self.command == "GET" else "")
        return is_allowed_host(host) and is_same_origin(origin, host)

    def process_post(self, path: str) -> Response:
        try:
            length = int(self.headers.get("Content-Length", 0))
            if not 0 <= length <= MAX_REQUEST_BYTES:
                return create_text_response(HTTPStatus.BAD_REQUEST)
            return create_json_response(POST_ROUTES[path](self.server.session, json.loads(self.rfile.read(length))))
        except ValueError, KeyError, TypeError:
            return create_text_response(HTTPStatus.BAD_REQUEST)

    def log_message(self, format: str, *arguments: object) -> None:
        """Disable the access log, which would scroll the URL out of view."""


def post_answers(session: LabelingSession, body: dict[str, Any]) -> object:
    answers = [
        Answer(str(answer["id"]), str(answer["label"]), int(answer["revision"]), bool(answer.get("reviewed")))
        for answer in body["answers"]
    ]
    return session.save_answers(answers, is_undo=bool(body["isUndo"]))


def post_batch(session: LabelingSession, body: dict[str, Any]) -> object:
    """The images of `rejectedIds` do not have the label `guess`, and return under their next one."""
    for image_id in body["rejectedIds"]:
        session.selector.reject_guess(image_id, body["guess"])
    return session.select_batch(int(body["size"]), bool(body["includesOptional"]))


def post_class(session: LabelingSession, body: dict[str, Any]) -> object:
    session.add_class(body["name"])
    return session.classes


POST_ROUTES = {"/answers": post_answers, "/batch": post_batch, "/classes": post_class}


def create_json_response(value: object) -> Response:
    return Response(HTTPStatus.OK, "application/json", json.dumps(value).encode())


def create_text_response(status: HTTPStatus, text: str = "") -> Response:
    return Response(status, "text/plain; charset=utf-8", (text or status.phrase).encode(errors="replace"))
