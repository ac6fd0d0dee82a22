"""Convert an image with an embedded ICC profile, such as a phone's Display P3, to sRGB."""

import io
from functools import lru_cache

from PIL import Image, ImageCms

ICC_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # by ICC colour space


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert an opaque `image`. As in viewers, a `profile` that is corrupt or for another colour space is ignored."""
    transform = create_icc_transform(profile) if isinstance(profile, bytes) and profile else None
    if transform is None or transform.input_mode != image.mode:
        return image
    converted = transform.apply(image)
    return converted.convert("L") if image.mode == "L" else converted


@lru_cache(16)
def create_icc_transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if (source.profile.profile_description or "").startswith("sRGB"):
            return None
        mode = ICC_MODES[source.profile.xcolor_space]
        # The one-pixel cache is not safe to share among the decoding threads.
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except OSError, KeyError, ValueError, ImageCms.PyCMSError:
        return None
