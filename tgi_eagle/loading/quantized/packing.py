"""Unsigned codes of 4 or 8 bits in int32 words, the first in the lowest bits."""

import torch
from torch import Tensor

from tgi_eagle.backends.scaled_weights import Int4Weight, ScaledInt8Weight, ScaledWeight

KINDS: dict[int, type[ScaledWeight]] = {4: Int4Weight, 8: ScaledInt8Weight}  # by bits


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def word_count(codes: int, bits: int) -> int:
    return ceil_div(codes * bits, 32)


def word_slice(codes: slice, bits: int) -> slice:
    """The words that hold these codes, the first of which starts a word."""
    return slice(codes.start * bits // 32, word_count(codes.stop, bits))


def packed_codes(words: Tensor, bits: int) -> Tensor:
    """`[rows, words]` as the bytes that `KINDS[bits]` holds. Its 8-bit codes are signed."""
    as_bytes = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return as_bytes if bits == 4 else as_bytes ^ 0x80


def unpacked_codes(words: Tensor, bits: int) -> Tensor:
    """The same, with a code in each element."""
    packed = packed_codes(words, bits)
    return Int4Weight.unpack(packed) if bits == 4 else packed.view(torch.int8)
