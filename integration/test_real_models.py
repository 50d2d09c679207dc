"""Published weights against transformers, and the shipped draft on its held-out requests."""

import json
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch
import transformers
from huggingface_hub import InferenceClient
from PIL import Image

from integration.support.asking import ANIMAL, chat
from integration.support.processes import run_command, start_attached_server, start_server
from integration.support.tgi import needs_tgi, start_launcher
from tests.support.driving import answer, assert_same_answer, make_request
from tests.support.zoo import data_uri, openai_messages
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.core.shipped import DEFAULT_MODEL_ID, HELD_OUT_REQUESTS, shipped_draft
from tgi_eagle.engine.builder import load_engine, open_target, resolved
from tgi_eagle.inputs.dataset.rows import read_rows
from tgi_eagle.loading.checkpoint import SETTINGS_FILES, WEIGHT_FILES, Checkpoint

CAT = HELD_OUT_REQUESTS.with_name("cat.jpg")
DESCRIBE = "Describe this in detail."
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def processor():
    return transformers.AutoProcessor.from_pretrained(DEFAULT_MODEL_ID, backend="pil")


@pytest.fixture(scope="module")
def model():
    kind = transformers.AutoModelForImageTextToText
    return kind.from_pretrained(DEFAULT_MODEL_ID, dtype=torch.float32)


@pytest.fixture(scope="module")
def engine():
    return load_engine(ModelOptions(DEFAULT_MODEL_ID, max_image_edge=512, speculate=7))


def processed(processor, question, images, **options):
    content = [{"type": "image"}] * len(images) + [{"type": "text", "text": question}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    pictures = [Image.open(path) for path in images] or None
    return processor(text=text, images=pictures, return_tensors="pt", **options)


class Greedy(NamedTuple):
    prompt: list[int]
    answer: list[int]


def greedy(model, inputs, tokens):
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0].tolist()
    length = inputs["input_ids"].shape[1]
    return Greedy(output[:length], output[length:])


def greedy_text(model, tokenizer, inputs, tokens):
    return tokenizer.decode(greedy(model, inputs, tokens).answer, skip_special_tokens=True)


@pytest.fixture(scope="module")
def about_the_cat(processor, model):
    return greedy(model, processed(processor, DESCRIBE, [CAT], size={"longest_edge": 512}), 64)


@needs_tgi
def test_smolvlm_behind_tgi_says_what_transformers_says(processor, model):
    folder = Checkpoint.locate(DEFAULT_MODEL_ID, None, SETTINGS_FILES + WEIGHT_FILES).folder
    draft = shipped_draft(DEFAULT_MODEL_ID)
    with start_launcher(folder, draft, TGI_EAGLE_MAX_IMAGE_EDGE=512) as server:
        reply = chat(server, ["Why is the sky blue?"], max_tokens=64).choices[0].message
        inputs = processed(processor, "Why is the sky blue?", [])
        assert reply.content == greedy_text(model, processor, inputs, 64)

        # On its chat route, TGI would put a space before the picture.
        turn = f"![]({data_uri(CAT.read_bytes())})Describe this in detail."
        prompt = f"<|im_start|>User:{turn}<end_of_utterance>\nAssistant:"
        text = InferenceClient(server.url).text_generation(
            prompt, max_new_tokens=64, return_full_text=False
        )
        inputs = processed(processor, "Describe this in detail.", [CAT], size={"longest_edge": 512})
        assert text == greedy_text(model, processor, inputs, 64)
        assert chat(server, [CAT.read_bytes(), "What animal is this?"]).choices[0].message.content
        for prompt in ("text", "image"):
            assert server.shard.metric("tgi_eagle_depth_accepted_total", prompt=prompt) > 5


