"""Requests, and the answers that transformers would give."""

import json

from tests.support.driving import make_engine
from tests.support.zoo import data_uri, openai_messages
from tgi_eagle.api import Model

ANIMAL = {
    "type": "object",
    "properties": {"kind": {"enum": ["cat", "owl"]}, "wild": {"type": "boolean"}},
    "required": ["kind", "wild"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "note", "description": "", "parameters": ANIMAL}}


def chat(server, parts, **options):
    options = {"max_tokens": 24, "temperature": 0} | options
    return server.openai.chat.completions.create(
        model="tgi", messages=openai_messages(parts), **options
    )


def inputs(parts):
    """For TGI's routes: the prompt that the tiny models' template makes of one user turn."""
    turn = "".join(part if isinstance(part, str) else f"![]({data_uri(part)})" for part in parts)
    return f"user:\n{turn}<end_of_turn>model:"


def chat_body(content="a", **fields):
    return {"messages": [{"role": "user", "content": content}], **fields}


def image_parts(*urls):
    return [{"type": "image_url", "image_url": {"url": url}} for url in urls]


def error_message(response):
    error = response.json()["error"]
    return error["message"] if response.url.path.startswith("/v1/") else error


def streamed_text(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def events(response):
    lines = [line.removeprefix("data:") for line in response.iter_lines()]
    return [json.loads(line) for line in lines if line.endswith("}")]


def answer_about_video(target, video, question, **sampling):
    """The Python API's, which the tests of the models hold to transformers'."""
    parts = [{"type": "video", "video": video, **sampling}, question]
    return Model(make_engine(target)).generate(parts, max_new_tokens=24).text


def expected_text(oracle, parts, tokens=24, **options):
    return oracle.tokenizer.decode(
        oracle.greedy(parts, tokens, **options), skip_special_tokens=True
    )
