"""OpenAI's client sends back what it was given, as agents do, on the chat and responses routes."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from integration.support.asking import ANIMAL, chat, error_message, events, expected_text
from tests.support.checkpoints import EOS_IDS, picture
from tests.support.zoo import data_uri

QUESTION = {"role": "user", "content": "?"}
GREEDY = {"model": "tgi", "temperature": 0}


class Animal(pydantic.BaseModel):
    kind: Literal["cat", "owl"]
    wild: bool


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # from the client's own `parsed`
def test_parsed_replies_go_back_into_the_history(server):
    messages, prompt_tokens = [QUESTION], []
    for _ in range(3):
        reply = server.openai.chat.completions.parse(
            messages=messages, response_format=Animal, **GREEDY
        )
        message = reply.choices[0].message
        assert isinstance(message.parsed, Animal)
        prompt_tokens.append(reply.usage.prompt_tokens)
        messages += [message if len(messages) == 1 else message.model_dump(), QUESTION]
    assert prompt_tokens == sorted(set(prompt_tokens))


class Ok(pydantic.BaseModel):
    ok: bool  # short, since two calls and the tool's schema must fit in the tiny context


def test_streamed_tool_calls_go_back_into_the_history(server):
    messages, tool = [QUESTION], openai.pydantic_function_tool(Ok, name="f")
    for _ in range(2):
        with server.openai.chat.completions.stream(
            messages=messages, tools=[tool], tool_choice="required", **GREEDY
        ) as stream:
            message = stream.get_final_completion().choices[0].message
        (call,) = message.tool_calls
        assert isinstance(call.function.parsed_arguments, Ok)
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "ok"}]
    reply = server.openai.chat.completions.create(messages=messages, max_tokens=4, **GREEDY)
    assert reply.usage.completion_tokens > 0


def test_a_response_to_a_picture_is_that_of_transformers_whole_and_streamed(server, zoo):
    image = {"type": "input_image", "image_url": data_uri(picture(1)), "detail": "auto"}
    content = [image, {"type": "input_text", "text": "What?"}]
    options = {"input": [{"role": "user", "content": content}], "max_output_tokens": 24, **GREEDY}
    expected = expected_text(zoo.oracle("gemma3"), [picture(1), "What?"])

    whole = server.openai.responses.create(**options)
    usage = chat(server, [picture(1), "What?"]).usage
    assert (whole.output_text, whole.usage.total_tokens) == (expected, usage.total_tokens)
    assert whole.speculation["accepted"] > 0

    streamed = list(server.openai.responses.create(**options, stream=True))
    deltas = [event.delta for event in streamed if event.type == "response.output_text.delta"]
    assert "".join(deltas) == streamed[-1].response.output_text == expected
    assert streamed[-1].response.usage.input_tokens_details.cached_tokens > 0


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"max_output_tokens": 3, "ignore_eos": True}, "incomplete"),
        ({"logit_bias": {EOS_IDS[0]: 100}}, "completed"),
        (
            {
                "tools": [{"type": "function", "name": "note", "parameters": ANIMAL}],
                "tool_choice": {"type": "function", "name": "note"},
            },
            "completed",
        ),
    ],
    ids=["cut off", "empty", "call"],
)
def test_responses_and_their_events_fit_openais_types(server, fields, status):
    body = {"input": "?", "metadata": {"run": "7"}, **GREEDY, **fields}
    whole = Response.model_validate(server.http.post("/v1/responses", json=body).json())
    assert (whole.status, whole.output[0].status, whole.metadata) == (status, status, {"run": "7"})

    response = server.http.post("/v1/responses", json=body | {"stream": True})
    streamed = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events(response))
    assert [event.sequence_number for event in streamed] == list(range(len(streamed)))
    assert (streamed[0].type, streamed[-1].type) == ("response.created", f"response.{status}")
    assert response.text.count("event: response.") == len(streamed)


def test_a_conversation_of_responses_equals_the_same_chat(server):
    first = server.openai.responses.parse(
        input="?", instructions="Be brief.", text_format=Animal, **GREEDY
    )
    assert isinstance(first.output_parsed, Animal)
    second = server.openai.responses.create(
        input=[QUESTION, *first.output, QUESTION],
        instructions="Be brief.",
        max_output_tokens=9,
        **GREEDY,
    )
    said = {"role": "assistant", "content": first.output_text}
    same = server.openai.chat.completions.create(
        messages=[{"role": "system", "content": "Be brief."}, QUESTION, said, QUESTION],
        max_tokens=9,
        **GREEDY,
    )
    assert second.output_text == same.choices[0].message.content
    assert second.usage.input_tokens == same.usage.prompt_tokens


def test_a_function_call_of_a_response_goes_back_with_its_result(server):
    tool = openai.pydantic_function_tool(Animal, name="note")
    with server.openai.responses.stream(
        input=[QUESTION], tools=[tool], tool_choice="required", **GREEDY
    ) as stream:
        (call,) = stream.get_final_response().output
    assert Animal(**json.loads(call.arguments)) == call.parsed_arguments

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "ok"}
    ours = server.openai.responses.create(
        input=[QUESTION, call, result], max_output_tokens=9, **GREEDY
    )
    function = {"name": "note", "arguments": call.arguments}
    messages = [
        QUESTION,
        {"role": "assistant", "tool_calls": [{"id": call.call_id, "function": function}]},
        {"role": "tool", "tool_call_id": call.call_id, "content": "ok"},
    ]
    same = server.openai.chat.completions.create(messages=messages, max_tokens=9, **GREEDY)
    assert ours.output_text == same.choices[0].message.content
    assert ours.usage.input_tokens == same.usage.prompt_tokens


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"previous_response_id": "resp_1"}, "`previous_response_id` is not supported"),
        ({"background": True}, "`background` is not supported"),
        ({"tools": [{"type": "web_search"}]}, "`tools.0.type`"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"include": ["message.output_text.logprobs"]}, "log-probabilities are not supported"),
        ({"metadata": {"a": "\ud800"}}, "surrogate"),
    ],
)
def test_what_a_stateless_response_cannot_do_is_refused_by_name(server, fields, message):
    response = server.http.post("/v1/responses", content=json.dumps({"input": "?"} | fields))
    assert (response.status_code, message in error_message(response)) == (422, True)
