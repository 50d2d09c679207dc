"""Our vision towers against transformers' modules, and their slices in the engine."""

import random
from dataclasses import replace
from itertools import combinations

import pytest
import torch

from tests.support.checkpoints import VISION_FAMILIES, edit_json, picture, save_checkpoint
from tests.support.driving import add, answer, assert_same_answer, finish, make_engine, make_request
from tests.support.oracle import Oracle
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine import encoder_queue
from tgi_eagle.engine.builder import open_target
from tgi_eagle.inputs.prompt import ImageItem, PlacedImage, Prompt
from tgi_eagle.shims.idefics3 import _position_ids
from tgi_eagle.towers import encoder


def our_features(target, image):
    target.input_processor.image_cache.clear()
    prompt = make_request(target, [image]).prompt
    encoder_queue.encode_images(target, prompt)
    return prompt.images[0].image.features


@torch.no_grad()
def their_features(oracle, image):
    inputs = oracle.inputs([image])
    given = {name: inputs[name] for name in ("pixel_values", "image_grid_thw") if name in inputs}
    features = oracle.model.get_image_features(**given).pooler_output
    return torch.cat([part.flatten(0, -2) for part in features])


def relative_error(target, oracle, image):
    expected = their_features(oracle, image)
    return (our_features(target, image) - expected).norm() / expected.norm()


@pytest.mark.parametrize(
    ("backend", "precision", "error"),
    [
        ("reference", "float32", 5e-6),
        ("cpu", "float32", 5e-6),
        ("cpu", "int16", 3e-4),
        ("cpu", "int8", 0.04),
    ],
)
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_features_match_transformers(zoo, family, backend, precision, error):
    target, oracle = zoo.target(family, backend, precision), zoo.oracle(family)
    for seed, size in enumerate([(90, 60), (28, 500), (300, 200)]):
        assert relative_error(target, oracle, picture(seed, size)) < error


def with_tower_settings(folder, family, **settings):
    config = Oracle(save_checkpoint(folder, family), family).model.config
    edit_json(folder / "config.json", vision_config=config.vision_config.to_dict() | settings)
    return ModelOptions(str(folder), dtype="float32")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *(
            ("idefics3", {"hidden_act": name})
            for name in ("gelu", "gelu_new", "quick_gelu", "relu")
        ),
        ("gemma3", {"layer_norm_eps": 0.1}),
        ("qwen2_5_vl", {"window_size": 84, "fullatt_block_indexes": []}),
        ("qwen2_5_vl", {"window_size": 28, "fullatt_block_indexes": [0]}),
    ],
    ids=str,
)
def test_a_towers_settings_are_honoured(tmp_path, family, settings):
    target = open_target(with_tower_settings(tmp_path, family, **settings))
    assert relative_error(target, Oracle(tmp_path, family), picture(0, (300, 200))) < 5e-6


def test_an_unknown_activation_is_refused_by_name(tmp_path):
    with pytest.raises(SetupError, match=r"config\.json: .*hidden_act 'mish' is not one of gelu"):
        open_target(with_tower_settings(tmp_path, "idefics3", hidden_act="mish"))


@pytest.mark.parametrize("side", [7, 24, 26, 27, 32, 70])
def test_idefics3_patches_get_the_positions_that_transformers_gives_them(zoo, side):
    tower = zoo.oracle("idefics3").model.model.vision_model
    config = type(tower.config)(hidden_size=1, num_attention_heads=1, image_size=side, patch_size=1)
    embeddings = type(tower.embeddings)(config).requires_grad_(False)
    embeddings.patch_embedding.bias.zero_()
    embeddings.position_embedding.weight.copy_(torch.arange(side**2)[:, None])
    expected = embeddings(
        torch.zeros(1, 3, side, side), torch.ones(1, side, side, dtype=torch.bool)
    )
    assert _position_ids(side).tolist() == expected.flatten().tolist()


@pytest.mark.parametrize("precision", ["float32", "int16", "int8"])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_the_size_of_a_slice_changes_no_bit(zoo, monkeypatch, family, precision):
    target, image = zoo.target(family, precision=precision), picture(1, (300, 200))
    whole = our_features(target, image)
    monkeypatch.setattr(encoder, "_ROWS_A_THREAD", 3)
    assert torch.equal(our_features(target, image), whole)


@pytest.fixture
def finely_sliced(monkeypatch):
    monkeypatch.setattr(encoder_queue, "SLICE_SECONDS", 0)


@pytest.mark.usefixtures("finely_sliced")
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_stream_gets_tokens_in_the_middle_of_a_tile(zoo, family):
    target = zoo.target(family, precision="int16")
    engine = make_engine(target)
    engine.reset_caches()
    stream = add(engine, make_request(target, ["hello"], 200))
    while not stream.answer:
        engine.step()
    sequences = [add(engine, make_request(target, [picture(seed)])) for seed in (5, 6, 5)]
    for _ in range(5):
        engine.step()
    assert (engine.statistics.tower_calls, len(stream.answer)) == (1, 6)

    engine.abort(sequences.pop(0).id)  # the last has the same picture, and goes on from there
    finish(engine, *sequences)
    for sequence, seed in zip(sequences, (6, 5), strict=True):
        engine.reset_caches()
        alone = answer(make_engine(target), make_request(target, [picture(seed)]))
        assert_same_answer(sequence, alone)


@pytest.mark.usefixtures("finely_sliced")
def test_a_tile_that_nobody_waits_for_is_dropped_and_can_start_again(zoo):
    target = zoo.target("gemma3")
    engine = make_engine(target)
    engine.reset_caches()
    request = make_request(target, [picture(7)])
    abandoned = add(engine, request)
    engine.step()
    assert engine._encoder_queue._encoder._begun
    engine.abort(abandoned.id)
    assert not engine._encoder_queue._encoder._begun and not engine.has_work
    again = answer(engine, replace(request))
    engine.reset_caches()
    assert_same_answer(again, answer(engine, make_request(target, [picture(7)])))


@pytest.mark.parametrize("seed", range(8))
def test_features_go_over_their_placeholders_in_any_chunk(seed):
    rng = random.Random(seed)
    positions = sorted(rng.sample(range(40), rng.choice([1, 20, 36])))
    features = torch.arange(2.0, 2 + len(positions))[:, None]
    prompt = Prompt([0] * 40, [PlacedImage(ImageItem("", [], features=features), positions)])
    expected = torch.ones(40, 1)
    expected[positions] = features
    for start, stop in combinations(range(0, 41, 4), 2):
        embeddings, states = torch.ones(2, stop - start, 1)
        prompt.overlay_images(embeddings, start)
        prompt.blank_images(states, start)
        assert torch.equal(embeddings, expected[start:stop])
        assert torch.equal(states, (embeddings == 1).float())
