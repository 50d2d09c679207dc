import pytest
import torch

from tgi_eagle.backends.joining import join_weights
from tgi_eagle.backends.scaled_weights import Fp8Weight, Int4Weight, ScaledInt8Weight
from tgi_eagle.backends.weight_types import DenseWeight

GROUPS = {
    "of 128, the last shorter": torch.arange(320) // 128,
    "one": torch.zeros(76),
    "of 16": torch.arange(80) // 16,
    "scattered": torch.randperm(256, generator=torch.Generator().manual_seed(0)) // 64,
}


def drawn(kind, group_ids, has_zeros):
    """A weight, and its values."""
    torch.manual_seed(0)
    shape, groups, group_ids = (6, len(group_ids)), (6, int(group_ids.max()) + 1), group_ids.long()
    scales = torch.rand(groups).half()
    if kind is Fp8Weight:
        codes, zeros = torch.randn(shape).to(torch.float8_e4m3fn), None
    else:
        low, high, dtype = (0, 16, torch.uint8) if kind is Int4Weight else (-128, 128, torch.int8)
        codes = torch.randint(low, high, shape, dtype=dtype)
        zeros = torch.randint(low, high, groups, dtype=dtype) if has_zeros else None
    offsets = kind.default_zero if zeros is None else zeros[:, group_ids].float()
    values = (codes.float() - offsets) * scales[:, group_ids].float()
    return kind.from_codes(codes, scales, zeros, group_ids), values


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("kind", [Int4Weight, ScaledInt8Weight, Fp8Weight])
def test_any_groups_and_any_cut_keep_the_values(kind, groups):
    (weight, values), (plain, others) = (drawn(kind, GROUPS[groups], has) for has in (True, False))
    assert torch.equal(weight.dequantize(), values)
    assert torch.equal(kind.concat([weight, plain]).dequantize(), torch.cat([values, others]))
    for inputs in (slice(64, None), slice(0, 38), slice(38, None)):
        part = weight.shard(slice(1, 4), inputs)
        assert torch.equal(part.dequantize(), values[1:4, inputs])
        assert part.group_size % 32 == part.columns % 32 == 0


def test_groups_in_order_need_no_reordering_of_the_inputs():
    weight, _ = drawn(Int4Weight, GROUPS["of 128, the last shorter"], has_zeros=False)
    assert (weight.input_ids, weight.group_size, weight.codes.shape) == (None, 128, (6, 160))
    part = weight.shard(slice(None), slice(64, None))
    assert (part.input_ids, part.group_size) == (None, 64)


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("kind", [Int4Weight, ScaledInt8Weight, Fp8Weight])
def test_padding_adds_zeros(kind, groups):
    weight, values = drawn(kind, GROUPS[groups], has_zeros=True)
    padded = weight.padded(8, weight.inputs + 4).dequantize()
    assert torch.equal(padded, torch.nn.functional.pad(values, (0, 4, 0, 2)))


_INPUTS = torch.arange(256)


@pytest.mark.parametrize(
    ("kind", "group_ids", "joined_kind"),
    [
        (Int4Weight, _INPUTS // 96, Int4Weight),
        (Int4Weight, torch.zeros(256), Int4Weight),
        (ScaledInt8Weight, _INPUTS // 128, ScaledInt8Weight),
        (Int4Weight, _INPUTS % 8, DenseWeight),
        (Fp8Weight, _INPUTS // 64, DenseWeight),
    ],
)
def test_a_fused_layer_stays_quantised_if_it_can(kind, group_ids, joined_kind):
    (first, values), (second, more) = (
        drawn(Int4Weight, _INPUTS // 64, True),
        drawn(kind, group_ids, False),
    )
    joined = join_weights([first, second])
    assert type(joined) is joined_kind
    assert torch.equal(joined.dequantize(), torch.cat([values, more]))
