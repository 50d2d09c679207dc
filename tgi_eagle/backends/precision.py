"""Precisions: the types of weight, and so the arithmetic, that a model's linear layers get."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tgi_eagle.backends.base import Backend
from tgi_eagle.backends.rounding import (
    INT4_BYTES,
    INT4_GROUP_SIZE,
    INT8_BYTES,
    INT8_GROUP_SIZE,
    round_to_fp8,
    round_to_int4,
    round_to_int8,
)
from tgi_eagle.backends.weight_types import DenseWeight, Int8Weight, Int16Weight, Weight
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import ModelOptions

WeightType = Callable[[Tensor], Weight]  # from a stored `[outputs, inputs]`

# What `--dtype` rounds a checkpoint's tensors to.
DTYPES = {
    None: None,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}


class Precision(NamedTuple):
    name: str
    arithmetic: str  # the name that it would have with float weights
    weight_bytes: float = 2  # of a checkpoint's own 16 bits, unless the options say otherwise
    decoder: WeightType = DenseWeight
    head: WeightType = DenseWeight
    tower: WeightType = DenseWeight
    projector: WeightType = DenseWeight  # and the patch embedding
    quantize: str | None = None  # what the decoder's weights are rounded to as they load
    rounded_together: int = 1  # inputs of the decoder that share a scale, however many ranks


# Smaller groups are more precise and slower. A tower is bound by arithmetic, and a decoder's
# outliers make most of the error.
INT16 = Precision(
    name="int16",
    arithmetic="int16",
    decoder=partial(Int16Weight.quantize, group_size=192),
    head=partial(Int16Weight.quantize, group_size=192),
    tower=partial(Int16Weight.quantize, group_size=768),
    projector=partial(Int16Weight.quantize, group_size=192),
)
INT8 = Precision(
    name="int8",
    arithmetic="int8",
    quantize="int8",
    weight_bytes=1,
    decoder=partial(Int8Weight.quantize, group_size=64),
    head=partial(Int8Weight.quantize, group_size=64),
    tower=partial(Int8Weight.quantize, group_size=768),
    projector=INT16.projector,  # a hundredth of the work
)


# Only the decoder's weights are rounded, and not its activations. A tower is bound by arithmetic,
# so it would gain nothing.
_WEIGHT_ONLY: dict[str, dict[str, Any]] = {
    "int4": {
        "weight_bytes": INT4_BYTES,
        "decoder": round_to_int4,
        "head": round_to_int8,
        "rounded_together": INT4_GROUP_SIZE,
    },
    "int8": {
        "weight_bytes": INT8_BYTES,
        "decoder": round_to_int8,
        "head": round_to_int8,
        "rounded_together": INT8_GROUP_SIZE,
    },
    "fp8": {
        "weight_bytes": 1,
        "decoder": round_to_fp8,
        "head": round_to_int8,  # as small, and closer
        "rounded_together": sys.maxsize,
    },
}
AT_LOAD = ("int8", "int4", "fp8", "eetq")  # values of `--quantize`; the last is TGI's for 8 bits


def choose_precision(options: ModelOptions, backend: Backend) -> Precision:
    """For a checkpoint of floats."""
    _check_dtype(options.dtype, backend)
    usual, name = _usual_precision(options.dtype, backend), options.quantize
    if not name:
        return usual
    if name not in AT_LOAD:
        raise SetupError(
            f"--quantize {name} is not supported; int8, int4 and fp8 are, "
            "and a quantised checkpoint needs no flag"
        )
    if name in ("int8", "eetq") and backend.has_integer_kernels:
        if options.dtype is not None:
            raise SetupError(
                f"--quantize {name} and --dtype each set the precision; give one of them"
            )
        return INT8
    if name == "int8":
        raise SetupError(
            f"--quantize int8 needs the cpu backend, and this is {backend.name}; "
            "eetq rounds the weights alone to 8 bits"
        )
    name = "int8" if name == "eetq" else name
    return usual._replace(name=name, quantize=name, **_WEIGHT_ONLY[name])


def _usual_precision(dtype: str | None, backend: Backend) -> Precision:
    if dtype is None and backend.prefers_int16:
        return INT16
    name = str(backend.dtype).removeprefix("torch.")
    return Precision(name, name, weight_bytes=4 if dtype == "float32" else 2)


def _check_dtype(dtype: str | None, backend: Backend) -> None:
    if dtype == "int16":
        raise SetupError(
            "--dtype is not int16: leave it out, and a CPU uses that where it is faster"
        )
    if dtype in ("int8", "int4", "fp8"):
        raise SetupError(f"--dtype is not {dtype}: give --quantize {dtype}")
    if dtype not in DTYPES or (dtype == "float16" and not backend.is_async):
        raise SetupError(f"--dtype {dtype} is not for a CPU; choose bfloat16 or float32")
