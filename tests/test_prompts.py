"""Text and images as people send them."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.support.checkpoints import TOKEN, VISION_FAMILIES, encoded, picture
from tests.support.driving import make_request
from tgi_eagle.core.errors import RequestError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.loading import open_target
from tgi_eagle.shims.images import FORMATS, decode_image

TYPED = "<image> <|vision_start|><|image_pad|><|vision_end|> <start_of_image><image_soft_token>"


@pytest.mark.parametrize("size", [(1, 1), (150, 1), (27, 29), (32, 32), (33, 64), (700, 500)])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_pictures_of_any_shape_get_the_processors_tokens(zoo, family, size):
    parts = ["a\n", picture(0, size), "\nb"]
    prompt = make_request(zoo.target(family), parts).prompt
    assert prompt.tokens == zoo.oracle(family).inputs(parts)["input_ids"][0].tolist()
    assert len(prompt.images[0].image.features()) == len(prompt.images[0].positions)


@pytest.mark.parametrize("images", [0, 1])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_typed_image_markers_make_no_image_slot(zoo, family, images):
    target, pictures = zoo.target(family), [picture(0)] * images
    prompt = make_request(target, [TYPED, *pictures]).prompt
    clean = make_request(target, ["x", *pictures]).prompt
    placeholder = zoo.oracle(family).model.config.image_token_id
    assert prompt.tokens.count(placeholder) == clean.tokens.count(placeholder)
    assert TYPED in target.tokenizer.decode(prompt.tokens)


def test_truncation_keeps_the_end_and_bos(zoo):
    prompter, tokenizer = zoo.target("llama").prompter, zoo.oracle("llama").tokenizer
    whole = tokenizer.encode("abcdefgh")
    assert prompter.encode(["abcdefgh"], True, truncate=4).tokens == [TOKEN["<bos>"], *whole[-3:]]
    assert prompter.encode(["abcdefgh"], False, truncate=4).tokens == whole[-4:]
    assert prompter.encode(["abcdefgh"], True, truncate=1).tokens == whole[-1:]


def test_truncation_drops_whole_images_and_never_part_of_one(zoo):
    prompter = zoo.target("qwen2_5_vl").prompter
    second = prompter.encode([picture(2), "end"], False)
    both = [picture(1, (60, 120)), picture(2), "end"]
    kept = prompter.encode(both, False, truncate=len(second.tokens))
    assert kept.tokens == second.tokens
    assert [p.image.grid for p in kept.images] == [p.image.grid for p in second.images]
    with pytest.raises(RequestError, match="cut through image 1"):
        prompter.encode(both, False, truncate=len(second.tokens) + 3)


@pytest.mark.parametrize(("family", "edge", "rows"), [("idefics3", 32, 4), ("qwen2_5_vl", 56, 4)])
def test_max_image_edge(zoo, family, edge, rows):
    parts = [picture(0, (200, 200))]
    limited = open_target(ModelOptions(str(zoo.folder(family)), backend="cpu", max_image_edge=edge))
    assert len(limited.prompter.encode(parts, False).images[0].positions) == rows
    assert len(zoo.target(family).prompter.encode(parts, False).images[0].positions) > rows


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_is_decoded_by_its_content(kind):
    decoded = decode_image(encoded(Image.new("RGB", (5, 3), (200, 0, 0)), kind))
    assert (decoded.mode, decoded.size) == ("RGB", (5, 3))
    assert decoded.getpixel((2, 1)) == pytest.approx((200, 0, 0), abs=4)


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert decode_image(encoded(Image.new("RGB", (5, 3)), "JPEG", exif=exif)).size == (3, 5)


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


def declaring(side):
    """A small PNG whose header claims a huge picture."""
    small = picture(0)
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    return small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not one of JPEG"),
        (b"<svg/>", "not one of JPEG"),
        (picture(0)[:200], "damaged"),
        (declaring(9000), "70,000,000 pixels"),
        (declaring(50_000), "70,000,000 pixels"),
        (picture(0, (900, 1)), "aspect ratio"),
    ],
    ids=["empty", "text", "cut short", "large", "huge", "thin"],
)
def test_a_bad_image_is_refused_by_number(zoo, data, message):
    with pytest.raises(RequestError, match=f"image 2 cannot be used: .*{message}"):
        zoo.target("qwen2_5_vl").prompter.encode([picture(0), data], False)


def test_a_text_model_refuses_images_and_any_model_an_empty_prompt(zoo):
    with pytest.raises(RequestError, match="text only"):
        make_request(zoo.target("llama"), [picture(0)])
    with pytest.raises(RequestError, match="empty"):
        zoo.target("llama").prompter.encode([""], False)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([b"never decoded"] * 65, "limit of 64 images"),
        (["a" * 2_000_001], "limit of 2,000,000 characters"),
        ([picture(0)] * 33 + [b"never decoded"], "images alone exceed the model's context of 512"),
    ],
    ids=["images", "characters", "context"],
)
def test_an_outsized_prompt_is_refused_before_it_is_processed(zoo, parts, message):
    with pytest.raises(RequestError, match=message):
        zoo.target("gemma3").prompter.encode(parts, False, truncate=10)


def test_a_token_that_only_the_tokenizer_knows_is_refused(zoo):
    target = open_target(ModelOptions(str(zoo.folder("llama")), backend="cpu"))
    target.tokenizer.add_tokens(["<added>"])
    with pytest.raises(RequestError, match="no embedding for the token <added>"):
        make_request(target, ["what is <added>?"])
