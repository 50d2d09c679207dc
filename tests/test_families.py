"""Qwen2, Qwen3, Mistral, Qwen2-VL and Qwen3-VL against transformers in float32."""

import json
import shutil
from itertools import cycle

import pytest
from safetensors import safe_open
from transformers import AutoConfig

from tests.support.checkpoints import (
    MORE_TEXT_FAMILIES,
    WINDOW,
    chat_parts,
    edit_json,
    save_checkpoint,
)
from tests.support.driving import (
    add,
    answer,
    assert_same_answer,
    finish,
    make_engine,
    make_request,
    trained_drafter,
)
from tests.support.oracle import Oracle
from tests.support.scripted import ScriptedDrafter
from tests.test_shims import assert_matches_transformers
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.builder import open_target
from tgi_eagle.inputs.chat import Message
from tgi_eagle.loading.stored import open_model
from tgi_eagle.shims.unsupported import refuse_unsupported_architecture

VISION = ["qwen2_vl", "qwen3_vl"]
FAMILIES = [*MORE_TEXT_FAMILIES, *VISION]
CASES = [*((f, 0) for f in MORE_TEXT_FAMILIES), *((f, n) for f in VISION for n in (0, 1, 3))]
WINDOWED = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 2}
SAMPLINGS = [{}, {"seed": 7, "temperature": 0.7}]


def parts_for(family, images, seed=0):
    return chat_parts(images if family in VISION else 0, seed)


def assert_folder_matches(folder, family):
    target = open_target(ModelOptions(str(folder), backend="cpu", dtype="float32"))
    assert_matches_transformers(target, Oracle(folder, family), parts_for(family, 2))
    return target


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("family", "images"), CASES)
def test_prefill_and_decoding_match_transformers(zoo, family, images, backend):
    assert_matches_transformers(zoo.target(family, backend), zoo.oracle(family), chat_parts(images))


@pytest.mark.parametrize("family", VISION)
def test_the_other_key_layout_matches_transformers(zoo, tmp_path, family):
    def names(folder):
        with safe_open(folder / "model.safetensors", "pt") as file:
            return set(file.keys())

    assert_folder_matches(save_checkpoint(tmp_path, family, published=False), family)
    # Qwen3-VL was published in the layout of transformers' modules.
    assert (names(tmp_path) == names(zoo.folder(family))) == (family == "qwen3_vl")


@pytest.mark.parametrize(
    ("family", "options", "windows"),
    [
        ("qwen2", WINDOWED | {"tie_word_embeddings": True}, [None, None, WINDOW, WINDOW]),
        ("qwen2", WINDOWED | {"use_sliding_window": False}, [None] * 4),
        ("qwen3", WINDOWED | {"attention_bias": True}, [None, None, WINDOW, WINDOW]),
        ("mistral", {"sliding_window": None, "head_dim": 20}, [None] * 4),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"] * 2}, [None, 8] * 2),
        ("qwen2_vl", {"text_config": WINDOWED}, [None, None, WINDOW, WINDOW]),
    ],
    ids=str,
)
def test_windows_match_transformers(tmp_path, family, options, windows):
    target = assert_folder_matches(save_checkpoint(tmp_path, family, **options), family)
    assert [layer.window for layer in target.spec.layers] == windows


def test_yarn_added_to_a_config_stretches_the_context(zoo, tmp_path):
    folder = shutil.copytree(zoo.folder("qwen3"), tmp_path / "model")
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 400}
    edit_json(folder / "config.json", rope_parameters=None, rope_theta=100.0, rope_scaling=yarn)
    assert assert_folder_matches(folder, "qwen3").spec.max_positions == 1600


def test_mistral_as_published_with_no_head_dim_and_a_second_copy_of_its_weights(zoo, tmp_path):
    folder = save_checkpoint(tmp_path, "mistral", sharded=True)
    edit_json(folder / "config.json", head_dim=None)
    shutil.copy(zoo.folder("qwen2") / "model.safetensors", folder / "consolidated.safetensors")
    assert_folder_matches(folder, "mistral")


def test_ministral_as_transformers_saves_it_again(tmp_path):
    folder = save_checkpoint(tmp_path, "mistral", layer_types=["sliding_attention"] * 4)
    AutoConfig.from_pretrained(folder).save_pretrained(folder)
    assert json.loads((folder / "config.json").read_text())["model_type"] == "ministral"
    assert_folder_matches(folder, "mistral")


def test_qwen2_vl_as_published_flat_tied_and_with_limits_in_pixels(tmp_path):
    folder = save_checkpoint(tmp_path, "qwen2_vl", tie_word_embeddings=True)
    config = json.loads((folder / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    config["rope_theta"] = rope["rope_theta"]
    tower = config["vision_config"]
    del tower["rope_parameters"], tower["model_type"]
    tower |= {"in_chans": tower.pop("in_channels"), "spatial_patch_size": 14}
    (folder / "config.json").write_text(json.dumps(text | config))
    pixels = json.loads((folder / "preprocessor_config.json").read_text())
    del pixels["size"]
    pixels |= {"min_pixels": 28 * 28 * 2, "max_pixels": 28 * 28 * 6}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))

    target = assert_folder_matches(folder, "qwen2_vl")
    assert target.spec.tied_head and "lm_head.weight" not in target.weights
    assert make_request(target, chat_parts(1)).prompt.images[0].image.grid == (1, 4)


