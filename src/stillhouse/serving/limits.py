"""The server's limits. It has no heavy imports, since the command's options take their defaults from here."""

from dataclasses import dataclass

from stillhouse.errors import UserError

QUEUED_BYTES_FACTOR = 16  # the queue holds this many requests of the largest size
UPLOAD_TIMEOUT_SECONDS = 60.0


@dataclass(frozen=True)
class Limits:
    """See `stillhouse.serve`."""

    max_mb: float = 32
    max_megapixels: float = 65  # a 64-megapixel phone's sensor has slightly more than its name says
    max_queue: int = 256

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < value < float("inf"):
                raise UserError(f"`{name}` must be a positive number, got {name}={value!r}.")

    @property
    def max_bytes(self) -> int:
        return round(self.max_mb * 1e6)

    @property
    def max_pixels(self) -> int:
        return round(self.max_megapixels * 1e6)

    @property
    def max_queued_bytes(self) -> int:
        return QUEUED_BYTES_FACTOR * self.max_bytes
