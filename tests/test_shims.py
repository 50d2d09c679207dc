"""Each family against transformers in float32: prompts, positions, aux states and logits."""

import json

import pytest
import torch
from safetensors import safe_open

from tests.support.checkpoints import VISION_FAMILIES, WINDOW, chat_parts, save_checkpoint
from tests.support.driving import answer, make_engine, make_request, token_ids
from tests.support.oracle import Oracle
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.builder import open_target
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.limits import Limits
from tgi_eagle.train.state_recorder import StateRecorder

CASES = [
    ("llama", 0),
    ("gemma3_text", 0),
    *((family, images) for family in VISION_FAMILIES for images in (0, 1, 3)),
]
CLOSE = {"atol": 2e-4, "rtol": 2e-4}


def assert_matches_transformers(target, oracle, parts, **limits):
    recorder = StateRecorder(tuple(range(len(target.spec.layers) + 1)))
    request = make_request(target, parts, 3 * WINDOW)
    engine = Engine(target, None, Limits(2048, 512, **limits), observer=recorder)
    sequence = answer(engine, request)
    prompt, generated = request.prompt, token_ids(sequence)
    assert prompt.tokens == oracle.inputs(parts)["input_ids"][0].tolist()

    expected = oracle.run(parts, generated[:-1])
    positions = [prompt.rotary(index) for index in range(len(expected.logits))]
    assert torch.equal(torch.tensor(positions).T, expected.positions)
    logits = expected.logits[len(prompt.tokens) - 1 :]
    torch.testing.assert_close(torch.stack(sequence.logits), logits, **CLOSE)
    aux = torch.cat(expected.residuals, dim=1)
    torch.testing.assert_close(torch.cat(recorder.states[sequence.id]), aux, **CLOSE)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("family", "images"), CASES)
def test_prefill_and_decoding_match_transformers(zoo, family, images, backend):
    assert_matches_transformers(zoo.target(family, backend), zoo.oracle(family), chat_parts(images))


@pytest.mark.parametrize("budget", [1, 7])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_prefill_budget_smaller_than_an_image_changes_nothing(zoo, family, budget):
    assert_matches_transformers(
        zoo.target(family), zoo.oracle(family), chat_parts(2), max_prefill_tokens=budget
    )


@pytest.mark.parametrize(("family", "images"), CASES)
def test_greedy_answers_equal_those_of_generate(zoo, family, images):
    target, parts = zoo.target(family), chat_parts(images, seed=1)
    sequence = answer(make_engine(target), make_request(target, parts, 20, ignore_eos=False))
    assert token_ids(sequence) == zoo.oracle(family).greedy(parts, 20)


YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"sharded": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 20}),
        ("llama", {"dtype": torch.float32, "num_key_value_heads": 1}),
        ("llama", {"dtype": torch.float16, "num_key_value_heads": 4}),
        ("llama", {"rope_parameters": {**YARN, "original_max_position_embeddings": 128}}),
        ("qwen2_5_vl", {"tie_word_embeddings": True, "sharded": True}),
        *((family, {"published": False}) for family in VISION_FAMILIES),
    ],
    ids=str,
)
def test_checkpoint_variants_match_transformers(tmp_path, family, options):
    save_checkpoint(tmp_path, family, **options)
    target = open_target(ModelOptions(str(tmp_path), backend="cpu", dtype="float32"))
    parts = chat_parts(1 if family in VISION_FAMILIES else 0)
    assert_matches_transformers(target, Oracle(tmp_path, family), parts)


@pytest.mark.parametrize(
    ("family", "published", "current"),
    [
        ("gemma3", "language_model.model.norm.weight", "model.language_model.norm.weight"),
        ("qwen2_5_vl", "model.norm.weight", "model.language_model.norm.weight"),
    ],
)
def test_the_two_key_layouts_really_differ(zoo, tmp_path, family, published, current):
    save_checkpoint(tmp_path, family, published=False)
    for folder, name in ((zoo.folder(family), published), (tmp_path, current)):
        with safe_open(folder / "model.safetensors", "pt") as file:
            assert name in list(file.keys())


def test_qwen_config_as_published_flat_and_with_rope_scaling(tmp_path):
    path = save_checkpoint(tmp_path, "qwen2_5_vl", tie_word_embeddings=True) / "config.json"
    config = json.loads(path.read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    path.write_text(
        json.dumps(text | config | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling})
    )
    target = open_target(ModelOptions(str(tmp_path), backend="cpu", dtype="float32"))
    assert_matches_transformers(target, Oracle(tmp_path, "qwen2_5_vl"), chat_parts(2))


def test_dtype_bfloat16_rounds_the_weights_as_transformers_does(tmp_path):
    save_checkpoint(tmp_path / "exact", "llama", dtype=torch.float32)
    save_checkpoint(tmp_path / "rounded", "llama", dtype=torch.bfloat16)
    target = open_target(ModelOptions(str(tmp_path / "exact"), backend="cpu", dtype="bfloat16"))
    assert_matches_transformers(target, Oracle(tmp_path / "rounded", "llama"), chat_parts(0))