def test_qwen3_vl_as_published_tied_and_with_rope_scaling(tmp_path):
    # Its last tap is the tower's last layer, and its last addition follows the decoder's.
    shapes = {
        "vision_config": {"deepstack_visual_indexes": [0, 2]},
        "text_config": {"num_hidden_layers": 2},
    }
    folder = save_checkpoint(tmp_path, "qwen3_vl", tie_word_embeddings=True, **shapes)
    config = json.loads((folder / "config.json").read_text())
    text, tower = config["text_config"], config["vision_config"]
    text["rope_scaling"] = text.pop("rope_parameters")
    text["rope_theta"] = text["rope_scaling"].pop("rope_theta")
    del tower["rope_parameters"]
    tower["model_type"] = "qwen3_vl"
    (folder / "config.json").write_text(json.dumps(config))
    assert "lm_head.weight" not in assert_folder_matches(folder, "qwen3_vl").weights


@pytest.mark.parametrize("taps", [[1, 0], [0, 0], [0, 3]], ids=str)
def test_deepstack_layers_that_the_tower_lacks_are_refused(zoo, tmp_path, taps):
    folder = shutil.copytree(zoo.folder("qwen3_vl"), tmp_path / "model")
    tower = json.loads((folder / "config.json").read_text())["vision_config"]
    edit_json(folder / "config.json", vision_config=tower | {"deepstack_visual_indexes": taps})
    with pytest.raises(SetupError, match="deepstack_visual_indexes must be layers of the tower"):
        open_target(ModelOptions(str(folder)))


def test_a_sliding_layer_without_a_window_is_refused(zoo, tmp_path):
    shutil.copy(zoo.folder("qwen2") / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", layer_types=["sliding_attention"] * 4)
    with pytest.raises(SetupError, match="layer_types: 'sliding_attention'"):
        open_model(str(tmp_path))


@pytest.mark.parametrize("variables", [{}, {"enable_thinking": True}, {"enable_thinking": False}])
def test_qwen3_thinks_unless_it_is_told_not_to(zoo, variables):
    processor = zoo.target("qwen3").input_processor
    (text,) = processor.template.render([Message("user", ["Why?"])], variables=variables)
    assert text.endswith("<think>\n\n</think>\n\n") == (variables.get("enable_thinking") is False)
    assert text == zoo.oracle("qwen3").tokenizer.apply_chat_template(
        [{"role": "user", "content": "Why?"}], tokenize=False, **variables
    )


@pytest.mark.parametrize("precision", ["float32", "int16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_speculation_chunks_and_preemption_change_no_bit(zoo, family, precision):
    target = zoo.target(family, precision=precision)
    requests = [
        make_request(target, parts_for(family, images, seed), 30, sampling=SAMPLINGS[seed % 2])
        for seed, images in enumerate([0, 1, 3, 0, 2])
    ]
    plain = [answer(make_engine(target), request) for request in requests]
    drafter = ScriptedDrafter(plain, cycle(range(5)))
    engine = make_engine(target, drafter, 8, cache_tokens=144, max_prefill_tokens=13)
    running = [add(engine, request) for request in requests]
    finish(engine, *running)
    for actual, expected in zip(running, plain, strict=True):
        assert_same_answer(actual, expected)
    assert sum(sequence.stats.accepted for sequence in running) > 30
    assert engine.statistics.preemptions


@pytest.mark.parametrize("family", FAMILIES)
def test_a_trained_draft_is_accepted_on_unseen_prompts(zoo, family):
    target = zoo.target(family, precision="int16")
    engine = make_engine(target, trained_drafter(zoo, family), speculate=7)
    steps = accepted = 0
    for seed in range(6):
        request = make_request(target, parts_for(family, 1, seed), 32, sampling=SAMPLINGS[seed % 2])
        drafted = answer(engine, request)
        assert_same_answer(drafted, answer(make_engine(target), request))
        steps, accepted = steps + drafted.stats.steps, accepted + drafted.stats.accepted
    assert 1 + accepted / steps > 1.5


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"model_type": "qwen3_moe"}, "is a mixture of experts;"),
        ({"model_type": "qwen3_vl_moe"}, "is a mixture of experts;"),
        ({"model_type": "mixtral"}, "is a mixture of experts;"),
        ({"model_type": "qwen3", "num_experts": 8}, "is a mixture of experts;"),
        ({"model_type": "new", "text_config": {"num_local_experts": 8}}, "is a mixture"),
        ({"model_type": "qwen3_5"}, "has recurrent layers"),
        ({"model_type": "mamba2"}, "has recurrent layers"),
        ({"model_type": "lfm2_vl"}, "has recurrent layers"),
        ({"model_type": "new", "text_config": {"layer_types": ["linear_attention"]}}, "has recur"),
        ({"model_type": "qwen3_next", "num_experts": 512}, "is a mixture of experts and has recur"),
    ],
    ids=str,
)
def test_experts_and_recurrent_layers_are_refused_by_name(settings, fault):
    with pytest.raises(SetupError, match=f"model_type '{settings['model_type']}' {fault}"):
        refuse_unsupported_architecture(settings)


@pytest.mark.parametrize(
    "settings",
    [{}, {"num_experts": 0}, {"num_local_experts": 1}, {"text_config": [], "layer_types": [{}]}],
    ids=str,
)
def test_other_settings_are_left_to_their_shim(settings):
    assert refuse_unsupported_architecture({"model_type": "llama", **settings}) is None
