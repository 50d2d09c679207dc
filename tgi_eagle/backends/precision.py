"""Precisions: the types of weight, and so the arithmetic, that a model's linear layers get."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from tgi_eagle.backends.base import Backend
from tgi_eagle.backends.weight_types import DenseWeight, Int8Weight, Int16Weight, Weight
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import ModelOptions

WeightType = Callable[[Tensor], Weight]  # from a stored `[outputs, inputs]`


class Precision(NamedTuple):
    name: str
    decoder: WeightType = DenseWeight  # and its head
    tower: WeightType = DenseWeight
    projector: WeightType = DenseWeight  # and the patch embedding


# Smaller groups are more precise and slower. A tower is bound by arithmetic, and a decoder's
# outliers make most of the error.
INT16 = Precision(
    "int16",
    decoder=partial(Int16Weight.quantize, group_size=192),
    tower=partial(Int16Weight.quantize, group_size=768),
    projector=partial(Int16Weight.quantize, group_size=192),
)
INT8 = Precision(
    "int8",
    decoder=partial(Int8Weight.quantize, group_size=64),
    tower=partial(Int8Weight.quantize, group_size=768),
    projector=INT16.projector,  # a hundredth of the work
)


def choose_precision(options: ModelOptions, backend: Backend) -> Precision:
    if options.quantize is None:
        if options.dtype is None and backend.prefers_int16:
            return INT16
        return Precision(str(backend.dtype).removeprefix("torch."))
    if options.quantize != "int8":
        raise SetupError(f"--quantize {options.quantize} is not supported; int8 is")
    if options.dtype is not None:
        raise SetupError("--quantize and --dtype each set the precision; give one of them")
    if not backend.has_integer_kernels:
        raise SetupError(f"--quantize int8 needs the cpu backend, and this is {backend.name}")
    return INT8
