"""What `--quantize int4` and `fp8` make of a matrix."""

import pytest
import torch

from tgi_eagle.backends.rounding import round_to_fp8, round_to_int4, round_to_int8


def matrix(inputs):
    """More rows than are rounded at once, of very different sizes, and one of zeros."""
    values = torch.randn(600, inputs, generator=torch.Generator().manual_seed(0))
    values *= torch.logspace(-3, 2, 600)[:, None]
    values[7] = 0
    return values.bfloat16()


@pytest.mark.parametrize("inputs", [256, 300])
@pytest.mark.parametrize(
    ("rounded", "bits", "error"),
    [(round_to_int4, 4.5, 0.11), (round_to_int8, 8.25, 0.01), (round_to_fp8, 8.125, 0.035)],
)
def test_every_row_is_close_and_padding_is_blank(rounded, bits, error, inputs):
    values = matrix(inputs)
    weight = rounded(values)
    lost = (weight.dequantize() - values).norm(dim=1)
    assert (lost <= error * values.float().norm(dim=1)).all()
    assert weight.columns == inputs + -inputs % 32
    assert (weight.unpacked()[:, inputs:].float() == weight.default_zero).all()
    if inputs == 256:
        assert 8 * (weight.codes.nbytes + weight.scales.nbytes) == bits * values.numel()


def test_int4_is_closer_than_scaling_by_the_largest_value():
    values = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    groups = values.view(-1, 32)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain = (groups / scales).round().clamp(-8, 7) * scales - groups
    assert (round_to_int4(values).dequantize() - values).norm() < 0.97 * plain.norm()
