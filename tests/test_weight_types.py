"""Concatenating and sharding a weight does the same to the matrix that it stands for."""

from functools import partial

import pytest
import torch

from tgi_eagle.backends.reference import ReferenceBackend
from tgi_eagle.backends.weight_types import DenseWeight, Int8Weight

ALL = slice(None)
to_int8 = partial(Int8Weight.quantize, stride=4)


def dense(outputs):
    return DenseWeight(torch.randn(outputs, 10).bfloat16())


@pytest.mark.parametrize("convert", [lambda weight: weight, to_int8], ids=["dense", "int8"])
def test_concat_and_shard(convert):
    parts = [convert(dense(outputs)) for outputs in (8, 16, 5)]
    whole, matrix = parts[0].concat(parts), torch.cat([part.dequantize() for part in parts])
    assert whole.shape == (29, 10)
    assert torch.equal(whole.dequantize(), matrix)
    for part in ((slice(8, 21), ALL), (ALL, slice(3, 7)), (slice(24, None), slice(1))):
        assert torch.equal(whole.shard(*part).dequantize(), matrix[part])


def test_int8_is_within_half_a_step():
    weight = dense(29)
    weight.values[3] = 0
    rounded = to_int8(weight)
    error = (rounded.dequantize() - weight.dequantize()).abs()
    assert (error <= 0.5001 * weight.dequantize().abs().amax(1, keepdim=True) / 126 + 1e-20).all()


def test_int8_refuses_to_part_its_pairs():
    with pytest.raises(ValueError, match="whole blocks"):
        Int8Weight.concat([to_int8(dense(5)), to_int8(dense(8))])
    with pytest.raises(ValueError, match="where a block does"):
        to_int8(dense(16)).shard(slice(4, 12), ALL)


def test_a_backend_without_an_int8_kernel_keeps_a_weight_dense():
    weight = dense(8)
    assert ReferenceBackend().quantize(weight) is weight
