"""Importing this makes Triton's interpreter faster, and mends that of version 3.6."""

from contextlib import suppress
from dataclasses import replace

with suppress(ImportError):
    import triton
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

    if triton.__version__.startswith("3.6."):
        _patch_tensor = interpreter._patch_lang_tensor

        def _with_loop_bounds(tensor, scope):
            """Its own calls `int` on an array of one element, which NumPy 2.4 refuses."""
            _patch_tensor(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        interpreter._patch_lang_tensor = _with_loop_bounds
