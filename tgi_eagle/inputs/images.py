"""The one conversion from image bytes to the picture that a model sees."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, UnidentifiedImageError

from tgi_eagle.core.cancellation import raise_if_cancelled
from tgi_eagle.core.errors import RequestError, one_line
from tgi_eagle.core.semaphore import WeightedSemaphore

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
MAX_PIXELS = 70_000_000
MAX_CAMERA_PIXELS = 210_000_000  # a baseline JPEG's decoder needs no second copy of the picture
MAX_SIDE = 65_535  # resizing needs memory for each pixel of a side, however thin the picture

_MAX_JPEG_SCANS = 100  # encoders write about ten, and each is a pass over all the pixels
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_STRIP_PIXELS = 2_000_000
UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# For the whole process, as memory is. Small pictures never wait behind large ones.
_pixels_in_flight = WeightedSemaphore(MAX_PIXELS, exempt=2_500_000)


def decode_image(
    data: bytes, resize: Callable[[Image.Image], Image.Image] = lambda picture: picture
) -> Image.Image:
    """The first frame, upright, in RGB, with any transparency laid over white.

    Large pictures take turns, and a turn includes `resize`, which frees most of the memory.
    """
    with _decoder_errors():
        picture = _open(data)
    _check_size(picture, data)
    with _pixels_in_flight.hold(picture.width * picture.height):
        try:
            with _decoder_errors():
                picture.load()
                transpose = _orientation(picture)
                picture = _as_rgb(picture)
            raise_if_cancelled()
            if transpose is not None:
                picture = picture.transpose(transpose)
            picture = resize(picture)  # the last reference to the full size goes within the turn
        except BaseException:
            picture.close()  # or the traceback would keep its pixels beyond the turn
            raise
    return picture


def within_edge(picture: Image.Image, max_edge: int | None) -> Image.Image:
    """Scales a picture down in place, if need be, so that neither side exceeds `max_edge`."""
    if max_edge is not None:
        picture.thumbnail((max_edge, max_edge), Image.Resampling.LANCZOS)
    return picture


@contextmanager
def _decoder_errors() -> Iterator[None]:
    try:
        yield
    except (RequestError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise RequestError(f"it has more than the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's decoders raise many kinds for damaged files
        raise RequestError(f"it is damaged: {one_line(error)}") from error


def _open(data: bytes) -> Image.Image:
    """Reads the header only."""
    if data.startswith(b"\xff\xd8\xff"):
        # `Image.open` refuses 200 megapixels, by a setting that the whole process shares.
        return JpegImagePlugin.JpegImageFile(_CancellableFile(data))
    try:
        return Image.open(_CancellableFile(data), formats=FORMATS)
    except UnidentifiedImageError as error:
        if data[4:8] != b"ftyp" or data[8:12] not in _HEIC_BRANDS:
            raise RequestError(f"it is not one of {', '.join(FORMATS)}, HEIC") from error
    if find_spec("pillow_heif") is None:
        raise RequestError("it is HEIC, which needs `pip install 'tgi-eagle[heic]'`")
    from pillow_heif import HeifImageFile

    return HeifImageFile(BytesIO(data))  # type: ignore[no-untyped-call]


class _CancellableFile(BytesIO):
    """The JPEG and PNG decoders read as they go, so they can be stopped midway."""

    def read(self, size: int | None = -1, /) -> bytes:
        raise_if_cancelled()
        return super().read(size)


def _check_size(picture: Image.Image, data: bytes) -> None:
    is_jpeg, is_progressive = picture.format == "JPEG", "progressive" in picture.info
    is_from_camera = is_jpeg and not is_progressive and picture.mode != "CMYK"
    limit = MAX_CAMERA_PIXELS if is_from_camera else MAX_PIXELS
    size = f"{picture.width} x {picture.height}"
    if picture.width * picture.height > limit:
        raise RequestError(f"at {size}, it has more than the limit of {limit:,} pixels")
    if max(picture.size) > MAX_SIDE:
        raise RequestError(f"at {size}, it has a side beyond the limit of {MAX_SIDE:,} pixels")
    if is_jpeg and is_progressive and data.count(b"\xff\xda") > _MAX_JPEG_SCANS:
        raise RequestError(f"it has more than the limit of {_MAX_JPEG_SCANS} progressive scans")


def _orientation(picture: Image.Image) -> Image.Transpose | None:
    """`ImageOps.exif_transpose` also rewrites every other tag, and fails on any odd one."""
    try:
        return UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata leaves the pixels sound
        return None


def _as_rgb(picture: Image.Image) -> Image.Image:
    """Strip by strip, since each step of the conversion makes a copy."""
    if picture.mode == "RGB" and not picture.has_transparency_data:
        return picture
    rgb, rows = Image.new("RGB", picture.size), _STRIP_PIXELS // picture.width
    for top in range(0, picture.height, rows):
        raise_if_cancelled()
        strip = picture.crop((0, top, picture.width, min(top + rows, picture.height)))
        if strip.mode.startswith("I;16"):  # Pillow would clip these, not scale them
            strip = Image.fromarray((np.asarray(strip) >> 8).astype(np.uint8))
        if strip.has_transparency_data:
            white = Image.new("RGBA", strip.size, "white")
            strip = Image.alpha_composite(white, strip.convert("RGBA"))
        rgb.paste(strip.convert("RGB"), (0, top))
    return rgb
