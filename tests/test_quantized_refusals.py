"""Formats that we cannot read rightly, damaged tensors, and `--quantize` for the wrong format."""

import shutil

import pytest
import torch

from tests.support.checkpoints import edit_json
from tests.support.quantized import (
    FIXTURES,
    copied,
    editing_tensors,
    opened,
    save_compressed,
    scheme,
)
from tgi_eagle.core.errors import SetupError
from tgi_eagle.loading.stored import open_model

AWQ, GPTQ = {"quant_method": "awq"}, {"quant_method": "gptq", "bits": 4}
UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"


def compressed(weights=None, **settings):
    groups = {"group_0": {"weights": {"num_bits": 4, "group_size": 32} | (weights or {})}}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | settings


def transform(location):
    return {"config_groups": {"R": {"type": "hadamard", "apply": [{"location": location}]}}}


def assert_refused(pattern, folder, **options):
    with pytest.raises(SetupError, match=pattern) as refusal:
        opened(folder, **options)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("stated", "pattern"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' are not supported; these are: awq, "),
        ({"load_in_4bit": True}, "'bitsandbytes' are not supported"),
        ({"quant_method": "exl2"}, "'exl2' are not supported"),
        ({"quant_method": "mxfp4"}, "'mxfp4' are not supported"),
        ({"quant_method": ["gptq"]}, "are not supported"),
        (AWQ | {"version": "GEMV"}, "awq: version 'gemv' is not supported; it must be 'gemm'"),
        (AWQ | {"format": "marlin"}, "format 'marlin' is not supported"),
        (AWQ | {"backend": "llm-awq"}, "'llm-awq' is not supported"),
        (AWQ | {"bits": 3}, "bits 3 is not supported; it must be 4"),
        (GPTQ | {"bits": 2}, "bits 2 is not supported; it must be 4 or 8"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 3}}}, r"dynamic\.\+:\.\*\.bits 3 is not"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin' is not supported"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format True is not supported"),
        (GPTQ | {"rotation": "hadamard"}, "rotation 'hadamard' is not supported"),
        (GPTQ | {"group_size": 0}, "group_size: 0 is neither"),
        ({"quant_method": "gptq"}, "bits is missing"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2' is not supported"),
        (compressed(format="nvfp4-pack-quantized"), "'nvfp4-pack-quantized' is not supported"),
        (compressed(format="dense"), "format 'dense' is not supported"),
        (compressed({"type": "float"}), "FP4 weights are not supported"),
        (compressed({"num_bits": 3}), "group_0.weights.num_bits 3 is not supported"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "'sparse-24-bitmask' is not"),
        (compressed(transform_config=transform("input")), "transform_config.*'input' is not"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_a_format_is_refused_by_name_from_the_config_alone(tmp_path, stated, pattern):
    shutil.copy(FIXTURES / "awq" / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=stated)
    assert_refused(f"config.json: quantization_config: .*{pattern}", tmp_path)


@pytest.fixture(scope="module")
def sources(zoo, tmp_path_factory):
    activations = {"num_bits": 8, "type": "float"}
    schemes = [
        scheme("re:.*up_proj", num_bits=4, group_size=16, symmetric=False),
        scheme("re:.*down_proj", **activations, strategy="channel", activations=activations),
    ]
    folder = tmp_path_factory.mktemp("compressed") / "model"
    written = save_compressed(zoo.folder("llama"), folder, "llama", schemes)
    return {path.name: path for path in FIXTURES.iterdir()} | {"compressed": written}


def with_nan(tensor):
    return torch.full_like(tensor.float(), torch.nan).to(tensor.dtype)


@pytest.mark.parametrize(
    ("source", "name", "change", "problem"),
    [
        ("awq", f"{UP}.qzeros", None, "is missing"),
        ("awq", f"{UP}.scales", lambda t: t[:1], r"has shape \[1, 128\].*\[2, 128\]"),
        ("awq", f"{UP}.scales", with_nan, "holds a scale that is not finite"),
        ("awq", f"{UP}.qweight", torch.Tensor.float, "is float32, but must be int32"),
        ("awq", f"{UP}.qweight", torch.flatten, "has shape .* must be a matrix"),
        ("awq", f"{UP}.weight", lambda _: torch.ones(128, 64), "is stored beside qweight"),
        ("awq", f"{UP}.outliers", lambda _: torch.ones(3), "is not part of the awq format"),
        ("gptq-scattered", f"{UP}.g_idx", None, "is missing"),
        ("gptq-scattered", f"{UP}.g_idx", lambda t: t + 1, "must name each group from 0 to 1"),
        ("gptq-8-bits", f"{UP}.qzeros", lambda t: t[:, ::2], "has shape"),
        ("gptq-8-bits", f"{UP}.qzeros", lambda t: t + 1, "is off centre"),
        ("compressed", f"{UP}.weight_zero_point", None, "is missing"),
        ("compressed", f"{UP}.weight_scale", lambda t: t[:, :2], "has shape"),
        ("compressed", f"{UP}.weight_packed", lambda t: t[:, :3], "has shape"),
        ("compressed", f"{DOWN}.weight", torch.Tensor.float, "is float32, but must be float8"),
        ("compressed", f"{DOWN}.weight", with_nan, "holds NaN"),
        ("compressed", f"{DOWN}.weight_scale", lambda t: t.to(torch.uint8), "is uint8"),
    ],
)
def test_a_damaged_tensor_is_named(sources, tmp_path, source, name, change, problem):
    with editing_tensors(folder := copied(sources[source], tmp_path / "model")) as tensors:
        old = tensors.pop(name, None)
        tensors |= {name: change(old)} if change else {}
    assert_refused(f"model.safetensors: the tensor {name} {problem}", folder)


def test_codes_are_never_read_as_floats(sources, tmp_path):
    with editing_tensors(folder := copied(sources["compressed"], tmp_path / "model")) as tensors:
        del tensors[f"{DOWN}.weight_scale"]
    assert_refused(f"{DOWN}.weight is float8_e4m3fn, but no scales", folder)
    edit_json(folder / "config.json", quantization_config=None)
    assert_refused("is of a quantised format that the config does not name", folder)


def test_a_config_that_misstates_its_tensors(tmp_path):
    assert_refused("scales has shape", copied(FIXTURES / "awq", tmp_path / "a", group_size=64))
    assert_refused("has shape", copied(FIXTURES / "awq", tmp_path / "b", quant_method="gptq"))
    edit_json(copied(FIXTURES / "awq", tmp_path / "c") / "config.json", intermediate_size=96)
    assert_refused(r"gate_proj.weight has shape \[128, 64\]", tmp_path / "c")


def test_a_config_for_the_kv_cache_alone_or_for_no_tensor(zoo, tmp_path):
    configs = {"compressed-tensors": {"kv_cache_scheme": {"num_bits": 8}}, "gptq": GPTQ}
    for method, stated in configs.items():
        folder = copied(zoo.folder("llama"), tmp_path / method, **stated)
        assert opened(folder).precision.name == "float32"
        assert opened(folder, quantize=method).precision.name == "float32"  # as the launcher asks
        assert_refused("--quantize awq", folder, quantize="awq")


@pytest.mark.parametrize("quantize", ["gptq", "int4", "int8", "eetq", "fp8", "compressed-tensors"])
def test_quantize_must_name_the_checkpoints_format(tmp_path, quantize):
    shutil.copy(FIXTURES / "awq" / "config.json", tmp_path)
    pattern = f"--quantize {quantize} is not for .* already quantised, in the awq format"
    assert_refused(pattern, tmp_path, backend="cpu", quantize=quantize)


def test_fp8_names_compressed_tensors_only_if_all_of_them_are(sources):
    with pytest.raises(SetupError, match="already quantised"):
        open_model(str(sources["compressed"]), quantize="fp8")
    assert open_model(str(sources["compressed"]), quantize="compressed-tensors").quantization
