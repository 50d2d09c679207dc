"""Runs work that grows with a request away from the event loop, which all requests share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Few, since each busy thread delays the event loop's turn at the GIL.
_THREADS = ThreadPoolExecutor(2, "router")


async def in_worker(
    work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """One call into C still holds the GIL throughout, so its input must be bounded."""
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_THREADS, partial(work, *args, **kwargs))
