"""Importing this spares Triton's interpreter a check whose result it throws away."""

from contextlib import suppress
from dataclasses import replace

with suppress(ImportError):
    from triton.runtime.interpreter import interpreter_builder as builder

    # It does every int32 operation again in int64, for an assertion that only debug mode makes.
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
