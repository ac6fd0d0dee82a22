"""Decode uploads on a pool of threads, and run the model on batches of them."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from stillhouse.inference.image_io import UnreadableImageError, decode_image
from stillhouse.inference.predictor import Prediction, Predictor

MAX_BATCH_AGE_SECONDS = 0.02  # large images decode slowly, and a fuller batch would only delay their responses


class BatchingPredictor:
    """Batches form only while more images are waiting for a thread, so an idle server adds no delay."""

    def __init__(self, predictor: Predictor, thread_count: int, max_pixels: int) -> None:
        self.predictor = predictor
        self.max_pixels = max_pixels
        self._pool = ThreadPoolExecutor(thread_count, "stillhouse-predict")
        self._lock = threading.Lock()
        self._waiting_count = 0  # of images that no thread has started to decode
        self._batch: dict[Future[Prediction], np.ndarray] = {}
        self._batch_start_time = 0.0

    def submit_image(self, content: bytes) -> Future[Prediction]:
        """Queue an image file's `content`. If it is unreadable, only its own future gets the UnreadableImageError."""
        future: Future[Prediction] = Future()
        future.set_running_or_notify_cancel()  # a cancelled future would refuse its result, and so break its batch
        with self._lock:
            self._waiting_count += 1
        self._pool.submit(self._process_image, content, future)
        return future

    def _process_image(self, content: bytes, future: Future[Prediction]) -> None:
        with self._lock:
            self._waiting_count -= 1
        metadata = self.predictor.model.metadata
        try:
            pixels = decode_image(
                content, metadata.decode_shape, metadata.bit_depth, metadata.resize_transform, self.max_pixels
            )
        except UnreadableImageError as error:
            error.__traceback__ = error.__context__ = None  # their frames would keep `content` in a reference cycle
            future.set_exception(error)
        except Exception as error:
            future.set_exception(error)
        else:
            with self._lock:
                if not self._batch:
                    self._batch_start_time = time.monotonic()
                self._batch[future] = pixels
        if batch := self._take_ready_batch():
            self._run_batch(batch)

    def _take_ready_batch(self) -> dict[Future[Prediction], np.ndarray]:
        """The pending batch, or an empty one if a waiting image is about to join it."""
        with self._lock:
            is_full = len(self._batch) >= self.predictor.model.batch_size
            is_overdue = time.monotonic() - self._batch_start_time > MAX_BATCH_AGE_SECONDS
            if self._waiting_count and not is_full and not is_overdue:
                return {}
            batch, self._batch = self._batch, {}
            return batch

    def _run_batch(self, batch: dict[Future[Prediction], np.ndarray]) -> None:
        try:
            predictions = self.predictor.predict_pixels(np.stack(list(batch.values())))
        except Exception as error:
            for future in batch:
                future.set_exception(error)
        else:
            for future, prediction in zip(batch, predictions, strict=True):
                future.set_result(prediction)
