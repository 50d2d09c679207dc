"""Three real clients and four families, through our router and through TGI's."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
import text_generation
import torch
import transformers
from huggingface_hub import InferenceClient
from text_generation.types import Grammar

from integration.support.asking import ANIMAL, TOOL, chat, expected_text, inputs, streamed_text
from integration.support.processes import start_attached_tiny_server, wait_until
from integration.support.tgi import needs_tgi, start_launcher
from tests.support.checkpoints import FAMILIES, VISION_FAMILIES, chat_parts
from tests.support.zoo import openai_messages

# The text_generation client still calls pydantic's old methods.
pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module", params=["ours", pytest.param("tgi", marks=needs_tgi)])
def server(request, zoo, family):
    exact = ("--dtype", "bfloat16")  # float32 products, since log-probabilities are compared
    if request.param == "tgi":
        starting = start_launcher(zoo.folder_for_tgi(family), zoo.trained_draft(family), *exact)
    else:
        starting = start_attached_tiny_server(zoo, family, shard_flags=exact)
    with starting as server:
        yield server
        shard, process = server.shard, server.shard_process
        wait_until(shard.is_idle)
        server.process.terminate()
        assert server.process.wait(60) == 0
        if server.attached:
            shard.process.terminate()
            assert shard.process.wait(60) == 0
        assert not (process.is_running() or shard.path.exists())


@pytest.fixture
def oracle(zoo, family):
    return zoo.oracle(family)


@pytest.fixture
def parts(family):
    return chat_parts(2 if family in VISION_FAMILIES else 0)


@pytest.fixture
def tgi_client(server):
    return text_generation.Client(server.url, timeout=120)


def test_openai_chat_whole_and_streamed(server, oracle, parts, family):
    whole = chat(server, parts)
    assert whole.choices[0].message.content == expected_text(oracle, parts)
    chunks = list(chat(server, parts, stream=True, stream_options={"include_usage": True}))
    assert streamed_text(chunks) == whole.choices[0].message.content
    assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens
    if server.is_ours:  # TGI's router miscounts images
        assert whole.usage.prompt_tokens == oracle.inputs(parts)["input_ids"].shape[1]
    prompt = "image" if family in VISION_FAMILIES else "text"
    assert server.shard.metric("tgi_eagle_depth_accepted_total", prompt=prompt, depth="1") > 0


def test_openai_completions_and_models(server, oracle):
    prompts = [chat_parts(0, seed) for seed in range(2)]
    reply = server.openai.completions.create(
        model="tgi", prompt=[*map(inputs, prompts)], max_tokens=24, temperature=0
    )
    texts = [choice.text for choice in sorted(reply.choices, key=lambda choice: choice.index)]
    assert texts == [expected_text(oracle, prompt) for prompt in prompts]
    assert [model.id for model in server.openai.models.list()] == [reply.model]


def test_openai_tools(server, parts):
    named = {"type": "function", "function": {"name": "note"}}
    for seed in range(20):
        try:
            options = {"max_tokens": 120, "temperature": 5, "seed": seed}
            reply = chat(server, parts, tools=[TOOL], tool_choice=named, **options)
            break
        except openai.UnprocessableEntityError as error:
            # TGI's grammar for a call allows `{}`, which its own parser then refuses.
            assert not server.is_ours and "missing field `function`" in error.response.text
    (call,) = reply.choices[0].message.tool_calls
    assert call.function.name == "note"
    jsonschema.validate(json.loads(call.function.arguments), ANIMAL)


def test_concurrent_seeded_requests_equal_solo_ones(server, family):
    def ask(seed):
        parts = chat_parts(seed % 2 if family in VISION_FAMILIES else 0, seed)
        return chat(server, parts, temperature=0.9, seed=seed).choices[0].message.content

    solo = [*map(ask, range(8))]
    with ThreadPoolExecutor(8) as clients:
        assert [*clients.map(ask, range(8))] == solo
    assert len(set(solo)) > 4


def test_inference_client_text_generation(server, oracle, parts):
    client, prompt = InferenceClient(server.url), inputs(parts)
    options = {"max_new_tokens": 24, "details": True, "return_full_text": False}
    whole = client.text_generation(prompt, **options)
    assert [token.id for token in whole.details.tokens] == oracle.greedy(parts, 24)
    streamed = list(client.text_generation(prompt, stream=True, **options))
    assert [{**event.token} for event in streamed] == [{**token} for token in whole.details.tokens]
    assert streamed[-1].generated_text == whole.generated_text == expected_text(oracle, parts)

    grammar = {"type": "json", "value": ANIMAL}
    text = client.text_generation(
        prompt, max_new_tokens=80, grammar=grammar, return_full_text=False
    )
    jsonschema.validate(json.loads(text), ANIMAL)


def test_inference_client_chat(server, oracle, parts):
    client = InferenceClient(base_url=server.url)
    options = {"messages": openai_messages(parts), "max_tokens": 24, "temperature": 0}
    whole = client.chat_completion(**options, logprobs=True, top_logprobs=2).choices[0]
    assert whole.message.content == expected_text(oracle, parts)
    assert {len(entry.top_logprobs) for entry in whole.logprobs.content} == {2}
    assert streamed_text(client.chat_completion(**options, stream=True)) == whole.message.content


def test_text_generation_prefill_logprobs(tgi_client, oracle, parts):
    details = tgi_client.generate(inputs(parts), decoder_input_details=True).details
    tokens = oracle.inputs(parts)["input_ids"][0]
    logprobs = oracle.run(parts, []).logits.log_softmax(1)[
        torch.arange(len(tokens) - 1), tokens[1:]
    ]
    first, *rest = details.prefill
    assert ([token.id for token in details.prefill], first.logprob) == (tokens.tolist(), None)
    assert [token.logprob for token in rest] == pytest.approx(logprobs.tolist(), abs=1e-3)


def test_text_generation_watermark_regex_and_stream(tgi_client, oracle, parts):
    config = transformers.WatermarkingConfig(greenlist_ratio=0.5, bias=2.0)
    marked = tgi_client.generate_stream(inputs(parts), max_new_tokens=24, watermark=True)
    assert [e.token.id for e in marked] == oracle.greedy(parts, 24, watermarking_config=config)
    grammar = Grammar(type="regex", value=r"[0-9]{3}-[a-f]{4}")
    assert re.fullmatch(grammar.value, tgi_client.generate("a", grammar=grammar).generated_text)


def test_text_generation_truncate_and_best_of(tgi_client):
    short = tgi_client.generate("klmno", decoder_input_details=True)
    assert tgi_client.generate("abcdefklmno", truncate=6, decoder_input_details=True) == short

    details = tgi_client.generate("a", do_sample=True, best_of=2).details
    (other,) = details.best_of_sequences
    best, second = (sum(t.logprob for t in d.tokens) / len(d.tokens) for d in (details, other))
    assert best >= second
    again = tgi_client.generate("a", do_sample=True, seed=other.seed)
    assert again.generated_text == other.generated_text


def test_a_bad_grammar_ends_alone(server, tgi_client, oracle, parts):
    stream = chat(server, parts, stream=True)
    bad = Grammar(type="regex", value="(")
    if server.is_ours:
        with pytest.raises(text_generation.errors.ValidationError, match="grammar"):
            tgi_client.generate("a", grammar=bad)
    else:  # the protocol has no error for one request
        reply = tgi_client.generate("a", grammar=bad)
        assert (reply.generated_text, reply.details.finish_reason) == ("", "eos_token")
        wait_until(lambda: "the grammar cannot be used" in server.log.read_text())
    assert streamed_text(stream) == expected_text(oracle, parts)


def test_too_long_a_prompt_is_refused(server):
    with pytest.raises(openai.UnprocessableEntityError) as refusal:
        chat(server, ["a" * 9000])
    assert "tokens" in refusal.value.response.text


def test_a_stream_that_is_closed_frees_its_pages(server, tgi_client):
    grammar = {"type": "regex", "value": "[a-z]{2000}"}
    body = {"inputs": "a", "parameters": {"max_new_tokens": 500, "grammar": grammar}}
    with server.http.stream("POST", "/generate_stream", json=body) as response:
        assert next(response.iter_lines()).startswith("data:")
    wait_until(server.shard.is_idle)
    assert tgi_client.generate("a").details.generated_tokens > 0


def test_a_draft_trained_here_clears_its_floor_through_the_shard(server, family):
    def total(name):
        prompt = "image" if family in VISION_FAMILIES else "text"
        return server.shard.metric(f"tgi_eagle_{name}", prompt=prompt)

    accepted, steps = total("depth_accepted_total"), total("tree_nodes_count")
    for seed in range(6):
        chat(server, chat_parts(int(family in VISION_FAMILIES), seed), max_tokens=32)
    accepted, steps = total("depth_accepted_total") - accepted, total("tree_nodes_count") - steps
    assert 1 + accepted / steps > 1.5
