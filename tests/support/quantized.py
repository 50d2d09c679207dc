"""Tiny quantised checkpoints, written by their formats' own libraries."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import chat_parts, edit_json, model_class
from tests.support.driving import answer, make_engine, make_request
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.builder import open_target

FIXTURES = Path(__file__).parent.parent / "fixtures" / "auto-round"  # see peers/auto_round_cases.py
RECORDED = "logits.safetensors"  # of the greedy answer to PARTS, as the writer reads its files
PARTS = chat_parts(0)


def opened(folder, backend="reference", **options):
    return open_target(ModelOptions(str(folder), backend=backend, **options))


def logits_of(target, parts=PARTS, tokens=6):
    return torch.stack(answer(make_engine(target), make_request(target, parts, tokens)).logits)


def assert_matches_the_record(target, folder, error=2e-4):
    expected = load_file(folder / RECORDED)["logits"]
    torch.testing.assert_close(logits_of(target), expected, atol=error, rtol=0)


def assert_matches(target, oracle, parts=PARTS, error=2e-4):
    logits = logits_of(target, parts)
    expected = oracle.run(parts, logits.argmax(1)[:-1].tolist()).logits[-len(logits) :]
    torch.testing.assert_close(logits, expected, atol=error, rtol=0)


def copied(source, folder, **settings):
    """With some settings of its `quantization_config` changed."""
    shutil.copytree(source, folder)
    stated = json.loads((folder / "config.json").read_text()).get("quantization_config", {})
    edit_json(folder / "config.json", quantization_config=stated | settings)
    return folder


@contextmanager
def editing_tensors(folder):
    tensors = load_file(folder / "model.safetensors")
    yield tensors
    (folder / "model.safetensors").unlink()  # it is still mapped
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})


def scheme(*targets, activations=None, **weights):
    return {"targets": list(targets), "weights": weights, "input_activations": activations}


@torch.no_grad()
def save_compressed(source, folder, family, schemes, ignore=(), **saving):
    """Has compressed-tensors round a float checkpoint to the nearest codes, and save it."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model = model_class(family).from_pretrained(source, dtype=torch.float32)
    groups = {f"group_{index}": each for index, each in enumerate(schemes)}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=list(ignore))
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if own := getattr(module, "quantization_scheme", None):
            blocks = _in_blocks(module.weight, own.weights)
            scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), own.weights)
            module.weight_scale.copy_(scales.view_as(module.weight_scale))
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.copy_(zeros.view_as(module.weight_zero_point))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    model.save_pretrained(folder, **saving)
    compressor.update_config(folder)
    return folder


def _in_blocks(weight, rounding):
    """`[rows of blocks, block's outputs, columns of blocks, block's inputs]`."""
    outputs, inputs = (
        rounding.block_structure
        or {
            "tensor": weight.shape,
            "channel": (1, weight.shape[1]),
            "group": (1, rounding.group_size),
        }[rounding.strategy]
    )
    padding = (0, -weight.shape[1] % inputs, 0, -len(weight) % outputs)
    padded = torch.nn.functional.pad(weight, padding)
    return padded.view(len(padded) // outputs, outputs, -1, inputs)
