"""The one conversion from image bytes to the picture that a model sees."""

from io import BytesIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tgi_eagle.core.errors import RequestError, one_line

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
MAX_PIXELS = 64_000_000


def decode_image(data: bytes) -> Image.Image:
    """The first frame, upright, in RGB, with any transparency laid over white."""
    too_large = RequestError(f"it has more than the limit of {MAX_PIXELS:,} pixels")
    try:
        picture: Image.Image = Image.open(BytesIO(data), formats=FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise too_large
        return _as_rgb(ImageOps.exif_transpose(picture))
    except RequestError:
        raise
    except Image.DecompressionBombError as error:
        raise too_large from error
    except UnidentifiedImageError as error:
        raise RequestError(f"it is not one of {', '.join(FORMATS)}") from error
    except Exception as error:  # Pillow's decoders raise many kinds for damaged files
        raise RequestError(f"it is damaged: {one_line(error)}") from error


def within_edge(picture: Image.Image, max_edge: int | None) -> Image.Image:
    """Scales a picture down, if need be, so that neither side exceeds `max_edge`."""
    if max_edge is not None:
        picture = picture.copy()
        picture.thumbnail((max_edge, max_edge), Image.Resampling.LANCZOS)
    return picture


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I;16"):  # Pillow would clip these, not scale them
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")
