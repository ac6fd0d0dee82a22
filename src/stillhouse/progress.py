"""Named progress bars, counted in images. Under `stillhouse run`, the supervising process draws them."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

SUPERVISED_VARIABLE = "STILLHOUSE_SUPERVISED"
EVENT_PREFIX = "stillhouse-progress "
DELAY_SECONDS = 2.0  # before a bar first appears
INTERVAL_SECONDS = 1.0  # between updates

type ProgressCallback = Callable[[int], object]

tqdm.set_lock(threading.RLock())  # the default multiprocessing lock leaks a semaphore at os._exit


def is_supervised() -> bool:
    return SUPERVISED_VARIABLE in os.environ


@contextmanager
def track_progress(title: str | None, total: int | None, initial: int = 0) -> Iterator[ProgressCallback]:
    """Yield a function that advances a progress bar by a count of images.

    Args:
        title: The bar's label. None hides the bar, as does finishing within DELAY_SECONDS.
        total: The expected image count, or None if it is unknown.
        initial: The count of images that were processed before a resume.
    """
    if title and is_supervised():
        yield ProgressEventWriter(title, total, initial).advance
        return
    with tqdm(
        desc=title,
        total=total,
        initial=initial,
        unit=" images",
        disable=not title,
        delay=DELAY_SECONDS,
        mininterval=INTERVAL_SECONDS,
    ) as bar:
        yield bar.update


class ProgressEventWriter:
    """Writes a bar's state to stderr as JSON lines, which `stillhouse run` parses."""

    def __init__(self, title: str, total: int | None, initial: int) -> None:
        self.title = title
        self.total = total
        self.initial = initial
        self.count = initial
        self.start_time = time.monotonic()
        self.next_event_time = self.start_time + DELAY_SECONDS

    def advance(self, image_count: int) -> None:
        self.count += image_count
        now = time.monotonic()
        if now >= self.next_event_time:
            self.next_event_time = now + INTERVAL_SECONDS
            rate = (self.count - self.initial) / (now - self.start_time)
            event = {"title": self.title, "count": self.count, "total": self.total, "rate": rate}
            print(EVENT_PREFIX + json.dumps(event), file=sys.stderr, flush=True)
