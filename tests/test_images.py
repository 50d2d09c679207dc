"""Pictures as people send them."""

import io
import struct
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageOps

from tests.support.checkpoints import VISION_FAMILIES, encoded, picture
from tgi_eagle.core.cancellation import RequestCancelledError, cancellable
from tgi_eagle.core.errors import RequestError
from tgi_eagle.inputs.images import FORMATS, decode_image

ORIENTATION = 0x0112


def heic(image, **options):
    pillow_heif.from_bytes("RGB", image.size, image.tobytes()).save(file := io.BytesIO(), **options)
    return file.getvalue()


def noise(size, channels=3):
    shape = (size[1], size[0], channels)
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8))


@pytest.mark.parametrize("kind", [*FORMATS, "HEIC"])
def test_each_format_is_decoded_by_its_content(kind):
    red = Image.new("RGB", (6, 4), (200, 0, 0))
    decoded = decode_image(heic(red) if kind == "HEIC" else encoded(red, kind))
    assert (decoded.mode, decoded.size) == ("RGB", (6, 4))
    assert decoded.getpixel((2, 1)) == pytest.approx((200, 0, 0), abs=4)


def test_heic_without_its_decoder_names_the_extra(monkeypatch):
    data = heic(noise((8, 8)))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(RequestError, match=r"HEIC, which needs .*tgi-eagle\[heic\]"):
        decode_image(data)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIC"])
def test_every_orientation_is_applied_once(kind):
    stored = Image.open(io.BytesIO(picture(0, (64, 48))))
    for orientation in range(1, 9):
        stored.getexif()[ORIENTATION] = orientation
        exif = stored.getexif().tobytes()
        data = heic(stored, exif=exif) if kind == "HEIC" else encoded(stored, kind, exif=exif)
        error = np.asarray(decode_image(data), float) - np.asarray(ImageOps.exif_transpose(stored))
        assert np.abs(error).mean() < 12  # the formats are lossy; a wrong turn gives above 40


def exif_with(*entries):
    """Each entry is a tag, a type, a count and four bytes of value."""
    fields = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + fields + bytes(4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("exif", "size"),
    [
        (exif_with((ORIENTATION, 3, 1, b"\6"), (0x011A, 2, 3, b"72")), (3, 5)),
        (exif_with((ORIENTATION, 3, 1, b"\6"), (0x8825, 4, 1, b"\xff\xff")), (3, 5)),
        (exif_with((ORIENTATION, 2, 3, b"up")), (5, 3)),
        (b"Exif\0\0nonsense", (5, 3)),
    ],
    ids=["resolution as text", "lost GPS block", "orientation as text", "unreadable"],
)
def test_odd_metadata_does_not_spoil_sound_pixels(kind, exif, size):
    assert decode_image(encoded(noise((5, 3)), kind, exif=exif)).size == size


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (2, 2), (0, 255)), "PNG", (0, 0, 0)),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "TIFF", (0, 255, 255)),
        (Image.fromarray(np.full((2, 2), 0x8000, np.uint16)), "PNG", (128, 128, 128)),
    ],
)
def test_colour_modes(image, kind, colour):
    assert decode_image(encoded(image, kind)).getpixel((0, 0)) == colour


@pytest.mark.parametrize("mode", ["RGBA", "P"])
def test_transparency_is_laid_over_white_in_every_strip(mode):
    tile = noise((50, 50), 4) if mode == "RGBA" else noise((50, 50)).convert("P")
    options = {"transparency": tile.getpixel((0, 0))} if mode == "P" else {}
    data = encoded(tile.resize((1500, 1500), Image.Resampling.NEAREST), **options)
    whole = Image.open(io.BytesIO(data)).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", whole.size, "white"), whole).convert("RGB")
    assert decode_image(data).tobytes() == expected.tobytes()


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_the_tower_gets_the_processors_pixels_to_the_bit(zoo, family):
    thin = [] if family == "qwen2_5_vl" else [(1, 60_000), (60_000, 1), (2, 3000)]
    for size in [(1, 1), (3, 40), (40, 3), (33, 64), (1001, 750), *thin]:
        data = encoded(noise(size))
        image = zoo.target(family).input_processor.prepare_image(data, "")
        assert {tile.dtype for tile in image.tiles} == {torch.uint8}
        ours = torch.cat([*map(zoo.target(family).vision.pixel_values, image.tiles)]).flatten()
        assert torch.equal(ours, zoo.oracle(family).inputs([data])["pixel_values"].flatten())


