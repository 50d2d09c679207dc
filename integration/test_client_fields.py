"""The fields that vLLM's clients, benchmarks and harnesses send, with the draft at work."""

import json
import shutil

import openai
import pytest
import torch

from integration.support.asking import chat, chat_body, events, expected_text, streamed_text
from integration.support.processes import start_server
from tests.support.checkpoints import EOS_IDS, TOKEN, chat_parts, edit_json, picture
from tests.support.zoo import data_uri

EOS = TOKEN["<eos>"]
TEMPLATE = (
    "<bos>{{ mood | default('') }}{{ reasoning_effort | default('') }}"
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}<end_of_turn>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture
def oracle(zoo):
    return zoo.oracle("gemma3")


def answer(server, parts=("a",), **fields):
    reply = chat(server, parts, extra_body=fields)
    return reply.choices[0].message.content, reply.usage.completion_tokens


def complete(server, **fields):
    response = server.http.post("/v1/completions", json={"temperature": 0} | fields)
    assert response.status_code == 200, response.text
    return response.json()


def test_bias_min_tokens_and_ignore_eos_decide_the_length(server, oracle):
    ends_at_once = {"logit_bias": {str(EOS): 1e9}}
    assert answer(server, **ends_at_once) == ("", 1)
    assert answer(server, **ends_at_once, ignore_eos=True) == ("", 24)
    theirs = {"sequence_bias": {(EOS,): 100.0}, "min_new_tokens": 12}
    reply = chat(server, chat_parts(1), extra_body=ends_at_once | {"min_tokens": 12})
    assert reply.choices[0].message.content == expected_text(oracle, chat_parts(1), **theirs)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (13, "stop")
    assert reply.speculation["accepted"] > 0


def test_min_tokens_yields_to_a_grammar_that_is_done(server):
    assert answer(server, min_tokens=9, response_format={"type": "regex", "value": "ab"})[0] == "ab"


def test_a_stop_token_ends_the_answer_and_stays_out_of_it(server, oracle):
    tokens = oracle.greedy(chat_parts(1), 24, repetition_penalty=2.0)
    stop = [token for token in dict.fromkeys(tokens) if token not in EOS_IDS][5]
    kept = tokens[: tokens.index(stop)]
    assert answer(server, chat_parts(1), stop_token_ids=[stop], repetition_penalty=2) == (
        oracle.tokenizer.decode(kept, skip_special_tokens=True),
        len(kept) + 1,
    )


def test_a_stop_sequence_within_min_tokens_stays_in_the_text(server):
    fields = {"logit_bias": {str(TOKEN["x"]): 100}, "stop": "xx", "min_tokens": 4}
    assert answer(server, **fields) == ("xxx", 5)
    assert streamed_text(chat(server, ["a"], stream=True, extra_body=fields)) == "xxx"


def test_special_tokens_are_kept_on_request(server):
    fields = {"logit_bias": {str(TOKEN["<global-img>"]): 100}, "max_tokens": 2}
    assert answer(server, **fields) == ("", 2)
    assert answer(server, **fields, skip_special_tokens=False) == ("<global-img>" * 2, 2)


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"min_p": 1}, {"top_p": 0}], ids=str)
def test_the_narrowest_sampling_is_greedy(server, oracle, narrowing):
    greedy = expected_text(oracle, ["a"])
    assert answer(server, temperature=5, seed=1, **narrowing)[0] == greedy
    assert answer(server, temperature=5, seed=1, top_k=-1)[0] != greedy


def test_every_chunk_can_carry_its_usage(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = chat_body(stream=True, stream_options=options, max_tokens=9, ignore_eos=True)
    usages = [each["usage"] for each in events(server.http.post("/v1/chat/completions", json=body))]
    counts = [usage["completion_tokens"] for usage in usages]
    assert (counts[0], counts[-2:], sorted(counts)) == (1, [9, 9], counts)
    assert {usage["prompt_tokens"] for usage in usages} == {chat(server, ["a"]).usage.prompt_tokens}


def test_token_ids_are_the_whole_prompt(server, oracle):
    ids = oracle.inputs(["abc"])["input_ids"][0].tolist()
    for prompt, choices in ((ids, 1), ([ids, ids], 2)):
        reply = complete(server, prompt=prompt, max_tokens=24)
        assert [c["text"] for c in reply["choices"]] == [expected_text(oracle, ["abc"])] * choices
        assert reply["usage"]["prompt_tokens"] == len(ids) * choices


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("form", ["ids", "text"])
def test_echo_scores_each_token_of_the_prompt_as_transformers_does(
    server, oracle, form, max_tokens
):
    text = "Straße<end_of_turn>in"
    ids = oracle.tokenizer.encode(text)
    with torch.no_grad():
        theirs = oracle.model(torch.tensor([ids])).logits[0].log_softmax(1)
    fields = {"prompt": ids if form == "ids" else text, "echo": True, "logprobs": 2}
    reply = complete(server, **fields, max_tokens=max_tokens)
    (choice,) = reply["choices"]
    scores, tops = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]

    assert choice["text"].startswith("<bos>" + text if form == "ids" else text)
    assert (reply["usage"]["completion_tokens"], choice["finish_reason"]) == (max_tokens, "length")
    assert (len(scores), scores[0], tops[0]) == (len(ids) + max_tokens, None, None)
    expected = theirs[range(len(ids) - 1), ids[1:]].tolist()
    assert scores[1 : len(ids)] == pytest.approx(expected, abs=1e-3)
    best = theirs.amax(1)[: len(scores) - 1].tolist()
    assert [max(top.values()) for top in tops[1:]] == pytest.approx(best, abs=1e-3)
    assert choice["text"][choice["logprobs"]["text_offset"][1]] == "S"

    body = fields | {"max_tokens": max_tokens, "temperature": 0, "stream": True}
    assert events(server.http.post("/v1/completions", json=body))[0]["choices"] == [choice]


