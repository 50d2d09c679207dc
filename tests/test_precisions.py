"""Which arithmetic the options choose, and how far each is from transformers in float32."""

import logging

import pytest
import torch

from tests.support.checkpoints import FAMILIES, VISION_FAMILIES, chat_parts
from tests.support.driving import answer, make_engine, make_request, token_ids
from tests.support.zoo import TINY_CAPTURE, write_prompts
from tgi_eagle import api
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.builder import open_target
from tgi_eagle.inputs.dataset.rows import Skips
from tgi_eagle.train.store import Dataset, capture_manifest


@pytest.mark.parametrize(
    ("precision", "least", "most"), [("int16", 1e-5, 0.003), ("int8", 0.003, 0.12)]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_error_of_the_likeliest_logprobs(zoo, family, precision, least, most):
    target = zoo.target(family, precision=precision)
    parts = chat_parts(2 if family in VISION_FAMILIES else 0)
    sequence = answer(make_engine(target), make_request(target, parts, 40))
    logits = zoo.oracle(family).run(parts, token_ids(sequence)[:-1]).logits[-40:]
    expected, tokens = logits.log_softmax(1).topk(5)
    errors = torch.stack(sequence.logits).log_softmax(1).gather(1, tokens) - expected
    assert least < errors.square().mean().sqrt() < most


@pytest.mark.parametrize(
    ("options", "instruction_set", "name"),
    [
        ({"dtype": "float32"}, "", "float32"),
        ({"dtype": "bfloat16"}, "", "float32"),
        ({"backend": "reference"}, "", "float32"),
        ({}, "baseline", "float32"),
        ({"quantize": "int8"}, "baseline", "int8"),
    ],
)
def test_what_the_options_choose(zoo, monkeypatch, options, instruction_set, name):
    monkeypatch.setenv("TGI_EAGLE_INSTRUCTION_SET", instruction_set)
    assert open_target(ModelOptions(str(zoo.folder("llama")), **options)).precision.name == name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int16"}, "leave it out"),
        ({"dtype": "int8"}, "give --quantize int8"),
        ({"quantize": "marlin"}, "--quantize marlin is not supported; int8, int4 and fp8 are"),
        ({"quantize": "awq"}, "--quantize awq names a format of checkpoints, and .* holds floats"),
        ({"quantize": "int8", "dtype": "float32"}, "give one of them"),
        ({"quantize": "int8", "backend": "reference"}, "needs the cpu backend"),
    ],
)
def test_what_cannot_be_honoured_is_refused(zoo, options, message):
    with pytest.raises(SetupError, match=message):
        api.load(zoo.folder("llama"), **options)


def test_int8_says_that_it_changes_answers_and_its_draft_does_not_complain(zoo, caplog):
    draft = zoo.trained_draft("idefics3")
    with caplog.at_level(logging.WARNING):
        caplog.clear()
        api.load(zoo.folder("idefics3"), draft=draft, quantize="int8")
    assert [message.split(";")[0] for message in caplog.messages] == [
        "--quantize int8 changes answers"
    ]


def test_only_quantising_renames_a_folder_of_features(zoo, tmp_path):
    data = Dataset.survey(write_prompts(tmp_path / "rows.jsonl", "llama", 2), Skips())
    exact, default, quantized = (
        capture_manifest(zoo.target("llama", precision=name), data, TINY_CAPTURE)
        for name in ("float32", "int16", "int8")
    )
    assert exact == default and quantized == default | {"quantize": "int8"}
