"""What OpenAI's fields mean on our router."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest

from integration.support.asking import ANIMAL, TOOL, chat, expected_text, inputs, streamed_text
from integration.support.processes import start_attached_tiny_server
from tests.support.checkpoints import chat_parts, picture
from tests.support.zoo import data_uri, openai_messages


@pytest.fixture
def oracle(zoo):
    return zoo.oracle("gemma3")


def test_usage_and_speculation_add_up_in_both_forms(server):
    whole = chat(server, chat_parts(2), logprobs=True)
    counts = whole.speculation
    assert counts["drafted"] >= counts["accepted"] > 0
    assert whole.usage.completion_tokens == 1 + counts["steps"] + counts["accepted"]
    assert 0 < sum(t.drafted for t in whole.choices[0].logprobs.content) <= counts["accepted"]

    chunks = list(chat(server, chat_parts(2), stream=True, stream_options={"include_usage": True}))
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-2].choices[0].finish_reason == whole.choices[0].finish_reason
    assert (chunks[-2].speculation, chunks[-1].usage) == (counts, whole.usage)


def test_concurrent_requests_equal_solo_ones_with_the_draft_on_or_off(server):
    def ask(seed, speculate):
        options = {"temperature": seed % 2, "seed": seed, "extra_body": {"speculate": speculate}}
        reply = chat(server, chat_parts(seed % 3, seed), logprobs=True, **options)
        assert speculate or not reply.speculation["drafted"]
        return [(token.token, token.logprob) for token in reply.choices[0].logprobs.content]

    solo = [ask(seed, 0) for seed in range(12)]
    with ThreadPoolExecutor(12) as clients:
        assert list(clients.map(ask, range(12), [4, 2, 0] * 4)) == solo
    assert server.shard.is_idle()


def test_unseeded_requests_differ_and_openai_penalties_apply(server):
    def text(**options):
        return chat(server, ["a"], **options).choices[0].message.content

    # Two answers that end at once would agree by chance.
    unseeded = {"temperature": 1, "extra_body": {"ignore_eos": True}}
    assert text(**unseeded) != text(**unseeded)
    assert text(frequency_penalty=2) != text() != text(presence_penalty=2)


def test_chat_leaves_the_stop_sequence_out(server):
    options = {"temperature": 1, "seed": 3, "max_tokens": 60}
    text = chat(server, ["a"], **options).choices[0].message.content
    stop = text[10:13]
    choice = chat(server, ["a"], stop=stop, **options).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text.partition(stop)[0], "stop")
    streamed = streamed_text(chat(server, ["a"], stop=[stop], stream=True, **options))
    assert streamed == choice.message.content


def test_each_of_n_choices_has_its_own_seed(server):
    options = {"temperature": 1, "seed": 5}
    single, whole = (
        chat(server, chat_parts(1), **options),
        chat(server, chat_parts(1), n=3, **options),
    )
    texts = [choice.message.content for choice in whole.choices]
    assert (len(set(texts)), texts[0]) == (3, single.choices[0].message.content)
    assert whole.usage.prompt_tokens == single.usage.prompt_tokens
    assert whole.usage.completion_tokens > single.usage.completion_tokens

    with server.openai.chat.completions.stream(
        model="tgi", messages=openai_messages(chat_parts(1)), max_tokens=24, n=3, **options
    ) as stream:
        for _ in stream:
            pass
        assert [c.message.content for c in stream.current_completion_snapshot.choices] == texts


def test_without_a_cap_an_answer_may_fill_the_context(server):
    reply = chat(server, ["a" * 490], max_tokens=openai.omit)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")


def test_markup_in_a_text_part_stays_text(server, oracle):
    parts = [f"![]({data_uri(picture(0, (1, 1)))})"]
    assert chat(server, parts).usage.prompt_tokens == oracle.inputs(parts)["input_ids"].shape[1]


def test_structured_output(server):
    class Animal(pydantic.BaseModel):
        wild: bool

    messages = openai_messages(["?"])
    reply = server.openai.chat.completions.parse(
        model="", messages=messages, response_format=Animal
    )
    assert isinstance(reply.choices[0].message.parsed, Animal)
    assert (
        chat(server, ["?"], response_format={"type": "json_object"}).choices[0].message.content[0]
        == "{"
    )
    assert (
        chat(server, ["?"], response_format={"type": "text"}).choices == chat(server, ["?"]).choices
    )


def test_a_tool_call_whole_streamed_and_cut_off(server):
    options = {"tools": [TOOL], "tool_choice": "required", "max_tokens": 90}
    choice = chat(server, ["?"], **options).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    jsonschema.validate(json.loads(call.function.arguments), ANIMAL)

    messages = openai_messages(["?"])
    with server.openai.chat.completions.stream(
        model="", messages=messages, temperature=0, **options
    ) as stream:
        streamed = stream.get_final_completion().choices[0]
    (same,) = streamed.message.tool_calls
    assert (same.function.name, same.function.arguments) == ("note", call.function.arguments)
    assert (streamed.finish_reason, same.id[:5]) == ("tool_calls", "call_")

    cut = chat(server, ["?"], **options | {"max_tokens": 40}).choices[0]
    assert cut.finish_reason == "length"
    assert call.function.arguments.startswith(cut.message.tool_calls[0].function.arguments)


def test_tools_that_are_optional_or_off_leave_room_for_text(server):
    optional = chat(server, ["?"], tools=[TOOL]).choices[0].message
    assert optional.content and not optional.tool_calls
    assert (
        chat(server, ["?"], tools=[TOOL], tool_choice="none").choices == chat(server, ["?"]).choices
    )


CALL = {"name": "note", "arguments": {"kind": "owl", "wild": True}}


def tool_history(arguments):
    call = {"id": "1", "type": "function", "function": CALL | {"arguments": arguments}}
    return [
        {"role": "user", "content": "Note it."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "done", "tool_call_id": "1"},
    ]


def test_a_template_without_tools_gets_calls_and_results_as_text(server):
    def ask(messages):
        reply = server.openai.chat.completions.create(
            model="", messages=messages, max_tokens=9, seed=1
        )
        return reply.choices, reply.usage

    as_text = ["Note it.", json.dumps(CALL), "The function returned: done"]
    turns = zip(["user", "assistant", "user"], as_text, strict=True)
    assert ask(tool_history(json.dumps(CALL["arguments"]))) == ask(
        [{"role": role, "content": text} for role, text in turns]
    )


def test_a_template_with_tools_gets_them_as_it_would_from_transformers(zoo):
    oracle = zoo.oracle("llama")
    prompt = oracle.tokenizer.apply_chat_template(
        tool_history(CALL["arguments"]), [TOOL], add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    expected = oracle.model.generate(prompt, max_new_tokens=1, do_sample=False)[0, -1:]
    with start_attached_tiny_server(zoo, "llama") as server:
        messages = tool_history(json.dumps(CALL["arguments"]))
        reply = server.openai.chat.completions.create(
            model="", messages=messages, tools=[TOOL], max_tokens=1, temperature=0
        )
        with pytest.raises(openai.UnprocessableEntityError, match="takes text only"):
            chat(server, [picture(0)])
    assert reply.usage.prompt_tokens == prompt.shape[1]
    assert reply.choices[0].message.content == oracle.tokenizer.decode(expected)


def test_completions_stream_echo_and_logprobs(server, oracle):
    prompt = inputs(chat_parts(0))
    options = {"model": "", "prompt": [prompt, "b"], "temperature": 0, "logprobs": 2}
    whole = server.openai.completions.create(**options)
    first = whole.choices[0]
    assert first.text == expected_text(oracle, chat_parts(0), 16) == "".join(first.logprobs.tokens)
    assert first.logprobs.text_offset[0] == len(prompt)
    assert [
        max(top.values()) for top in first.logprobs.top_logprobs
    ] == first.logprobs.token_logprobs
    assert whole.usage.prompt_tokens == oracle.inputs(chat_parts(0))["input_ids"].shape[1] + 2

    chunks = [
        chunk.choices[0] for chunk in server.openai.completions.create(**options, stream=True)
    ]
    for choice in whole.choices:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.text for chunk in own) == choice.text
        assert [
            i for chunk in own for i in chunk.logprobs.text_offset
        ] == choice.logprobs.text_offset

    echoed = server.openai.completions.create(
        model="", prompt="abc", echo=True, logprobs=0, temperature=0
    ).choices[0]
    assert (echoed.text[:3], echoed.logprobs.tokens[:3]) == ("abc", ["a", "b", "c"])
    assert echoed.logprobs.text_offset[:4] == [0, 1, 2, 3]


def test_completions_best_of_keeps_the_likeliest(server):
    options = {"model": "", "prompt": "a", "seed": 1, "logprobs": 0, "max_tokens": 1}
    every = server.openai.completions.create(**options, n=6)
    best = server.openai.completions.create(**options, n=2, best_of=6)
    scores = [p for choice in every.choices for p in choice.logprobs.token_logprobs]
    assert [c.logprobs.token_logprobs[0] for c in best.choices] == sorted(scores, reverse=True)[:2]
    assert best.usage == every.usage
