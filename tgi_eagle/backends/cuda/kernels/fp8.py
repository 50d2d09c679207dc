"""The KV cache's 8-bit floats, converted by their bits: GPUs before Ada have no instruction."""

import torch
import triton
import triton.language as tl

_FORMATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


def storage_of(dtype: torch.dtype) -> str:
    """A kernel's `STORAGE`, for a KV cache of this type."""
    return _FORMATS.get(dtype, "plain")


@triton.jit
def widen(stored, STORAGE: tl.constexpr):
    """Bytes to float16, exactly."""
    bits = stored.to(tl.uint16)
    if STORAGE == "e5m2":
        wide = (bits << 8).to(tl.float16, bitcast=True)
    else:
        bits = ((bits & 0x7F) << 7) | ((bits & 0x80) << 8)
        wide = (bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0).to(tl.float16)
    return wide


@triton.jit
def narrow(x, STORAGE: tl.constexpr):
    """float32 to bytes: the nearest finite value, and the even one in a tie."""
    MANTISSA: tl.constexpr = 2 if STORAGE == "e5m2" else 3
    BIAS: tl.constexpr = 15 if STORAGE == "e5m2" else 7
    LARGEST: tl.constexpr = 57344.0 if STORAGE == "e5m2" else 448.0
    DROPPED: tl.constexpr = 23 - MANTISSA
    size = tl.minimum(tl.abs(x), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    rounded = (bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED
    normal = rounded - ((127 - BIAS) << MANTISSA)
    # Adding 2^23 rounds to a whole number, here of the smallest steps, in the lowest bits.
    steps = size * (1 << (BIAS - 1 + MANTISSA)) + 8388608.0
    subnormal = steps.to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(bits < ((128 - BIAS) << 23), subnormal, normal)
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
