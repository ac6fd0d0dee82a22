import threading
from concurrent.futures import wait

import pytest
from sample_images import create_scene
from sandbox import CHECKOUT
from servers import encode_image

import stillhouse
from stillhouse.inference import UnreadableImageError
from stillhouse.serving import batching

UPLOADS = [encode_image(create_scene(seed), "PNG") for seed in range(6)]


@pytest.fixture
def predictor(monkeypatch):
    monkeypatch.setattr(batching, "MAX_BATCH_AGE_SECONDS", float("inf"))
    predictor = stillhouse.load(CHECKOUT / "tests/stored/photo_models/format4/student/student.onnx")
    predictor.model.batch_size = 4
    return predictor


def submit_while_busy(predictor, uploads, failing_batch_size=None):
    """Queue `uploads` while the only thread runs another image. Return their finished futures and each batch's size."""
    is_running, is_released = threading.Event(), threading.Event()
    predict_pixels = predictor.predict_pixels
    batch_sizes = []

    def record_batch(images):
        is_running.set()
        assert is_released.wait(60)
        batch_sizes.append(len(images))
        if len(images) == failing_batch_size:
            raise MemoryError
        return predict_pixels(images)

    predictor.predict_pixels = record_batch
    batching_predictor = batching.BatchingPredictor(predictor, thread_count=1, max_pixels=10**6)
    batching_predictor.submit_image(UPLOADS[0])
    assert is_running.wait(60)
    futures = [batching_predictor.submit_image(content) for content in uploads]
    futures[0].cancel()  # as a cancelled request does
    is_released.set()
    assert not wait(futures, timeout=60).not_done
    return futures, batch_sizes


def test_waiting_images_run_in_batches_even_if_the_last_is_unreadable(predictor):
    expected = [predictor.predict(content).confidence[0] for content in UPLOADS]
    (*futures, unreadable), batch_sizes = submit_while_busy(predictor, [*UPLOADS, b"text"])
    assert batch_sizes == [1, 4, 2]
    assert [future.result().confidence for future in futures] == pytest.approx(expected, abs=1e-5)
    assert isinstance(unreadable.exception(), UnreadableImageError)


def test_an_overdue_batch_runs_before_it_is_full(predictor, monkeypatch):
    monkeypatch.setattr(batching, "MAX_BATCH_AGE_SECONDS", -1)
    assert submit_while_busy(predictor, UPLOADS[:3])[1] == [1, 1, 1, 1]


def test_a_failed_batch_fails_only_its_own_images(predictor):
    futures, _ = submit_while_busy(predictor, UPLOADS, failing_batch_size=4)
    assert [isinstance(future.exception(), MemoryError) for future in futures] == [True] * 4 + [False] * 2
