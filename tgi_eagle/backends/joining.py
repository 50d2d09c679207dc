"""Stacks the weights of a fused layer, which a checkpoint may have quantised differently."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch

from tgi_eagle.backends.scaled_weights import Int4Weight, ScaledInt8Weight, ScaledWeight
from tgi_eagle.backends.weight_types import DenseWeight, Int16Weight, Weight

logger = logging.getLogger(__name__)

_MOST_GROWTH = 2  # of the columns, by padding, when groups are split to suit all the parts


def join_weights(parts: Sequence[Weight]) -> Weight:
    """One weight whose outputs are those of `parts`, quantised if one type can hold them all."""
    scaled = [part for part in parts if isinstance(part, ScaledWeight)]
    if not scaled:
        return parts[0].concat(parts)
    kinds = {type(part) for part in parts}
    if kinds == {Int4Weight, ScaledInt8Weight}:
        return join_weights([_in_8_bits(part) for part in scaled])
    if len(kinds) == 1 and (alike := _with_common_groups(scaled)):
        return alike[0].concat(alike)

    if len(kinds) == 1:
        _warn_once("order their inputs differently")
    else:
        _warn_once("mix FP8 and integers" if len(scaled) == len(parts) else "are partly floats")
    values = torch.cat([part.dequantize() for part in parts])
    for part in parts:
        if isinstance(part, Int16Weight):
            return Int16Weight.quantize(values, part.group_size)
    return DenseWeight(values)


def _in_8_bits(weight: ScaledWeight) -> ScaledWeight:
    if not isinstance(weight, Int4Weight):
        return weight
    codes, zeros = weight.unpacked().to(torch.int8) - 8, weight.zeros
    zeros = None if zeros is None else zeros.to(torch.int8) - 8
    return ScaledInt8Weight(**vars(replace(weight, codes=codes, zeros=zeros)))


def _with_common_groups(parts: list[ScaledWeight]) -> list[ScaledWeight] | None:
    """Two inputs then share a group if they share one in every part."""
    if all(part.has_groups_of(parts[0]) for part in parts):
        return parts
    all_ids = torch.stack([part.group_of_each_input() for part in parts], dim=1)
    group_ids = all_ids.unique(dim=0, return_inverse=True)[1]
    most_columns = _MOST_GROWTH * max(part.columns for part in parts)
    if ScaledWeight.columns_for(group_ids) > most_columns:
        return None
    return [part.regrouped(group_ids) for part in parts]


@cache
def _warn_once(cause: str) -> None:
    logger.warning(
        "Some layers whose products are fused (q, k and v, or gate and up) %s, "
        "so they are held dequantised and take more memory",
        cause,
    )
