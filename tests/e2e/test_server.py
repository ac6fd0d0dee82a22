"""`stillhouse serve`, as a process on loopback."""

import base64
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection

import psutil
import pytest
import requests
from checks import wait_until
from multilabel_models import THRESHOLDS, write_stripe_images, write_stripe_model
from PIL import ExifTags, Image
from sample_images import create_scene
from sandbox import CHECKOUT
from servers import STILLHOUSE, create_damaged_uploads, encode_image, run_server

import stillhouse

STORED = CHECKOUT / "tests/stored"
MODEL = STORED / "photo_models/format4/student/student.onnx"
MAX_BYTES = 1_000_000
MAX_QUEUE = 20
LIMIT_OPTIONS = ["--max-mb", 1, "--max-megapixels", 2, "--max-queue", MAX_QUEUE]
JPEG = encode_image(create_scene(0), "JPEG")
TOO_MANY_PIXELS = encode_image(Image.new("1", (2000, 1001)), "PNG")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    log_path = tmp_path_factory.mktemp("server") / "stderr"
    options = ["--port", 0, "--allow-host", "Proxy.example", *LIMIT_OPTIONS]
    with log_path.open("w") as log, run_server(STILLHOUSE, "serve", MODEL, *options, stderr=log) as server:
        yield server
    assert "Traceback" not in log_path.read_text()


def post_image(server, content=None, query="", **options):
    return requests.post(f"{server.url}/predict?{query}", data=content, timeout=60, **options)


def get_health(server):
    return requests.get(f"{server.url}/health", timeout=60).json()


def predict_locally(content, **options):
    """The row of `predict`, with the `reason` that the server always adds."""
    predictor = stillhouse.load(MODEL)
    table = predictor.predict(content, **options).drop(columns="path")
    table["reason"] = predictor.predict(content, unsure=True).reason
    return pytest.approx(json.loads(table.to_json(orient="records"))[0], abs=1e-5)


@contextmanager
def start_upload(server, declared_length, first_bytes=b""):
    """Yield a connection whose request is incomplete."""
    connection = HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.putrequest("POST", "/predict")
    connection.putheader("Content-Length", declared_length)
    connection.endheaders(first_bytes)
    try:
        yield connection
    finally:
        connection.close()


def test_every_kind_of_file_gets_the_answer_of_predict(server):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    uploads = [
        encode_image(create_scene(1).resize((1600, 1200)), "JPEG", exif=exif),
        encode_image(create_scene(2).convert("CMYK"), "JPEG"),
        encode_image(create_scene(3), "WEBP"),
        (STORED / "blocks.heic").read_bytes(),
        *(path.read_bytes() for path in (STORED / "photo_models/images").iterdir()),
    ]
    for content in uploads:
        assert post_image(server, content).json() == predict_locally(content)
        assert post_image(server, content, "top=2&unsure=true").json() == predict_locally(content, top=2, unsure=True)


def test_a_reason_withholds_the_label_only_on_request(server):
    content = encode_image(Image.new("RGB", (20, 20), "gray"), "PNG")
    default = post_image(server, content).json()
    withheld = post_image(server, content, "unsure=true").json()
    assert default["reason"] == withheld["reason"] == "low_confidence"
    assert (withheld["label"], withheld["guess"]) == (None, default["label"])


def test_one_file_gives_an_object_and_several_give_a_list(server):
    files = [("any", (f"größe {seed}.png", encode_image(create_scene(seed), "PNG"))) for seed in range(3)]
    predictions = post_image(server, {"note": "ignored"}, files=files).json()
    assert post_image(server, files=files[:1]).json() == pytest.approx(predictions[0], abs=1e-5)
    assert post_image(server, query="as_list=true", files=files[:1]).json() == [pytest.approx(predictions[0], abs=1e-5)]
    for (_, (filename, content)), prediction in zip(files, predictions, strict=True):
        assert prediction.pop("filename") == filename
        assert prediction == predict_locally(content)


