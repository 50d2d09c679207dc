"""Precisions: the types of weight, and so the arithmetic, that a model's linear layers get."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_eagle.backends.base import Backend
from tgi_eagle.backends.rounding import round_to_fp8, round_to_int4, round_to_int8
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
    weight_bytes: float = 2  # of a checkpoint's own 16 bits, unless the options say otherwise
    decoder: WeightType = DenseWeight
    head: WeightType = DenseWeight
    tower: WeightType = DenseWeight
    projector: WeightType = DenseWeight  # and the patch embedding


# Smaller groups are more precise and slower. A tower is bound by arithmetic, and a decoder's
# outliers make most of the error.
INT16 = Precision(
    "int16",
    decoder=partial(Int16Weight.quantize, group_size=192),
    head=partial(Int16Weight.quantize, group_size=192),
    tower=partial(Int16Weight.quantize, group_size=768),
    projector=partial(Int16Weight.quantize, group_size=192),
)
INT8 = Precision(
    "int8",
    weight_bytes=1,
    decoder=partial(Int8Weight.quantize, group_size=64),
    head=partial(Int8Weight.quantize, group_size=64),
    tower=partial(Int8Weight.quantize, group_size=768),
    projector=INT16.projector,  # a hundredth of the work
)


def choose_precision(options: ModelOptions, backend: Backend) -> Precision:
    _check_dtype(options.dtype, backend)
    usual = _usual_precision(options.dtype, backend)
    if not options.quantize:
        return usual
    # Towers are bound by arithmetic, so smaller weights alone would gain them nothing.
    if options.quantize == "int4":
        return usual._replace(
            name="int4", weight_bytes=4.5 / 8, decoder=round_to_int4, head=round_to_int8
        )
    if options.quantize == "fp8":
        return usual._replace(name="fp8", weight_bytes=1, decoder=round_to_fp8, head=round_to_fp8)
    if options.quantize != "int8":
        raise SetupError(f"--quantize {options.quantize} is not supported; int8, int4 and fp8 are")
    if options.dtype is not None:
        raise SetupError("--quantize int8 and --dtype each set the precision; give one of them")
    if not backend.has_integer_kernels:
        raise SetupError(f"--quantize int8 needs the cpu backend, and this is {backend.name}")
    return INT8


def _usual_precision(dtype: str | None, backend: Backend) -> Precision:
    if dtype is None and backend.prefers_int16:
        return INT16
    name = str(backend.dtype).removeprefix("torch.")
    return Precision(name, weight_bytes=4 if dtype == "float32" else 2)


def _check_dtype(dtype: str | None, backend: Backend) -> None:
    if dtype == "int16":
        raise SetupError(
            "--dtype is not int16: leave it out, and a CPU uses that where it is faster"
        )
    if dtype in ("int8", "int4", "fp8"):
        raise SetupError(f"--dtype is not {dtype}: give --quantize {dtype}")
    if dtype not in DTYPES or (dtype == "float16" and not backend.is_async):
        raise SetupError(f"--dtype {dtype} is not for a CPU; choose bfloat16 or float32")
