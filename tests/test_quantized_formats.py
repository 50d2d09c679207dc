"""Each format is written by its own library, and our logits must match that library's reading."""

import json

import pytest
import torch

from tests.support.checkpoints import chat_parts, edit_json, save_checkpoint
from tests.support.oracle import Oracle
from tests.support.quantized import (
    FIXTURES,
    assert_matches,
    assert_matches_the_record,
    copied,
    editing_tensors,
    opened,
    save_compressed,
    scheme,
)
from tgi_eagle.core.errors import SetupError
from tgi_eagle.loading.stored import open_model

FP8 = {"num_bits": 8, "type": "float"}
PER_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
SCHEMES = {
    "W4A16": scheme("Linear", num_bits=4, group_size=32),
    "W4A16 with zeros": scheme("Linear", num_bits=4, group_size=16, symmetric=False),
    "W4A16 by channel": scheme("Linear", num_bits=4, strategy="channel", symmetric=False),
    "W4A16 by tensor": scheme("Linear", num_bits=4, strategy="tensor", symmetric=False),
    "W8A16": scheme("Linear", num_bits=8, group_size=32, symmetric=False),
    "W8A8": scheme("Linear", num_bits=8, strategy="channel", activations=PER_TOKEN),
    "W8A8 with zeros": scheme(
        "Linear", num_bits=8, strategy="channel", symmetric=False, activations=PER_TOKEN
    ),
    "FP8": scheme("Linear", **FP8, strategy="tensor", activations=FP8),
    "FP8 by channel": scheme("Linear", **FP8, strategy="channel", activations=PER_TOKEN | FP8),
    "FP8 in blocks": scheme(
        "Linear", **FP8, strategy="block", block_structure=[64, 64], activations=PER_TOKEN | FP8
    ),
}
SHAPE = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("floats"), "llama", **SHAPE)


def weights_only_oracle(folder, family):
    """transformers with compressed-tensors, which would otherwise round activations too."""
    oracle = Oracle(folder, family)
    oracle.model(torch.tensor([[20]]))  # the first pass decompresses it
    for module in oracle.model.modules():
        module.quantization_enabled = False
    return oracle


@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors(floats, tmp_path, name):
    folder = save_compressed(floats, tmp_path / "model", "llama", [SCHEMES[name]])
    target = opened(folder)
    assert len(target.weights.quantized) == 2 * 7 + 1
    assert target.quantization.rounds_activations == ("A16" not in name)
    assert_matches(target, weights_only_oracle(folder, "llama"))


@pytest.mark.parametrize(
    ("family", "published"), [("qwen2_5_vl", True), ("qwen3_vl", False), ("idefics3", True)]
)
def test_schemes_and_floats_mix_in_towers_and_fused_layers(zoo, tmp_path, family, published):
    schemes = [
        scheme(r"re:.*\.(q_proj|qkv|fc1|linear_fc1)$", num_bits=4, group_size=8, symmetric=False),
        scheme(r"re:.*\.(k_proj|gate_proj|proj|mlp\.0|fc2)$", num_bits=8, strategy="channel"),
        scheme(r"re:.*\.(v_proj|up_proj|down_proj)$", num_bits=4, strategy="channel"),
        scheme(
            r"re:.*\.o_proj$", "lm_head", **FP8, strategy="channel", activations=PER_TOKEN | FP8
        ),
    ]
    ignore = [r"re:.*layers\.1\.self_attn\.k_proj", r"re:.*patch_embed.*"]
    saving = {"save_original_format": published, "max_shard_size": "50KB"}
    folder = save_compressed(zoo.folder(family), tmp_path / "m", family, schemes, ignore, **saving)
    target = opened(folder)
    assert target.precision.name == "compressed-tensors-fp8+int4+int8"
    parts = {name.split(".")[0] for name in target.weights.quantized}
    assert parts >= {"model", "tower", "lm_head"}
    # It saves its targets under the file's names, which it then fails to find in the model.
    groups = {f"group_{index}": each for index, each in enumerate(schemes)}
    theirs = copied(folder, tmp_path / "theirs", config_groups=groups, ignore=ignore)
    assert_matches(target, weights_only_oracle(theirs, family), chat_parts(1))


