"""Turns a tile of codes into 16-bit floats, two at a time and by their bits.

GPUs before Ada cannot convert 8-bit floats, and converting integers would be slower than reading
them. Only loads and constants may lead to the floats: after an `arange` or a variable, Triton
passes them to the tensor cores through shared memory.
"""

import triton
import triton.language as tl


@triton.jit
def _fma(a, b, c, HALF: tl.constexpr):
    """`a * b + c` for both floats of each word. Triton's own arithmetic would take them apart."""
    CODE: tl.constexpr = (
        "fma.rn.bf16x2 $0, $1, $2, $3;" if HALF.is_bf16() else "fma.rn.f16x2 $0, $1, $2, $3;"
    )
    return tl.inline_asm_elementwise(CODE, "=r,r,r,r", [a, b, c], tl.uint32, is_pure=True, pack=1)


@triton.jit
def _subtract(a, b, HALF: tl.constexpr):
    MINUS_ONES: tl.constexpr = 0xBF80_BF80 if HALF.is_bf16() else 0xBC00_BC00
    return _fma(b, MINUS_ONES, a, HALF)


@triton.jit
def _floats(codes, FORMAT: tl.constexpr, HALF: tl.constexpr):
    """From the code in the low bits of each half of a word. One of 4 bits keeps the base added."""
    # 128 or 1024. The last bit of either is worth 1, so an integer in its low bits adds to it.
    BASES: tl.constexpr = 0x4300_4300 if HALF.is_bf16() else 0x6400_6400
    if FORMAT == "int4":
        pairs = codes & 0x000F_000F | BASES
    elif FORMAT == "int8":  # bit 7 adds 128 to either base, and in a code it is worth -128
        pairs = _subtract(codes & 0x007F_007F | BASES, codes & 0x0080_0080 | BASES, HALF)
    else:  # the same sign, exponent and mantissa, times 2^120 or 2^8 for the exponent's bias
        FACTORS: tl.constexpr = 0x7B80_7B80 if HALF.is_bf16() else 0x5C00_5C00
        sizes = (codes & 0x007F_007F) << (4 if HALF.is_bf16() else 7)
        pairs = _fma((codes << 8) & 0x8000_8000 | sizes, FACTORS, 0, HALF)
    return pairs


@triton.jit
def _plane(codes, zero, FORMAT: tl.constexpr, HALF: tl.constexpr):
    """The bits of `code - zero` `[outputs, words, 2]`, which either float holds exactly."""
    pairs = _floats(codes, FORMAT, HALF)
    if zero is not None:
        pairs = _subtract(pairs, _floats(zero, FORMAT, HALF), HALF)
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))


@triton.jit
def _load_scales(scales, index):
    """Triton fetches a load ahead of its turn in a loop only if it has 32 bits or more."""
    if scales.dtype.element_ty.is_fp32():
        scale = tl.load(scales + index)
    else:
        bits = tl.load(scales.to(tl.pointer_type(tl.uint32)) + index // 2) >> index % 2 * 16
        scale = bits.to(tl.uint16).to(scales.dtype.element_ty, bitcast=True).to(tl.float32)
    return scale


@triton.jit
def unpack(words, zeros, DTYPE: tl.constexpr, FORMAT: tl.constexpr, STEP: tl.constexpr):
    """`code - zero` `[lines, STEP]`, from pointers to `[lines, words]`, and `[lines]` or None."""
    HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
    LINES: tl.constexpr = words.shape[0]
    tile = tl.load(words).to(tl.uint32, bitcast=True)
    zero = None
    if zeros is not None:
        zero = tl.load(zeros).to(tl.uint32, bitcast=True)[:, None]
    elif FORMAT == "int4":
        zero = tl.full([LINES, 1], 0x0008_0008, tl.uint32)

    if FORMAT == "int4":
        even = tl.join(_plane(tile, zero, FORMAT, HALF), _plane(tile >> 8, zero, FORMAT, HALF))
        odd = tl.join(_plane(tile >> 4, zero, FORMAT, HALF), _plane(tile >> 12, zero, FORMAT, HALF))
        planes = tl.join(even, odd).permute(0, 3, 4, 1, 2)
    else:
        planes = tl.join(_plane(tile, zero, FORMAT, HALF), _plane(tile >> 8, zero, FORMAT, HALF))
        planes = planes.permute(0, 3, 1, 2)
    # With the reshape last, Triton fails to compile small tiles for Blackwell.
    return planes.reshape(LINES, STEP).to(HALF, bitcast=True).to(DTYPE)


@triton.jit
def load_tile(
    words,  # these three as in `TiledWeight`
    scales,
    zeros,
    block,
    step,
    steps,
    group_steps,
    DTYPE: tl.constexpr,
    FORMAT: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """`code - zero` `[BLOCK_N, STEP]` in `DTYPE`, and the scales `[BLOCK_N]` in float32."""
    WORDS: tl.constexpr = STEP // 8 if FORMAT == "int4" else STEP // 4
    output = tl.arange(0, BLOCK_N)
    words += (block.to(tl.int64) * steps + step) * (BLOCK_N * WORDS)
    tile = words + output[:, None] * WORDS + tl.arange(0, WORDS)[None, :]
    group = block.to(tl.int64) * tl.cdiv(steps, group_steps) + step // group_steps
    own_zeros = None if zeros is None else zeros + group * BLOCK_N + output
    values = unpack(tile, own_zeros, DTYPE, FORMAT, STEP)
    return values, _load_scales(scales + group * BLOCK_N, output)
