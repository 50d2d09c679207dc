"""The forms of chats and the options that the Python API takes."""

import io
import json
import re
import warnings
from pathlib import Path
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from PIL import ExifTags, Image

from tests.support.adapters import save_adapter
from tests.support.checkpoints import encoded, picture
from tests.support.zoo import data_uri
from tgi_eagle import api
from tgi_eagle.api.chats import read_chat
from tgi_eagle.inputs.images import decode_image


@pytest.fixture(scope="module")
def model(zoo):
    return api.load(zoo.folder("qwen2_5_vl"), draft="none")


def user(*content):
    return [{"role": "user", "content": list(content)}]


def test_every_spelling_of_a_picture_gives_the_answer_of_transformers(zoo, model, tmp_path):
    (path := tmp_path / "a picture.png").write_bytes(picture(1))
    text = {"type": "text", "text": "What?"}
    chats = [
        [Image.open(path), "What?"],
        user({"type": "image_url", "image_url": {"url": data_uri(picture(1))}}, text),
        user({"type": "image_url", "image_url": {"url": path.as_uri(), "detail": "auto"}}, text),
        user({"type": "image_url", "image_url": str(path)}, text),
        user({"type": "image_pil", "image_pil": Image.open(path)}, text),
        user({"type": "image", "image": Image.open(path)}, text),
        {"role": "user", "content": [{"type": "image", "path": path}, text], "tool_calls": None},
    ]
    expected = zoo.oracle("qwen2_5_vl").greedy([picture(1), "What?"], 8)
    answers = model.generate_batch(chats, max_new_tokens=8)
    assert [answer.tokens for answer in answers] == [expected] * len(chats)


def image_files():
    rgb, exif = Image.open(io.BytesIO(picture(2))), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rgba = rgb.copy()
    rgba.putalpha(rgb.convert("L"))
    deep = np.asarray(rgb.convert("L")).astype(np.uint16) * 257
    return {
        **{f"turned {kind}": encoded(rgb, kind, exif=exif) for kind in ("JPEG", "PNG", "TIFF")},
        "turned CMYK": encoded(rgb.convert("CMYK"), "JPEG", exif=exif),
        "alpha": encoded(rgba),
        "grey alpha": encoded(rgba.convert("LA")),
        "palette alpha": encoded(rgba.quantize(16)),
        "keyed GIF": encoded(rgb.quantize(4), "GIF", transparency=1),
        "keyed RGB": encoded(rgb, transparency=rgb.getpixel((0, 0))),
        "16 bits": encoded(Image.fromarray(deep)),
        "16 bits, big-endian": encoded(Image.fromarray(deep.astype(">u2")), "TIFF"),
        "1 bit": encoded(rgb.convert("1")),
    }


@pytest.mark.parametrize("kind", image_files())
def test_a_pil_image_has_the_pixels_of_its_file(kind):
    file = image_files()[kind]
    (message,) = read_chat(Image.open(io.BytesIO(file)))
    assert np.array_equal(decode_image(message.parts[0]), decode_image(file))


def test_a_pictures_path_as_text_stays_text_and_warns_the_caller(zoo, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cat.PNG").write_bytes(picture(1))
    with pytest.warns(UserWarning, match=r"Path\('cat.PNG'\)") as caught:
        (answer,) = model.generate_batch([["cat.PNG", "What?"]], max_new_tokens=4)
    assert caught[0].filename == __file__
    assert answer.tokens == zoo.oracle("qwen2_5_vl").greedy(["cat.PNG", "What?"], 4)
    with warnings.catch_warnings(action="error"):
        read_chat(["dog.png", "a" * 5000 + ".png", "\0.png"])


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        (user({"type": "image_url", "image_url": "http://127.0.0.1/a.png"}), "files or data URIs"),
        (user({"type": "image_url", "image_url": "gone.png"}), "does not exist"),
        (user({"type": "video_url", "video_url": "a.mp4"}), "video a.mp4 does not exist"),
        (user({"type": "input_audio", "input_audio": "a.wav"}), "input_audio"),
        ([{"role": "user", "content": "a", "images": ["a.png"]}], "`images` is not supported"),
        ([{"role": "tool", "content": "a"}], "`role` must be"),
        ([{"role": "user"}], "needs `content`"),
        ([api.Turn("system", "a"), "b"], "all messages"),
        ("\ud800", "lone surrogate"),
    ],
)
def test_a_bad_chat_is_refused_with_its_reason(model, chat, message):
    with pytest.raises(api.RequestError, match=message):
        model.stream(chat)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": "0.5"},
        {"max_new_tokens": 2.5},
        {"top_k": -2},
        {"top_p": 0},
        {"ignore_eos": "no"},
        {"stop": [1]},
        {"stop_token_ids": 3},
        {"stop_token_ids": [10**6]},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {1: float("nan")}},
        {"min_tokens": 300},
        {"speculate": 3},
        {"adapter": "gone"},
        {"schema": "{"},
        {"schema": {"colour": "red"}},
        {"schema": dict},
    ],
    ids=str,
)
def test_a_bad_option_is_named_and_fails_the_whole_call(model, options):
    for call in (model.stream, lambda chat, **options: model.generate_batch([chat], **options)):
        with pytest.raises(api.RequestError, match=next(iter(options))):
            call("a", **options)