def test_a_whole_number_may_be_written_with_a_point(server):
    assert answer(server, max_tokens=3.0, ignore_eos=True)[1] == 3


def test_options_of_megabytes_reach_the_shard(server):
    many = {"stop_token_ids": [TOKEN["the"]] * 490_000, "max_tokens": 2, "n": 8}
    assert len(complete(server, prompt="a", **many)["choices"]) == 8


def test_a_chat_may_ask_for_no_tokens(server):
    reply = chat(server, ["a"], max_tokens=0)
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("", 0)
    assert reply.usage.prompt_tokens == chat(server, ["a"]).usage.prompt_tokens


def test_fields_that_ask_for_nothing_change_nothing_and_are_logged_once(server):
    idle = {"store": False, "metadata": {"a": "b"}, "logit_bias": {}, "stop": "", "suffix": ""}
    idle |= {"use_beam_search": False, "length_penalty": 1.0, "stream_options": {}}
    idle |= {"never\nheard of": "secret", "modalities": ["text"], "bad_words": []}
    for _ in range(2):
        assert answer(server, **idle) == answer(server)
    assert answer(server, response_format={}, tool_choice="", logit_bias=[]) == answer(server)
    assert complete(server, prompt="a", logprobs=False)["choices"][0]["logprobs"] is None
    log = server.log.read_text()
    assert (log.count(json.dumps("never\nheard of")), "secret" in log) == (1, False)


def test_an_image_may_be_a_bare_or_wrapped_url_or_have_any_detail(server):
    url = data_uri(picture(0))
    head, _, digits = data_uri(picture(0) + bytes(300_001)).partition(",")
    lines = "\n".join(digits[start : start + 76] for start in range(0, len(digits), 76))
    wrapped = f"{head},{lines}\n"  # as the base64 command writes it
    for source in (url, wrapped, {"url": url, "detail": "low"}):
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": source}]}]
        assert answer(server, messages=messages) == answer(server, [picture(0)])


@pytest.fixture(scope="module")
def named(zoo, tmp_path_factory):
    """A Llama under other names, with sampling defaults and a template that has variables."""
    folder = shutil.copytree(zoo.folder("llama"), tmp_path_factory.mktemp("named") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    edit_json(folder / "generation_config.json", do_sample=True, top_k=1, repetition_penalty=1.6)
    flags = ("--served-model-name", "org/big", "--served-model-name", "alias")
    flags += ("--generation-config", "auto", "--log-level", "INFO")
    with start_server("--model-id", folder, *flags) as server:
        yield server


BEGUN = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "One, two,"}]


@pytest.mark.parametrize(
    ("fields", "theirs"),
    [
        ({}, {"continue_final_message": True}),
        ({"continue_final_message": True}, {"continue_final_message": True}),
        ({"continue_final_message": False}, {"add_generation_prompt": True}),
        ({"add_generation_prompt": True}, {"add_generation_prompt": True}),
        ({"add_generation_prompt": False}, {}),
        (
            {"chat_template_kwargs": {"mood": "calm"}, "reasoning_effort": "low"},
            {"continue_final_message": True, "mood": "calm", "reasoning_effort": "low"},
        ),
    ],
    ids=str,
)
def test_a_chat_ends_as_transformers_would_end_it(named, zoo, fields, theirs):
    oracle = zoo.oracle("llama")
    prompt = oracle.tokenizer.apply_chat_template(
        BEGUN, chat_template=TEMPLATE, return_tensors="pt", **theirs
    )["input_ids"]
    # The request sets no sampling field, so the checkpoint's defaults apply.
    tokens = oracle.model.generate(prompt, max_new_tokens=12, repetition_penalty=1.6)
    reply = named.openai.chat.completions.create(
        model="", messages=BEGUN, max_tokens=12, extra_body=fields
    )
    assert reply.usage.prompt_tokens == prompt.shape[1]
    assert reply.choices[0].message.content == oracle.tokenizer.decode(
        tokens[0, prompt.shape[1] :], skip_special_tokens=True
    )


def test_a_format_holds_for_a_whole_new_turn(named):
    def prompt_tokens(**fields):
        return chat(named, ["a"], extra_body={"messages": BEGUN, **fields}).usage.prompt_tokens

    with_format = prompt_tokens(response_format={"type": "json_object"})
    assert with_format == prompt_tokens(continue_final_message=False) != prompt_tokens()


def test_a_request_outranks_the_checkpoints_defaults(named):
    def text(**fields):
        return complete(named, prompt="a", temperature=None, **fields)["choices"][0]["text"]

    assert text(seed=1) == text(seed=2) != text(seed=2, repetition_penalty=1)
    assert text(seed=1, top_k=0) != text(seed=2, top_k=0)


def test_the_model_goes_by_its_served_names(named, server):
    assert [model.id for model in named.openai.models.list()] == ["org/big", "alias"]
    assert named.openai.models.retrieve("org/big").id == "org/big"
    with pytest.raises(openai.NotFoundError, match="served: org/big, alias"):
        named.openai.models.retrieve("other")
    replies = [complete(named, prompt="a", model=name) for name in ("alias", "tgi")]
    assert [reply["model"] for reply in replies] == ["alias", "org/big"]
    (model,) = server.openai.models.list()
    assert server.openai.models.retrieve(model.id) == model


def test_the_operator_is_told_which_draft_is_at_work(named, server, zoo):
    assert named.http.get("/info").json()["draft"] == "lookup"
    assert "lookup is at work" in named.log.read_text()
    assert server.http.get("/info").json()["draft"] == str(zoo.trained_draft("gemma3"))
