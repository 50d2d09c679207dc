"""Qwen and Mistral call tools as their templates teach, through the real grammar and routes."""

import asyncio
import json
import shutil

import pytest

from integration.support.held_router import router
from tests.support.driving import make_engine
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.builder import open_target

FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"type": "array"}}}}
ARGUMENTS = '{"a": [1]}'
CALL = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
THOUGHT = "<think>\nHm <b>.\n</think>\n\nWait. "
TOKENS = {"qwen": ["<tool_call>", "<think>", "</think>"], "mistral": ["[TOOL_CALLS]"]}


@pytest.fixture(scope="module")
def targets(zoo, tmp_path_factory):
    """The tiny Llama, with each family's tokens in place of some that it does not use."""
    targets = {}
    for family, names in TOKENS.items():
        folder = shutil.copytree(zoo.folder("llama"), tmp_path_factory.mktemp(family) / "model")
        text = (folder / "tokenizer.json").read_text()
        for old, new in zip(["<image>", "<global-img>", "<row_1_col_1>"], names, strict=False):
            text = text.replace(old, new)
        tokenizer = json.loads(text)
        for token in tokenizer["added_tokens"]:
            token["special"] = token["content"] not in TOKENS["qwen"]  # as they are published
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        with (folder / "chat_template.jinja").open("a") as template:
            template.write(f"{{% if false %}}{' '.join(names)}{{% endif %}}")
        targets[family] = open_target(ModelOptions(str(folder)))
    return targets


def ask(target, monkeypatch, wanted, choice):
    """The model prefers the tokens of `wanted`, and then EOS. Asks each route."""
    script = []

    def planted(logits):
        logits[:, script.pop(0) if script else min(target.eos_token_ids)] += 100
        return logits

    async def post(client, path, **body):
        script[:] = target.tokenizer.encode(wanted, add_special_tokens=False)
        reply = await client.post(path, json={"temperature": 0, "tool_choice": choice, **body})
        assert reply.status_code == 200, reply.text
        if not body.get("stream"):
            return reply.json()
        lines = reply.text.splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    async def run():
        tools = [{"type": "function", "function": FUNCTION}]
        chat = {"messages": [{"role": "user", "content": "?"}], "tools": tools, "max_tokens": 120}
        response = {"input": "?", "tools": [{"type": "function", **FUNCTION}], "stream": True}
        async with router(make_engine(target)) as (client, *_):
            return (
                await post(client, "/v1/chat/completions", **chat),
                await post(client, "/v1/chat/completions", **chat, stream=True),
                await post(client, "/v1/responses", **response, max_output_tokens=120),
            )

    monkeypatch.setattr(target.decoder, "capped", planted)
    return asyncio.run(run())


@pytest.mark.parametrize(
    ("family", "choice", "wanted", "content", "is_call"),
    [
        ("qwen", "auto", f"{THOUGHT}<tool_call>\n{CALL}\n", THOUGHT, True),
        ("qwen", "required", f"<tool_call>\n{CALL}\n", "", True),
        ("qwen", "auto", THOUGHT + CALL + "<tool", THOUGHT + CALL + "<tool", False),
        ("mistral", "auto", f"[TOOL_CALLS] [{CALL}]", "", True),
        ("mistral", "auto", ' [{"b": 2}]', ' [{"b": 2}]', False),
    ],
)
def test_a_call_in_the_models_own_format(
    targets, monkeypatch, family, choice, wanted, content, is_call
):
    whole, chunks, events = ask(targets[family], monkeypatch, wanted, choice)
    expected = (content, ARGUMENTS if is_call else "")
    assert whole["choices"][0]["finish_reason"] == ("tool_calls" if is_call else "stop")
    for messages in ([whole["choices"][0]["message"]], [c["choices"][0]["delta"] for c in chunks]):
        calls = [call["function"] for each in messages for call in each.get("tool_calls", [])]
        text = "".join(each.get("content") or "" for each in messages)
        assert (text, "".join(call["arguments"] for call in calls)) == expected

    output = events[-1]["response"]["output"]
    said = [item.get("arguments") or item["content"][0]["text"] for item in output]
    assert said == [part for part in expected if part]
    for index, item in enumerate(output):
        own = [event for event in events if event.get("item_id") == item["id"]]
        assert {event["output_index"] for event in own} == {index}
        assert "".join(event.get("delta", "") for event in own) == said[index]
