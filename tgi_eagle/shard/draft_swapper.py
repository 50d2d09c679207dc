"""Checks a draft on the caller's thread, and swaps it in on the engine's."""

import gc
import math
from dataclasses import replace

import torch

from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.memory import release_free_memory
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.config import HEAD, DraftConfig
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.engine.builder import serving_drafter
from tgi_eagle.engine.engine import Engine
from tgi_eagle.loading.target import Target
from tgi_eagle.shard.engine_loop import EngineLoop


class DraftSwapper:
    """Safe across threads."""

    def __init__(self, engine: Engine, loop: EngineLoop, options: ModelOptions) -> None:
        self._engine = engine
        self._loop = loop
        self._options = options

    def swap(self, draft: Draft, name: str) -> None:
        """Returns once it serves. After a SetupError, the old draft still does."""
        target = self._engine.target
        if misfit := draft.config.misfit(target.spec):
            raise SetupError(misfit)
        draft = replace(draft, tensors=draft.tensors_with_head(target))  # which reads a file
        for tensor_name, tensor in draft.tensors.items():
            # As it will be served, since float16 has a narrow range.
            if not torch.stack(tensor.aminmax()).to(target.backend.dtype).isfinite().all():
                raise SetupError(f"the tensor {tensor_name} holds values that are not finite")
        self._loop.submit(lambda: self._swap_now(draft, name)).result()

    def _swap_now(self, draft: Draft, name: str) -> None:
        engine = self._engine
        self._check_room(weight_bytes(draft.config, engine.target, draft))
        try:
            engine.swap_drafter(serving_drafter(self._options, engine.target, draft), name)
        except (torch.OutOfMemoryError, MemoryError):
            raise SetupError("its weights do not fit in memory") from None
        finally:
            gc.collect()  # a network and its recorded passes hold each other
            release_free_memory()

    def _check_room(self, needed: int) -> None:
        limits = self._engine.limits
        if limits.fills_memory:  # what is free now belongs to the largest step
            room, advice = limits.set_aside.draft_weight_bytes, "; restart the server with it"
        else:
            room, advice = self._engine.target.decoder.memory()[0], ""
        if needed > room:
            raise SetupError(
                f"its weights need {needed / 1e6:.0f} MB, and there is room for "
                f"{room / 1e6:.0f}{advice}"
            )


def weight_bytes(config: DraftConfig, target: Target, draft: Draft | None = None) -> int:
    """As it is served, with the head that it may borrow. `draft` may have further tensors."""
    shapes = config.tensor_shapes()
    shapes |= {name: shape for name, shape in config.optional_shapes().items() if name == HEAD}
    if draft is not None:
        shapes |= {name: tuple(tensor.shape) for name, tensor in draft.tensors.items()}
    return sum(map(math.prod, shapes.values())) * target.backend.dtype.itemsize
