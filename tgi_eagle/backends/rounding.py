"""Rounds a float matrix `[outputs, inputs]` to a scaled weight, as `--quantize` does at load."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.scaled_weights import COLUMN_BLOCK, Fp8Weight, Int4Weight, ScaledInt8Weight

INT4_GROUP_SIZE = 32
INT4_BYTES = 4.5 / 8  # of a weight, with its share of the scale
INT8_GROUP_SIZE = 128
INT8_BYTES = 8.25 / 8
_INT4_EXTREMES = (-7.2, -7.8, -8.4)  # where a group's largest value is tried; -8 is the last code
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_TINY = 1e-30  # stands in for a divisor of 0
_ELEMENTS_AT_ONCE = 1 << 17  # so that the float32 copies stay in the cache
_GPU_ELEMENTS_AT_ONCE = 1 << 24  # so that launches are few

# From float32 `[rows, groups, group_size]` to packed codes `[rows, ...]` and `[rows, groups]`.
Rounder = Callable[[Tensor], tuple[Tensor, Tensor]]


def round_to_int4(values: Tensor) -> Int4Weight:
    codes, scales = _in_blocks(values, INT4_GROUP_SIZE, _int4_groups)
    return Int4Weight(codes, scales, None, values.shape[1], INT4_GROUP_SIZE)


def round_to_int8(values: Tensor) -> ScaledInt8Weight:
    codes, scales = _in_blocks(values, INT8_GROUP_SIZE, _int8_groups)
    return ScaledInt8Weight(codes, scales, None, values.shape[1], INT8_GROUP_SIZE)


def round_to_fp8(values: Tensor) -> Fp8Weight:
    """With a scale for each output."""
    inputs = values.shape[1]
    columns = inputs + -inputs % COLUMN_BLOCK
    codes, scales = _in_blocks(values, columns, _fp8_groups)
    return Fp8Weight(codes, scales, None, inputs, columns)


def _in_blocks(values: Tensor, group_size: int, rounder: Rounder) -> tuple[Tensor, Tensor]:
    outputs, inputs = values.shape
    at_once = _ELEMENTS_AT_ONCE if values.is_cpu else _GPU_ELEMENTS_AT_ONCE
    columns, rows = inputs + -inputs % COLUMN_BLOCK, 1 + at_once // inputs
    for start in range(0, outputs, rows):
        block = functional.pad(values[start : start + rows].float(), (0, -inputs % group_size))
        own_codes, own_scales = rounder(block.view(len(block), -1, group_size))
        own_codes = own_codes[:, :columns]
        if start == 0:
            codes = own_codes.new_empty(outputs, own_codes.shape[1])
            scales = own_scales.new_empty(outputs, own_scales.shape[1])
        codes[start : start + rows], scales[start : start + rows] = own_codes, own_scales
    return codes, scales


def _int4_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Of a few roundings, the one with the least squared error once its scale is fitted.

    A scale may be negative, so that a group's largest value is on the side with more codes.
    """
    least, most = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    extremes = torch.where(most > -least, most, least)
    units = groups / _nonzero(extremes)
    best_fits, factors = torch.zeros_like(extremes), torch.zeros_like(extremes)
    for extreme in _INT4_EXTREMES:
        codes = (units * extreme).round_().clamp_(-8, 7)
        overlaps = (codes * units).sum(2, keepdim=True)
        fitted = overlaps / codes.mul_(codes).sum(2, keepdim=True).clamp_(min=1)
        fits = fitted * overlaps
        factors = torch.where(fits > best_fits, fitted, factors)
        best_fits = torch.maximum(fits, best_fits)
    scales = (factors * extremes).half()
    codes = (groups / _nonzero(scales.float())).round_().clamp_(-8, 7).flatten(1)
    packed = torch.add(codes[:, 0::2], codes[:, 1::2], alpha=16).add_(0x88)
    return packed.to(torch.uint8), scales[:, :, 0]


def _int8_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = groups.abs().amax(2, keepdim=True) / 127
    return (groups / _nonzero(scales)).round_().to(torch.int8).flatten(1), scales[:, :, 0]


def _fp8_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = groups.abs().amax(2, keepdim=True) / _FP8_MAX
    codes = (groups / _nonzero(scales)).clamp_(-_FP8_MAX, _FP8_MAX)
    return codes.to(torch.float8_e4m3fn).flatten(1), scales[:, :, 0]


def _nonzero(divisors: Tensor) -> Tensor:
    return torch.where(divisors == 0, _TINY, divisors)
