"""Chats as clients send them, and templates as people save them."""

import shutil

import pytest

from tests.support.checkpoints import picture
from tgi_eagle.core.errors import RequestError, SetupError, TemplateError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.builder import open_target
from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.chat_template import ChatTemplate
from tgi_eagle.verify.baseline import Baseline

# Gemma 3's habits: one part of a system message, trimmed parts, and roles that must alternate.
STRICT = """\
{% for m in messages %}
{% if not loop.first and m.role == loop.previtem.role %}
{{ raise_exception('alternate') }}{% endif %}
[{{ m.role }}]{% for p in (m.content[:1] if m.role == 'system' else m.content) %}
{{ p.text | trim if p.type == 'text' else '<image>' }}{% endfor %}
{% for call in m.tool_calls or [] %}({{ call.id }}){% endfor %}.{% endfor %}
{% if add_generation_prompt %}[assistant]{{ opening }}{% endif %}"""


@pytest.fixture
def strict(zoo):
    return ChatTemplate(zoo.target("idefics3").tokenizer, STRICT, "<image>")


@pytest.fixture
def with_template(zoo, tmp_path):
    def load(source, family="idefics3"):
        folder = shutil.copytree(zoo.folder(family), tmp_path / "model")
        (folder / "chat_template.jinja").write_bytes(source.encode())
        return open_target(ModelOptions(str(folder)))

    return load


def test_a_final_message_is_continued(strict):
    chat = [Message("user", [b"cat", "Count."]), Message("assistant", ["One,"])]
    start = ["[user]", b"cat"]
    assert strict.render(chat, continue_final_message=True) == [*start, "Count..[assistant]One,"]
    assert strict.render(chat) == [*start, "Count..[assistant]One,.[assistant]"]
    chat[-1] = Message("assistant", [])
    assert strict.render(chat, continue_final_message=True) == [*start, "Count..[assistant]"]


def test_a_message_that_cannot_be_continued_is_not_quoted(zoo):
    template = ChatTemplate(zoo.target("llama").tokenizer, "{{ messages[0].content }}", None)
    chat = [Message("user", ["secret"]), Message("assistant", ["secret too"])]
    with pytest.raises(TemplateError, match="continue_final_message") as refusal:
        template.render(chat, continue_final_message=True)
    assert "secret" not in str(refusal.value)


def test_variables_reach_the_template_and_place_no_image(strict):
    rendered = strict.render([Message("user", [b"cat"])], variables={"opening": "<image>"})
    assert rendered == ["[user]", b"cat", ".[assistant]<image>"]


@pytest.mark.parametrize(
    "name",
    ["chat_template", "tokenize", "messages", "conversations", "tools", "add_generation_prompt"],
)
def test_a_variable_cannot_steer_transformers(strict, name):
    with pytest.raises(RequestError, match=f"cannot set `{name}`"):
        strict.render([Message("user", ["a"])], variables={name: "{{ 1 }}"})


def test_a_system_messages_parts_are_joined(strict):
    chat = [Message("system", ["Be kind.", " Rhyme."]), Message("user", ["a"])]
    assert strict.render(chat) == ["[system]Be kind. Rhyme..[user]a.[assistant]"]


def test_neighbours_are_merged_only_if_the_template_refuses_them(zoo, strict):
    chat = [
        *(Message("system", [text]) for text in "ab"),
        Message("user", ["c"]),
        Message("user", ["d", b"cat"]),
        *(Message("assistant", [], {"tool_calls": [{"id": number}]}) for number in (1, 2)),
    ]
    assert strict.render(chat) == [
        "[system]a\n\nb.[user]c\n\nd",
        b"cat",
        ".[assistant](1)(2).[assistant]",
    ]
    assert zoo.target("idefics3").input_processor.template.render(chat)[0].count("user:") == 2
    with pytest.raises(TemplateError, match="alternate"):
        strict.render([Message("tool", ["1"]), Message("tool", ["2"])])


def test_call_ids_are_shortened_only_if_the_template_refuses_them(zoo):
    lenient = (
        "{% for m in messages[1:] %}{% set id = m.tool_call_id or m.tool_calls[0].id %}"
        "{{ id }} {% endfor %}"
    )
    check = "{% if id | length != 9 %}{{ raise_exception('length 9') }}{% endif %}"
    mistral = lenient.replace("{{ id }}", check + "{{ id }}")
    ids = ["call_" + "0" * 24, "1", "abcdefghi"]
    chat = [Message("user", ["a"])]
    for each in ids:
        chat.append(Message("assistant", [], {"tool_calls": [{"id": each}]}))
        chat.append(Message("tool", ["b"], {"tool_call_id": each}))

    def rendered_ids(source):
        return ChatTemplate(zoo.target("llama").tokenizer, source, None).render(chat)[0].split()

    assert rendered_ids(lenient)[::2] == ids
    short = rendered_ids(mistral)
    assert short[::2] == short[1::2]
    assert len(set(short)) == 3
    assert short[-1] == ids[-1]


def test_the_baseline_reads_chats_and_a_template_from_windows_as_we_do(with_template):
    target = with_template("\ufeff" + STRICT.replace("\n", "\r\n"))
    chat = [Message("system", ["a", "b"]), Message("user", ["c"]), Message("user", [picture(0)])]
    tokens = target.input_processor.encode_chat(chat).tokens
    assert target.tokenizer.decode(tokens).startswith("[system]ab.[user]c<fake_token")
    assert Baseline(ModelOptions(target.model_id)).inputs(chat)["input_ids"][0].tolist() == tokens


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ '> ' + m.content }}{% endfor %}",
        "{% for m in messages %}{{ m.content }}{% endfor %}",
        "{% for m in messages %}",
    ],
    ids=["adds strings", "prints the list", "unfinished"],
)
def test_a_vision_model_whose_template_fails_every_chat_does_not_start(with_template, source):
    with pytest.raises(SetupError, match=r"model/chat_template.jinja cannot render .* save the"):
        with_template(source)


@pytest.mark.parametrize(
    ("family", "source", "warning"),
    [
        ("idefics3", "{{ messages[0].content[-1].text }}", "cannot render a chat with a picture"),
        ("llama", "{% for m in messages %}", "cannot render a plain chat"),
        ("idefics3", STRICT + "\n\n\n", "ends with blank space"),
    ],
    ids=["no pictures", "text model", "blank lines"],
)
def test_a_template_that_leaves_some_use_gets_a_warning(
    with_template, caplog, family, source, warning
):
    with_template(source, family)
    assert f"chat_template.jinja {warning}" in caplog.text


def test_a_sound_template_gets_no_warning(with_template, caplog):
    assert with_template(STRICT + "\n\n").input_processor.template.render(
        [Message("user", ["a"])]
    ) == ["[user]a.[assistant]"]
    assert "chat_template" not in caplog.text