def test_a_misspelt_option_gets_a_suggestion(model):
    with pytest.raises(TypeError, match="did you mean `max_new_tokens`"):
        model.generate("a", max_tokens=3)


def test_numpy_numbers_none_and_any_iterable_of_stops_are_taken(model):
    plain = model.generate("a", max_new_tokens=8)
    options = {"max_new_tokens": np.int64(8), "temperature": None, "top_p": np.float32(0.5)}
    assert model.generate("a", **options, stop=iter(["never said"])) == plain
    assert model.generate("a", **options, stop={plain.text[:2]}).finish_reason == "stop_sequence"


def test_greedy_options_mean_what_they_do_in_transformers(zoo, model):
    oracle = zoo.oracle("qwen2_5_vl")
    plain = oracle.greedy(["Go"], 12)
    for ours, theirs in [
        ({"repetition_penalty": 3.0}, {"repetition_penalty": 3.0}),
        ({"logit_bias": {str(plain[0]): -100}}, {"sequence_bias": {(plain[0],): -100.0}}),
        ({"stop_token_ids": [plain[2]]}, {"eos_token_id": plain[2]}),
        (
            {"stop_token_ids": [plain[0]], "min_tokens": 5},
            {"eos_token_id": plain[0], "min_new_tokens": 5},
        ),
    ]:
        tokens = model.generate("Go", max_new_tokens=12, **ours).tokens
        assert tokens == oracle.greedy(["Go"], 12, **theirs) != plain


def test_each_filter_can_narrow_sampling_to_one_token(model):
    greedy = model.generate("Go", max_new_tokens=8).tokens
    hot = {"max_new_tokens": 8, "temperature": 5}
    assert model.generate("Go", **hot, seed=1).tokens != greedy
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}):
        assert model.generate("Go", **hot, seed=1, **narrow).tokens == greedy
    typical = [model.generate("Go", **hot, seed=seed, typical_p=1e-6).tokens for seed in (1, 2)]
    assert typical[0] == typical[1]


@pytest.mark.parametrize("name", ["frequency_penalty", "presence_penalty"])
def test_penalties_and_logprobs_follow_the_logits_of_transformers(zoo, model, name):
    oracle = zoo.oracle("qwen2_5_vl")
    answer = model.generate("Go", max_new_tokens=12, ignore_eos=True, **{name: -2.0})
    logits = oracle.run(["Go"], answer.tokens).logits[-13:-1].numpy()
    for place, token in enumerate(answer.tokens):
        counts = np.bincount(np.array(answer.tokens[:place], int), minlength=logits.shape[1])
        bonus = counts if name == "frequency_penalty" else counts > 0
        assert token == (logits[place] + 2.0 * bonus).argmax()


def test_top_and_prompt_logprobs_are_those_of_transformers(zoo, model):
    oracle = zoo.oracle("qwen2_5_vl")
    answer = model.generate("Go", max_new_tokens=1, top_logprobs=3, prompt_logprobs=True)
    logprobs = oracle.run(["Go"], []).logits.log_softmax(1)
    top = logprobs[-1].topk(3)
    expected = dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    assert answer.top_logprobs == [pytest.approx(expected, abs=1e-3)]
    prompt = oracle.inputs(["Go"])["input_ids"][0, 1:]
    scores = [float(logprobs[row, token]) for row, token in enumerate(prompt)]
    assert answer.prompt_logprobs == pytest.approx(scores, abs=1e-3)


class Verdict(pydantic.BaseModel, extra="forbid"):
    colour: Literal["red", "blue"]
    sure: bool


def test_answers_follow_a_schema_in_each_form_or_a_regex(model):
    schema = Verdict.model_json_schema()
    forms = [{"schema": form} for form in (Verdict, schema, json.dumps(schema))]
    *objects, digits = model.generate_batch(["Go"] * 4, per_chat=[*forms, {"regex": r"\d{3}"}])
    assert len({answer.text for answer in objects}) == 1
    jsonschema.validate(json.loads(objects[0].text), schema)
    assert re.fullmatch(r"\d{3}", digits.text)


def test_a_batch_mixes_adapters_as_peft_runs_them(zoo, tmp_path):
    oracle = zoo.oracle("llama")
    adapted = save_adapter(oracle, tmp_path, seed=1)
    model = api.load(zoo.folder("llama"), draft="none", lora_adapters={"tuned": tmp_path})
    per_chat = [{}, {"adapter": None}]
    answers = model.generate_batch(["Go"] * 2, per_chat=per_chat, adapter="tuned", max_new_tokens=1)
    for answer, reference in zip(answers, (adapted, oracle), strict=True):
        expected = reference.run(["Go"], []).logits[-1].log_softmax(0).max()
        assert answer.logprobs == pytest.approx([float(expected)], abs=1e-3)
    assert abs(answers[0].logprobs[0] - answers[1].logprobs[0]) > 0.01
