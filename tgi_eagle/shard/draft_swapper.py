"""Checks a draft on the caller's thread, and swaps it in on the engine's."""

import gc
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.memory import release_free_memory
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.config import HEAD, DraftConfig
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.language_model.small_model import SmallModelDrafter
from tgi_eagle.engine.builder import serving_drafter
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.pass_timing import measure_passes
from tgi_eagle.loading.stored import StoredModel, open_model
from tgi_eagle.loading.target import Target
from tgi_eagle.shard.engine_loop import EngineLoop
from tgi_eagle.speculate.drafter import Drafter


class DraftSwapper:
    """Safe across threads. A call returns once its draft serves, or raises SetupError."""

    def __init__(self, engine: Engine, loop: EngineLoop, options: ModelOptions) -> None:
        self._engine = engine
        self._loop = loop
        self._options = options

    def swap(self, draft: Draft, name: str) -> None:
        target = self._engine.target
        if misfit := draft.config.misfit(target.spec):
            raise SetupError(misfit)
        draft = replace(draft, tensors=draft.tensors_with_head(target))  # which reads a file
        _check_finite(draft.tensors.items(), target)
        create = partial(serving_drafter, self._options, target, draft)
        size = weight_bytes(draft.config, target, draft)
        self._loop.submit(lambda: self._swap_now(create, size, name)).result()

    def swap_small_model(self, folder: Path, name: str) -> None:
        """Running answers wait while it is loaded and timed."""
        target, model = self._engine.target, open_model(str(folder))
        if self._options.draft_override:
            raise SetupError("it is a language model, to which --draft-override cannot apply")
        if self._options.learn is not None:
            raise SetupError("it is a language model, which with --learn needs a restart")
        stored = model.weights.stored
        _check_finite(((key, stored[key].read(())) for key in stored), target)

        def create() -> Drafter:
            drafter = SmallModelDrafter(folder, target, self._options)
            drafter.costs = measure_passes(target, drafter)
            return drafter

        size = small_model_bytes(model, target)
        self._loop.submit(lambda: self._swap_now(create, size, name)).result()

    def _swap_now(self, create: Callable[[], Drafter | None], size: int, name: str) -> None:
        self._check_room(size)
        try:
            self._engine.swap_drafter(create(), name)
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


def small_model_bytes(model: StoredModel, target: Target) -> int:
    return model.decoder_parameters * target.backend.dtype.itemsize


def _check_finite(tensors: Iterable[tuple[str, Tensor]], target: Target) -> None:
    """As they will be served, since float16 has a narrow range."""
    for name, tensor in tensors:
        if tensor.is_floating_point() and not tensor.to(target.backend.dtype).isfinite().all():
            raise SetupError(f"the tensor {name} holds values that are not finite")