def png_declaring(width, height):
    """A small file whose header claims a huge picture."""
    small = picture(0)
    header = b"IHDR" + struct.pack(">II", width, height) + small[24:29]
    return small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]


def jpeg_declaring(width, height, **options):
    small = encoded(noise((17, 19)), "JPEG", **options)
    return small.replace(struct.pack(">HH", 19, 17), struct.pack(">HH", height, width), 1)


def with_scans(count):
    data = encoded(noise((8, 8)), "JPEG", progressive=True)
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * count + data[-2:]


BAD_PICTURES = {
    "empty": (b"", "not one of JPEG"),
    "text": (b"<svg/>", "not one of JPEG"),
    "cut short": (picture(0)[:200], "damaged"),
    "cut JPEG": (picture(0, kind="JPEG")[:30], "damaged"),
    "cut HEIC": (heic(noise((8, 8)))[:100], "damaged"),
    "large": (png_declaring(9000, 9000), "9000 x 9000, .* 70,000,000 pixels"),
    "huge": (png_declaring(50_000, 50_000), "70,000,000 pixels"),
    "huge JPEG": (jpeg_declaring(15_000, 15_000), "210,000,000 pixels"),
    "progressive": (jpeg_declaring(9000, 9000, progressive=True), "70,000,000 pixels"),
    "scans": (with_scans(200), "limit of 100 progressive scans"),
    "tall": (png_declaring(1, 60_000_000), "side beyond the limit of 65,535"),
    "wide": (png_declaring(70_000, 1), "side beyond the limit of 65,535"),
    "thin": (picture(0, (900, 1)), "aspect ratio"),
}


@pytest.mark.parametrize("name", BAD_PICTURES)
def test_a_bad_image_is_refused_by_number(zoo, name):
    data, message = BAD_PICTURES[name]
    with pytest.raises(RequestError, match=f"image 2 cannot be used: .*{message}"):
        zoo.target("qwen2_5_vl").input_processor.encode([picture(0), data], False)


def test_a_lack_of_memory_is_named(zoo, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr(Image.Image, "resize", exhausted)
    with pytest.raises(RequestError, match="image 1 cannot be used: it does not fit in memory"):
        zoo.target("gemma3").input_processor.encode([encoded(noise((7, 7)))], False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [(9248, 6936), (16_320, 12_240)])
def test_phones_photos_fit(size):
    assert (
        decode_image(encoded(Image.new("L", size, 90), "JPEG")).getpixel((9000, 6000)) == (90,) * 3
    )


def test_large_pictures_take_turns_and_a_cancelled_one_leaves_the_queue():
    large = encoded(Image.new("1", (6000, 6000)))
    has_turn, may_end, is_gone = threading.Event(), threading.Event(), threading.Event()

    def slow_resize(picture):
        has_turn.set()
        may_end.wait(60)
        return picture

    def abandoned():
        with cancellable(lambda: not is_gone.is_set()):
            decode_image(large)

    with ThreadPoolExecutor(3) as threads:
        first = threads.submit(decode_image, large, slow_resize)
        has_turn.wait(60)
        second, third = threads.submit(abandoned), threads.submit(decode_image, large)
        try:
            assert decode_image(picture(0)).size == (90, 60)
            with pytest.raises(TimeoutError):
                third.result(1)
            is_gone.set()
            assert isinstance(second.exception(30), RequestCancelledError)
        finally:
            may_end.set()
    assert first.result().size == third.result().size == (6000, 6000)


def test_a_cancelled_picture_is_not_decoded_to_its_end():
    data, polls = encoded(noise((1000, 1000)), "JPEG", quality=100), iter(range(10**6))
    with cancellable(lambda: next(polls) >= 0):
        decode_image(data)
    all_polls, polls = next(polls), iter(range(10**6))
    with pytest.raises(RequestCancelledError), cancellable(lambda: next(polls) < all_polls - 10):
        decode_image(data)
    assert len(data) > 20 << 16  # so the last ten polls were all between blocks of pixels
