"""Prompts: their tokens, their pictures' places, and their limits."""

import pytest

from tests.support.checkpoints import TOKEN, VISION_FAMILIES, picture
from tests.support.driving import make_request
from tgi_eagle.core.errors import RequestError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.builder import open_target
from tgi_eagle.engine.encoder_queue import encode_images

TYPED = "<image> <|vision_start|><|image_pad|><|vision_end|> <start_of_image><image_soft_token>"


@pytest.mark.parametrize("size", [(1, 1), (150, 1), (27, 29), (32, 32), (33, 64), (700, 500)])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_pictures_of_any_shape_get_the_processors_tokens(zoo, family, size):
    parts = ["a\n", picture(0, size), "\nb"]
    prompt = make_request(zoo.target(family), parts).prompt
    assert prompt.tokens == zoo.oracle(family).inputs(parts)["input_ids"][0].tolist()
    encode_images(zoo.target(family), prompt)
    assert len(prompt.images[0].image.features) == len(prompt.images[0].positions)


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
    input_processor, tokenizer = zoo.target("llama").input_processor, zoo.oracle("llama").tokenizer
    whole = tokenizer.encode("abcdefgh")
    assert input_processor.encode(["abcdefgh"], True, truncate=4).tokens == [
        TOKEN["<bos>"],
        *whole[-3:],
    ]
    assert input_processor.encode(["abcdefgh"], False, truncate=4).tokens == whole[-4:]
    assert input_processor.encode(["abcdefgh"], True, truncate=1).tokens == whole[-1:]


def test_truncation_drops_whole_images_and_never_part_of_one(zoo):
    input_processor = zoo.target("qwen2_5_vl").input_processor
    second = input_processor.encode([picture(2), "end"], False)
    both = [picture(1, (60, 120)), picture(2), "end"]
    kept = input_processor.encode(both, False, truncate=len(second.tokens))
    assert kept.tokens == second.tokens
    assert [p.image.grid for p in kept.images] == [p.image.grid for p in second.images]
    with pytest.raises(RequestError, match="cut through image 1"):
        input_processor.encode(both, False, truncate=len(second.tokens) + 3)


@pytest.mark.parametrize(("family", "edge", "rows"), [("idefics3", 32, 4), ("qwen2_5_vl", 56, 4)])
def test_max_image_edge(zoo, family, edge, rows):
    parts = [picture(0, (200, 200))]
    limited = open_target(ModelOptions(str(zoo.folder(family)), backend="cpu", max_image_edge=edge))
    assert len(limited.input_processor.encode(parts, False).images[0].positions) == rows
    assert len(zoo.target(family).input_processor.encode(parts, False).images[0].positions) > rows


def test_a_text_model_refuses_images_and_any_model_an_empty_prompt(zoo):
    with pytest.raises(RequestError, match="text only"):
        make_request(zoo.target("llama"), [picture(0)])
    with pytest.raises(RequestError, match="empty"):
        zoo.target("llama").input_processor.encode([""], False)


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
        zoo.target("gemma3").input_processor.encode(parts, False, truncate=10)


def test_a_token_that_only_the_tokenizer_knows_is_refused(zoo):
    target = open_target(ModelOptions(str(zoo.folder("llama")), backend="cpu"))
    target.tokenizer.add_tokens(["<added>"])
    with pytest.raises(RequestError, match="no embedding for the token <added>"):
        make_request(target, ["what is <added>?"])


def test_token_ids_are_the_prompt_as_they_are(zoo):
    input_processor, last = zoo.target("gemma3").input_processor, len(TOKEN) - 1
    assert input_processor.from_token_ids([30, last, 0]).tokens == [30, last, 0]
    for ids, message in [
        ([], "empty"),
        ([30, last + 1], f"{last + 1} is outside the model's vocabulary"),
        ([-1, 30], "-1 is outside"),
        ([30, TOKEN["<image_soft_token>"]], "image placeholder"),
    ]:
        with pytest.raises(RequestError, match=message):
            input_processor.from_token_ids(ids)


@pytest.fixture
def tokenized(zoo, monkeypatch):
    """The lengths of the texts that the tiny Llama's tokenizer is given."""
    tokenizer, lengths = zoo.target("llama").tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **kw: lengths.append(len(text)) or encode(text, **kw)
    )
    return lengths


def test_text_that_cannot_fit_is_refused_from_its_start(zoo, tokenized):
    with pytest.raises(RequestError, match=r"at least \d+ prompt tokens exceed the limit of 511"):
        zoo.target("llama").input_processor.encode(["word " * 400_000], True, max_tokens=511)
    assert sum(tokenized) < 50_000


def test_long_text_that_just_fits_is_not_refused(zoo):
    text = "<fake_token_around_image>" * 4000  # a cut through one of these adds the most tokens
    expected = zoo.oracle("llama").tokenizer.encode(text)
    prompt = zoo.target("llama").input_processor.encode([text], True, max_tokens=len(expected))
    assert prompt.tokens == expected