def test_weight_g_idx_scatters_the_groups(floats, tmp_path):
    """The library no longer reads it. Shuffling an MLP's channels must leave the model the same."""
    from compressed_tensors.compressors.pack_quantized import helpers

    schemes = [scheme("re:.*down_proj", num_bits=4, group_size=32, symmetric=False)]
    plain = save_compressed(floats, tmp_path / "plain", "llama", schemes)
    order = torch.randperm(160, generator=torch.Generator().manual_seed(0))
    with editing_tensors(folder := copied(plain, tmp_path / "scattered")) as tensors:
        mlp = "model.layers.1.mlp"
        codes = helpers.unpack_from_int32(tensors[f"{mlp}.down_proj.weight_packed"], 4, (64, 160))
        tensors[f"{mlp}.down_proj.weight_packed"] = helpers.pack_to_int32(codes[:, order], 4)
        tensors[f"{mlp}.down_proj.weight_g_idx"] = (order // 32).int()
        for name in (f"{mlp}.gate_proj.weight", f"{mlp}.up_proj.weight"):
            tensors[name] = tensors[name][order]
    assert_matches(opened(folder), weights_only_oracle(plain, "llama"))


@pytest.mark.parametrize("case", sorted(path.name for path in FIXTURES.iterdir()))
def test_what_auto_round_wrote(case):
    assert_matches_the_record(opened(FIXTURES / case), FIXTURES / case)


def test_a_gptq_zero_of_0_borrows_from_its_neighbour(tmp_path):
    """GPTQModel turns v2 into v1 by a subtraction from whole words."""
    v2 = copied(FIXTURES / "gptq-v2", tmp_path / "v2")
    layer = "model.layers.0.mlp.up_proj"
    with editing_tensors(v2) as tensors:
        tensors[f"{layer}.qzeros"] &= ~0x00F000F0
    with editing_tensors(v1 := copied(v2, tmp_path / "v1", checkpoint_format="gptq")) as tensors:
        tensors[f"{layer}.qzeros"] -= 0x11111111
    first, second = (open_model(str(f)).weights.get(f"{layer}.weight", 128, 64) for f in (v1, v2))
    assert torch.equal(first, second)


@pytest.mark.parametrize("block", [(32, 32), None])
def test_fp8_against_transformers(floats, tmp_path, block):
    stated = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    with editing_tensors(folder := copied(floats, tmp_path / "model", **stated)) as tensors:
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            shape = tensors[name].shape
            outputs, inputs = block or shape
            blocks = tensors[name].float().view(shape[0] // outputs, outputs, -1, inputs)
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            tensors[name] = (blocks / scales).to(torch.float8_e4m3fn).view(shape)
            tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0] if block else scales.squeeze()
    target, oracle = opened(folder), Oracle(folder, "llama")
    assert target.precision.name == "fp8"
    assert_matches(target, oracle)
    if block is None:  # as AutoFP8 names them
        with editing_tensors(folder) as tensors:
            for name in [name for name in tensors if name.endswith("_inv")]:
                tensors[name.removesuffix("_inv")] = tensors.pop(name)
                tensors[name.replace("weight_scale_inv", "input_scale")] = torch.tensor(0.5)
        assert_matches(opened(folder), oracle)


@pytest.mark.parametrize(
    ("case", "place", "stated"),
    [
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("gptq-8-bits", "quantize_config.json", {"bits": 8, "group_size": -1, "sym": True}),
        ("awq", "compression_config", None),
    ],
)
def test_the_older_places_of_the_settings(tmp_path, case, place, stated):
    folder = copied(FIXTURES / case, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    edit_json(folder / "config.json", quantization_config=None)
    if stated:
        (folder / place).write_text(json.dumps(stated))
    else:
        edit_json(folder / "config.json", **{place: config["quantization_config"]})
    assert_matches_the_record(opened(folder), folder)


def test_the_settings_may_be_in_text_config(zoo, tmp_path):
    schemes = [scheme("re:.*o_proj", num_bits=4, strategy="channel")]
    folder = save_compressed(zoo.folder("idefics3"), tmp_path / "model", "idefics3", schemes)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    assert len(open_model(str(folder)).weights.quantized) == 4


def test_a_tied_table_may_be_stored_as_the_head(tmp_path):
    with editing_tensors(folder := copied(FIXTURES / "awq", tmp_path / "model")) as tensors:
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    target = opened(folder)
    assert_matches_the_record(target, folder)
    assert target.fingerprint == open_model(str(FIXTURES / "awq")).fingerprint

    edit_json(folder / "config.json", tie_word_embeddings=False)
    with pytest.raises(SetupError, match=r"embed_tokens\.weight is missing"):
        opened(folder)


def test_the_file_may_have_auto_gptqs_name(tmp_path):
    folder = copied(FIXTURES / "gptq-8-bits", tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "gptq_model-8bit--1g.safetensors")
    assert_matches_the_record(opened(folder), folder)

    (folder / "gptq_model-4bit-128g.safetensors").touch()
    with pytest.raises(SetupError, match="keep one of them"):
        opened(folder)