def test_the_default_server_says_what_transformers_says(processor, model, about_the_cat):
    sky = "Why is the sky blue?"
    cases = [
        ([CAT.read_bytes(), DESCRIBE], about_the_cat),
        ([sky], greedy(model, processed(processor, sky, []), 64)),
    ]
    with start_server() as server:
        for parts, expected in cases:
            reply = server.openai.chat.completions.create(
                model="tgi", messages=openai_messages(parts), max_tokens=64, temperature=0
            )
            text = processor.decode(expected.answer, skip_special_tokens=True)
            assert reply.choices[0].message.content == text
            assert reply.usage.prompt_tokens == len(expected.prompt)
            assert reply.speculation["accepted"] > 0

        form = {"type": "json_schema", "json_schema": {"name": "animal", "schema": ANIMAL}}
        reply = chat(server, [CAT.read_bytes(), "What is it? Use JSON."], response_format=form)
        assert json.loads(reply.choices[0].message.content)["kind"] == "cat"
        assert server.metric("tgi_eagle_tower_calls_total") == 1


def test_smolvlm_on_three_ranks_says_what_transformers_says(processor, about_the_cat):
    flags = ("--max-image-edge", 512, "--speculate", 4)
    with start_attached_server(DEFAULT_MODEL_ID, *flags, ranks=3) as server:
        reply = chat(server, [CAT.read_bytes(), DESCRIBE], max_tokens=32)
    expected = processor.decode(about_the_cat.answer[:32], skip_special_tokens=True)
    assert reply.choices[0].message.content == expected
    assert reply.speculation["accepted"] > 5


def test_verify_passes_the_default_model_and_finds_a_planted_aux_offset():
    planted = ("--draft-override", "aux_boundaries=3,16,28", "--readings")
    result = run_command("verify", "--limit", 3, "--max-new-tokens", 128, *planted)
    assert (result.returncode, "3 identical" in result.stdout) == (0, True), result.stderr
    assert "Use: --draft-override aux_boundaries=2,15,27\n" in result.stdout


@pytest.mark.skipif(not find_spec("llama_cpp"), reason="needs the bench extra")
def test_llama_cpp_is_timed_on_the_same_answer(tmp_path):
    flags = ("--limit", 1, "--max-new-tokens", 16, "--llama-cpp", "f16", "--out", tmp_path)
    result = run_command("bench", *flags)
    assert result.returncode == 0, result.stderr
    results = json.loads((tmp_path / "bench.json").read_text())["cases"][0]["results"]
    theirs, ours = (results[name]["answers"][0]["text"] for name in ("llama.cpp f16", "plain"))
    assert theirs.strip() == ours.strip() != ""


def test_a_named_smolvlm_tiles_pictures_as_its_processor_does(processor):
    target = open_target(resolved(ModelOptions(DEFAULT_MODEL_ID)))
    prompt = make_request(target, [CAT.read_bytes(), "What?"]).prompt
    assert prompt.tokens == processed(processor, "What?", [CAT])["input_ids"][0].tolist()
    assert len(prompt.images[0].positions) == 13 * 64


def test_smollm2_drafts_for_itself_and_says_what_transformers_says():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    question = "Explain how a bicycle stays upright."
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    engine = load_engine(ModelOptions(SMOLLM2, draft="self", tree="[[0],[0,0],[0,0,0]]"))
    sequence = answer(engine, make_request(engine.target, [question], 64, ignore_eos=False))
    assert sequence.text == greedy_text(model, tokenizer, inputs, 64)
    assert 1 + sequence.stats.accepted / sequence.stats.steps >= 2.6


@pytest.mark.parametrize(
    ("sampling", "floor"), [({}, 2.1), ({"temperature": 0.8}, 1.8)], ids=["greedy", "sampled"]
)
def test_the_shipped_draft_changes_no_bit_and_clears_its_floor(engine, sampling, floor):
    steps = accepted = 0
    for row in read_rows(HELD_OUT_REQUESTS)[:4]:
        parts = [part if isinstance(part, str) else part.read() for part in row.messages[0].parts]
        request = make_request(engine.target, parts, 96, ignore_eos=False, sampling=sampling)
        drafted = answer(engine, request)
        assert_same_answer(drafted, answer(engine, replace(request, speculate=0)))
        steps, accepted = steps + drafted.stats.steps, accepted + drafted.stats.accepted
    assert 1 + accepted / steps >= floor


def test_the_shipped_weights_stay_small():
    assert (shipped_draft(DEFAULT_MODEL_ID) / "model.safetensors").stat().st_size <= 25e6
