"""Concatenating and sharding a weight does the same to the matrix that it stands for."""

from functools import partial

import pytest
import torch

from tgi_eagle.backends.weight_types import DenseWeight, Int8Weight, Int16Weight, hadamard

ALL = slice(None)
TYPES = {
    "dense": DenseWeight,
    "int16": partial(Int16Weight.quantize, group_size=128),
    "int8": partial(Int8Weight.quantize, group_size=128),
}


def matrix(outputs):
    return torch.randn(outputs, 300).bfloat16()


@pytest.mark.parametrize("name", TYPES)
def test_concat_and_shard(name):
    parts = [TYPES[name](matrix(outputs)) for outputs in (8, 16, 5)]
    whole, expected = parts[0].concat(parts), torch.cat([part.dequantize() for part in parts])
    assert whole.shape == (29, 300)
    torch.testing.assert_close(whole.dequantize(), expected)
    for part in ((slice(7, 21), ALL), (ALL, slice(128, 256)), (slice(24, None), slice(128, None))):
        torch.testing.assert_close(whole.shard(*part).dequantize(), expected[part])


@pytest.mark.parametrize(("name", "error"), [("int16", 6e-5), ("int8", 0.01)])
def test_what_rounding_loses_at_any_magnitude(name, error):
    values = matrix(29).double() * torch.logspace(-20, 20, 29)[:, None]
    values[3] = 0
    lost = (TYPES[name](values).dequantize() - values).norm(dim=1)
    assert (lost <= error * values.norm(dim=1)).all()


def test_a_group_is_not_cut_or_joined_to_another_size():
    weight = TYPES["int8"](matrix(4))
    with pytest.raises(ValueError, match="groups are alike"):
        Int8Weight.concat([weight, Int8Weight.quantize(matrix(4), 64)])
    for inputs in (slice(64, 128), slice(0, 200)):
        with pytest.raises(ValueError, match="whole groups"):
            weight.shard(ALL, inputs)
    for size in (0, 96, 2048):
        with pytest.raises(ValueError, match="multiple of 64 inputs, up to 1024"):
            Int16Weight.quantize(matrix(4), size)


def test_the_hadamard_transform_is_orthogonal_and_spreads_a_mean():
    assert torch.equal(hadamard() @ hadamard().T, 64 * torch.eye(64))
    assert (torch.ones(64) @ hadamard()).abs().unique().tolist() == [8]
