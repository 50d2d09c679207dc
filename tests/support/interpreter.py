"""Importing this spares Triton's interpreter work that changes no result."""

from contextlib import suppress
from dataclasses import replace

with suppress(ImportError):
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.interpreter import interpreter_builder as builder

    # It does every int32 operation again in int64, for an assertion that only debug mode makes.
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    _call, _called = InterpretedFunction.__call__, set()

    def _call_patching_once(function, *args, **kwargs):
        """It patches the language anew whenever a kernel calls a function, and never undoes it."""
        if function in _called:
            return function.rewrite()(*args, **kwargs)
        _called.add(function)
        return _call(function, *args, **kwargs)

    InterpretedFunction.__call__ = _call_patching_once
