import torch

from tests.support.compile_cases import meta
from tgi_eagle.backends.base import Projection
from tgi_eagle.backends.cuda.scaled import MAX_FUSED_ROWS, ScaledProduct
from tgi_eagle.backends.scaled_weights import Fp8Weight, Int4Weight, ScaledInt8Weight

_CODES = {Int4Weight: torch.uint8, ScaledInt8Weight: torch.int8, Fp8Weight: torch.float8_e4m3fn}


def scaled_product(
    kind, group, scales, has_zeros=False, dtype=torch.bfloat16, outputs=4096, has_bias=False
):
    inputs, groups = 4096, 4096 // group
    codes = meta(outputs, inputs // 2 if kind is Int4Weight else inputs, dtype=_CODES[kind])
    zeros = meta(outputs, groups, dtype=codes.dtype) if has_zeros else None
    weight = kind(codes, meta(outputs, groups, dtype=scales), zeros, inputs, group)
    projection = Projection(weight, meta(outputs) if has_bias else None)
    return ScaledProduct(weight, projection, codes.device, dtype, 132)


def usual():
    scaled_product(Int4Weight, 32, torch.float16)(meta(1, 4096), None)  # --quantize int4
    awq = scaled_product(Int4Weight, 128, torch.float16, has_zeros=True, has_bias=True)
    awq(meta(64, 4096), None)
    awq(meta(MAX_FUSED_ROWS + 1, 4096), None)
    fp8 = scaled_product(Fp8Weight, 4096, torch.float32, dtype=torch.float16, outputs=152064)
    fp8(meta(32, 4096, dtype=torch.float16), None)
    fp8.weights_of(meta(3, dtype=torch.int64))


def wide():
    """Each size of tile, with and without zeros. The other choices take turns."""
    tiles = [(Int4Weight, 32), (Int4Weight, 64), (Int4Weight, 128)]
    tiles += [(kind, group) for kind in (ScaledInt8Weight, Fp8Weight) for group in (32, 4096)]
    cases = [(*tile, False) for tile in tiles] + [(*tile, True) for tile in tiles[:-2]]
    types = (torch.bfloat16, torch.float16, torch.float32)
    for n, (kind, group, has_zeros) in enumerate(cases):
        outputs, has_bias = 4096 + (n % 4 == 3), n % 5 < 2
        own = scaled_product(kind, group, types[n % 3], has_zeros, types[n % 2], outputs, has_bias)
        own.warm_up()
        own.weights_of(meta(3, dtype=torch.int64))
