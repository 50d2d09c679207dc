"""Importing this makes Triton's interpreter faster, mends version 3.6's, and adds to it.

It gains bfloat16's rounding and matrix product, and the two lines of PTX that the kernels have.
"""

from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch

with suppress(ImportError):
    import triton
    import triton.language as tl
    from triton.runtime import interpreter

    # It does every int32 operation again in int64, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    _call, _called = interpreter.InterpretedFunction.__call__, set()

    def _call_patching_once(function, *args, **kwargs):
        """It patches the language anew whenever a kernel calls a function, and never undoes it."""
        if function in _called:
            return function.rewrite()(*args, **kwargs)
        _called.add(function)
        return _call(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = _call_patching_once

    _cast, _dot = builder.cast_impl, builder.create_dot
    _PAIRS = {
        "fma.rn.f16x2 $0, $1, $2, $3;": torch.float16,
        "fma.rn.bf16x2 $0, $1, $2, $3;": torch.bfloat16,
    }

    def _viewed(handle, dtype):
        return torch.from_numpy(np.array(handle.data, order="C").reshape(-1)).view(dtype)

    def _handle(tensor, bits, like, dtype):
        return interpreter.TensorHandle(tensor.view(bits).numpy().reshape(like.data.shape), dtype)

    def _cast_to_nearest(source, dtype):
        """Its own drops the last bits of a bfloat16."""
        types = (source.dtype.scalar, dtype.scalar)
        if types == (tl.float32, tl.bfloat16):
            rounded = _viewed(source, torch.float32).bfloat16()
            return _handle(rounded, torch.uint16, source, tl.bfloat16)
        if types == (tl.bfloat16, tl.float32):
            return _handle(
                _viewed(source, torch.bfloat16).float(), torch.float32, source, tl.float32
            )
        return _cast(source, dtype)

    def _dot_of_floats(a, b, *rest):
        """Its own takes a bfloat16's bits for an integer."""
        if a.dtype.scalar == tl.bfloat16:
            a, b = _cast_to_nearest(a, tl.float32), _cast_to_nearest(b, tl.float32)
        return _dot(a, b, *rest)

    def _fma_of_pairs(code, constraints, operands, types, is_pure, pack):
        assert (constraints, pack) == ("=r,r,r,r", 1)
        a, b, c = (_viewed(each, _PAIRS[code]).double() for each in operands)
        result = _handle((a * b + c).to(_PAIRS[code]), torch.uint32, operands[0], tl.uint32)
        return SimpleNamespace(get_result=[result].__getitem__)

    builder.cast_impl, builder.create_dot = _cast_to_nearest, _dot_of_floats
    builder.create_inline_asm = _fma_of_pairs

    if triton.__version__.startswith("3.6."):
        _patch_tensor = interpreter._patch_lang_tensor

        def _with_loop_bounds(tensor, scope):
            """Its own calls `int` on an array of one element, which NumPy 2.4 refuses."""
            _patch_tensor(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        interpreter._patch_lang_tensor = _with_loop_bounds
