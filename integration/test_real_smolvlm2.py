"""SmolVLM2's published weights against transformers, for a picture and for a clip."""

import io

import pytest
import torch
import transformers
from PIL import Image

from tests.support.driving import answer, make_request, token_ids
from tests.support.video_oracle import processor_inputs
from tests.support.videos import encoded_video
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.core.shipped import HELD_OUT_REQUESTS
from tgi_eagle.engine.builder import load_engine, open_draft, resolved
from tgi_eagle.inputs.video import Video

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
EDGE = 512  # one tile
TOKENS = 16


def held_out(name):
    return HELD_OUT_REQUESTS.with_name(name).read_bytes()


def cat_then_rocket():
    """Two seconds, of which the model sees the first frame and the last."""
    pictures = [Image.open(io.BytesIO(held_out(name))) for name in ("cat.jpg", "rocket.jpg")]
    frames = [picture.resize((320, 240)) for picture in pictures for _ in range(5)]
    return Video(encoded_video(frames, fps=5))


@pytest.fixture(scope="module")
def engine():
    return load_engine(ModelOptions(SMOLVLM2, max_image_edge=EDGE, speculate=4))


@pytest.fixture(scope="module")
def processor():
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM2)
    processor.image_processor = transformers.SmolVLMImageProcessorPil.from_pretrained(
        SMOLVLM2, size={"longest_edge": EDGE}
    )
    return processor


@pytest.fixture(scope="module")
def model():
    kind = transformers.AutoModelForImageTextToText
    return kind.from_pretrained(SMOLVLM2, dtype=torch.float32)


@pytest.mark.parametrize(("medium", "tiles"), [("picture", 1), ("clip", 2)])
def test_smolvlm2_says_what_transformers_says(engine, processor, model, medium, tiles):
    shown = held_out("cat.jpg") if medium == "picture" else cat_then_rocket()
    parts = [shown, "Describe this in detail."]
    inputs = processor_inputs(processor, "smolvlm", parts)
    output = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, use_cache=True)

    request = make_request(engine.target, parts, TOKENS, ignore_eos=False)
    assert request.prompt.tokens == inputs["input_ids"][0].tolist()
    assert len(request.prompt.images[0].image.tiles) == tiles
    sequence = answer(engine, request)
    assert token_ids(sequence) == output[0, len(request.prompt.tokens) :].tolist()
    assert "cat" in sequence.text


def test_the_shipped_draft_serves_it_and_clears_its_floor(engine, caplog):
    options = resolved(ModelOptions(SMOLVLM2))
    assert options.draft_name == "shipped:smolvlm-256m-instruct"
    assert open_draft(options, engine.target) and "other weights" not in caplog.text
    parts = [held_out("cat.jpg"), "Describe this in detail."]
    stats = answer(engine, make_request(engine.target, parts, 64)).stats
    assert 1 + stats.accepted / stats.steps >= 2