def test_an_unreadable_file_in_a_form_is_named_and_the_others_are_answered(server):
    response = post_image(server, files=[("files", ("bad.jpg", b"text")), ("files", ("good.jpg", JPEG))])
    assert response.status_code == 400
    assert response.json()["detail"].startswith("bad.jpg: not an image")
    [bad, good] = response.json()["predictions"]
    assert (bad, good.pop("filename"), good) == (None, "good.jpg", predict_locally(JPEG))


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"content": JPEG[:-500]}, 400, "truncated"),
        ({"content": JPEG[:20] + bytes(500_000)}, 400, "header is corrupt"),
        ({"content": TOO_MANY_PIXELS}, 413, "2000×1001 exceeds limit of 2000000 pixels"),
        ({"content": bytes(MAX_BYTES + 1)}, 413, "1,000,000 bytes (--max-mb)"),
        ({"content": iter([bytes(MAX_BYTES), b"x"])}, 413, "--max-mb"),  # chunked, with no declared length
        ({"files": {"file": (None, "a.jpg")}}, 400, "no file"),
        ({"files": [("file", JPEG)] * (MAX_QUEUE + 1)}, 400, f"Maximum number of files is {MAX_QUEUE}"),
        ({"content": JPEG, "headers": {"Content-Type": "multipart/form-data"}}, 400, "boundary"),
        ({"content": JPEG, "headers": {"Content-Type": "multipart/form-data; boundary=x"}}, 400, "Invalid multipart"),
        ({"content": JPEG, "query": "top=0"}, 422, "greater than or equal to 1"),
        ({"content": JPEG, "headers": {"Host": "elsewhere.example"}}, 403, "--allow-host"),  # a DNS rebinding
        ({"content": JPEG, "headers": {"Origin": "http://localhost:1"}}, 403, "cross-origin"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(server, options, status, cause):
    response = post_image(server, **options)
    assert response.status_code == status
    assert cause in str(response.json()["detail"])
    assert get_health(server)["queue_length"] == 0


@pytest.mark.parametrize("host", ["localhost:1", "[::1]:8000", "proxy.example"])
def test_a_tunnel_and_an_allowed_proxy_are_accepted(server, host):
    assert post_image(server, JPEG, headers={"Host": host, "Origin": f"https://{host}"}).status_code == 200


def test_too_many_declared_bytes_are_refused_before_the_body_is_sent(server):
    with start_upload(server, MAX_BYTES + 1) as connection:
        assert connection.getresponse().status == 413


@pytest.mark.parametrize(("upload_count", "byte_count"), [(MAX_QUEUE, 1), (16, MAX_BYTES - 1)], ids=["images", "bytes"])
def test_a_full_queue_refuses_until_clients_disconnect(server, upload_count, byte_count):
    with ExitStack() as uploads:
        for _ in range(upload_count):
            uploads.enter_context(start_upload(server, MAX_BYTES, bytes(byte_count)))
        wait_until(lambda: get_health(server)["queued_bytes"] == upload_count * byte_count)
        response = post_image(server, JPEG)
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    wait_until(lambda: get_health(server)["queue_length"] == 0)
    assert post_image(server, JPEG).status_code == 200


def test_concurrent_bad_uploads_do_not_affect_good_ones(server):
    good_uploads = [encode_image(create_scene(seed), "JPEG") for seed in range(8)]
    expected = {content: predict_locally(content) for content in good_uploads}
    bad_statuses = dict.fromkeys(create_damaged_uploads(JPEG).values(), 400)
    bad_statuses |= {TOO_MANY_PIXELS: 413, bytes(MAX_BYTES + 1): 413}
    uploads = [content for pair in zip(good_uploads, bad_statuses, strict=True) for content in pair] * 5
    with ThreadPoolExecutor(8) as pool:
        for content, response in zip(uploads, pool.map(lambda body: post_image(server, body), uploads), strict=True):
            assert response.status_code == bad_statuses.get(content, 200)
            assert response.json() == expected[content] if content in expected else response.json()["detail"]


def test_uploads_are_freed_without_the_garbage_collector():
    """A reference cycle through an exception would keep its upload in memory until the next collection."""
    arguments = f"{str(MODEL)!r}, port=0, max_mb=5, max_megapixels=2, threads=1"
    code = f"import gc, stillhouse; gc.disable(); stillhouse.serve({arguments})"
    padding = bytes(4_000_000)

    def measure_memory_after_uploads(round_count):
        for _ in range(round_count):
            for content in (JPEG + padding, b"text" + padding, TOO_MANY_PIXELS + padding, padding * 2):
                post_image(server, iter([content]))
                post_image(server, files={"file": content})
            with start_upload(server, 4_000_001, padding):
                pass
        wait_until(lambda: get_health(server)["queue_length"] == 0)
        return psutil.Process(server.process.pid).memory_info().rss

    with run_server(sys.executable, "-c", code) as server:
        initial_bytes = measure_memory_after_uploads(2)
        assert measure_memory_after_uploads(12) - initial_bytes < 8 * len(padding)


def test_health_and_openapi_describe_the_server(server):
    health = get_health(server)
    assert (health["status"], health["classes"]) == ("ok", ["blue", "green", "red"])
    assert (health["max_bytes"], health["max_pixels"], health["max_queue"]) == (MAX_BYTES, 2_000_000, MAX_QUEUE)
    openapi = requests.get(f"{server.url}/openapi.json").json()
    operation = openapi["paths"]["/predict"]["post"]
    assert set(operation["requestBody"]["content"]) == {"multipart/form-data", "application/octet-stream"}
    assert {"200", "400", "413", "503"} <= set(operation["responses"])
    prediction = post_image(server, query="unsure=true", files={"file": JPEG}).json()
    assert set(openapi["components"]["schemas"]["PredictionResponse"]["properties"]) == {*prediction, "labels"}


def test_the_page_classifies_a_dropped_photo_and_shows_an_error_as_text(server, browser):
    from playwright.sync_api import expect

    page = browser.new_page()
    page.goto(server.url)
    transfer = page.evaluate_handle(
        """(base64) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([Uint8Array.from(atob(base64), (c) => c.charCodeAt(0))], "scene.jpg"));
            return transfer;
        }""",
        base64.b64encode(JPEG).decode(),
    )
    page.dispatch_event("label", "drop", {"dataTransfer": transfer})
    prediction = post_image(server, JPEG).json()
    expect(page.locator(".rank").first).to_have_text(f"{prediction['label']}{prediction['confidence']:.1%}")
    expect(page.locator("img")).to_have_js_property("naturalWidth", 96)
    page.set_input_files("input", {"name": "<b>x.jpg", "mimeType": "image/jpeg", "buffer": b"text"})
    expect(page.locator("h2").first).to_have_text("<b>x.jpg")
    expect(page.locator(".message").first).to_contain_text("not an image")


def test_a_multi_label_model_gives_a_list_of_labels_and_its_page_shows_them(tmp_path, browser):
    from playwright.sync_api import expect

    model_path = write_stripe_model(tmp_path / "m.onnx")
    paths, labels = write_stripe_images(tmp_path, 20)
    expected = stillhouse.load(model_path).predict(paths, unsure=True).drop(columns="path")
    with run_server(STILLHOUSE, "serve", model_path, "--port", 0) as server:
        assert get_health(server)["thresholds"] == THRESHOLDS
        files = [("files", path.read_bytes()) for path in paths]
        responses = post_image(server, query="unsure=true", files=files).json()
        for response, names, row in zip(responses, labels, json.loads(expected.to_json(orient="records")), strict=True):
            assert response.pop("labels") == (None if row["reason"] else names)
            assert response == pytest.approx(row | {"filename": "files"}, abs=1e-5)
        withheld = post_image(server, JPEG, "unsure=true").json()
        assert (withheld["labels"], withheld["label"]) == (None, "?")

        page = browser.new_page()
        page.goto(server.url)
        page.set_input_files("input", [paths[labels.index(["green", "red"])], paths[labels.index([])]])
        expect(page.locator(".labels")).to_have_text(["green, red", "No class"])
        expect(page.locator(".predicted")).to_have_count(2)
        page.close()


def test_the_python_call_serves_an_old_model_on_loopback_and_finishes_its_request_on_ctrl_c():
    code = f"""
import signal, stillhouse, stillhouse.serving.uploads
stillhouse.serving.uploads.UPLOAD_TIMEOUT_SECONDS = 2
signal.signal(signal.SIGINT, signal.default_int_handler)
stillhouse.serve({str(STORED / "format1/student.onnx")!r}, port=0)
"""
    with run_server(sys.executable, "-c", code, stderr=subprocess.PIPE) as server:
        [listener] = psutil.Process(server.process.pid).net_connections()
        assert listener.laddr.ip == "127.0.0.1"
        assert post_image(server, JPEG).json()["reason"] is None
        assert "no threshold" in post_image(server, JPEG, "unsure=true").json()["detail"]
        with start_upload(server, 10) as stalled:
            wait_until(lambda: get_health(server)["queue_length"] == 1)
            server.process.send_signal(signal.SIGINT)
            assert stalled.getresponse().status == 408
        assert server.process.communicate(timeout=60)[1] == ""
        assert server.process.returncode == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [({}, "cannot listen"), ({"max_mb": 0}, "max_mb=0"), ({"threads": 0}, "threads=0"), ({"model": "no"}, "missing")],
)
def test_bad_arguments_and_a_port_in_use_are_user_errors(options, cause):
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(stillhouse.UserError, match=cause):
        stillhouse.serve(**{"model": MODEL, "port": listener.getsockname()[1], **options})
