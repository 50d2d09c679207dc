"""Finds a checkpoint's quantised modules by their tensors, so that float ones may be among them."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tgi_eagle.layers.weights import QuantizedMatrix, StoredTensor, TensorSlice, Weights
from tgi_eagle.loading.quantized.base import FLOATS, Format, Module, dtype_name

# What may stand beside a quantised matrix and not change it.
_HARMLESS = re.compile(r"bias|(input|output|activation|q|k|v|kv|prob)_(scale|zero_point)")
# What tells that a module's weight is not what it seems, in any format that we know of.
_TELLTALE = re.compile(
    r"q(weight|zeros)|scales|g_idx|SCB|absmax|pre_quant_scale|bitmask"
    r"|weight_(packed|zero_point|g_idx|global_scale|scale\w*)"
)
_ELEMENTS_AT_ONCE = 1 << 22  # while dequantising, which makes several float32 copies


def with_quantized_modules(weights: Weights, stated: Format | None) -> Weights:
    """A quantised module's tensors give way to a `weight` that is dequantised as it is read."""
    by_module: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in weights.stored.items():
        module_name, _, key = name.rpartition(".")
        by_module[module_name][key] = tensor

    stored, matrices = dict(weights.stored), {}
    for name, tensors in by_module.items():
        module = Module(weights.source, name, tensors)
        if stated is None or not stated.tensor_keys & tensors.keys():
            if odd := next(filter(_TELLTALE.fullmatch, tensors), None):
                raise module.error(odd, "is of a quantised format that the config does not name")
            if "weight" in module:
                floats = partial(_read_floats, module)
                stored[f"{name}.weight"] = StoredTensor(module.shape("weight"), floats)
            continue
        for key in tensors.keys() - stated.tensor_keys - {"weight"}:
            if not _HARMLESS.fullmatch(key):
                raise module.error(key, f"is not part of the {stated.method} format")
        matrices[name] = matrix = stated.matrix(module)
        for key in stated.tensor_keys:
            stored.pop(f"{name}.{key}", None)
        stored[f"{name}.weight"] = StoredTensor(matrix.shape, partial(_dequantized, matrix))
    return replace(weights, stored=stored, quantized=matrices)


def _read_floats(module: Module, part: TensorSlice) -> Tensor:
    tensor = module.tensors["weight"].read(part)
    if tensor.dtype not in (*FLOATS, torch.float64):
        problem = "but no scales of a format that the config names are stored with it"
        raise module.error("weight", f"is {dtype_name(tensor.dtype)}, {problem}")
    return tensor


def _dequantized(matrix: QuantizedMatrix, part: TensorSlice) -> Tensor:
    outputs, inputs = (*part, slice(None), slice(None))[:2]
    rows, columns = range(matrix.shape[0])[outputs], range(matrix.shape[1])[inputs]
    values = torch.empty(len(rows), len(columns), dtype=torch.float32)
    step = 1 + _ELEMENTS_AT_ONCE // len(columns)
    for start in range(0, len(rows), step):
        own = rows[start : start + step]
        values[start : start + step] = matrix.read(slice(own.start, own.stop), inputs).dequantize()
    return values
