"""Times an engine's steps, a prompt and a vision tower, and the memory that bounds a step."""

import io
import math
import random
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import torch
from PIL import Image

from tgi_eagle.backends.base import Backend
from tgi_eagle.backends.timing import time_call, warm_median
from tgi_eagle.bench.random_models import SPECIAL_TOKENS
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.engine.encoder_queue import encode_images
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.limits import Limits
from tgi_eagle.engine.model_runner import PassSeconds
from tgi_eagle.engine.request import Request
from tgi_eagle.engine.statistics import EngineStats
from tgi_eagle.inputs.prompt import Prompt
from tgi_eagle.layers.vocabulary import EMBEDDINGS, head_name
from tgi_eagle.loading.target import Target

_UNTIMED_STEPS = 3
_GPU_PROBE_READS = 16  # in one timing, so that the launch and the wait count for little


@dataclass(frozen=True)
class Workload:
    batches: tuple[int, ...] = (1, 64)
    nodes: tuple[int, ...] = (3, 7, 15)
    block_nodes: tuple[int, ...] = ()  # the same for a block drafter
    context: int = 1024  # tokens of each sequence
    steps: int = 15
    prompt_tokens: int = 4096
    picture: tuple[int, int] = (1920, 1080)
    probe_bytes: int = 1 << 30

    @property
    def total_tokens(self) -> int:
        """Of a sequence, which answers while the rest of its batch is read, and may accept some."""
        return self.context + 2 * (max(self.batches) + _UNTIMED_STEPS + self.steps) + 128

    @property
    def cache_tokens(self) -> int:
        return max(self.batches) * self.total_tokens


class StepTime(NamedTuple):
    """Seconds are medians. None: it does not apply, or there is no graph to time."""

    batch: int
    nodes: int
    step: float
    verify: float | None
    draft: float | None
    host: float | None = None  # the part of a GPU's step in which the host is not waiting
    eager_steps: int | None = None


def time_steps(
    target: Target, draft: Draft | None, nodes: int, workload: Workload, graphs: tuple[int, ...]
) -> Iterator[StepTime]:
    """One for each batch size. As a server's, a plain engine has no draft loaded."""
    target.decoder.memory()  # frees the last engine's cache and graphs
    limits = Limits(
        cache_tokens=workload.cache_tokens,
        max_total_tokens=min(workload.cache_tokens, target.spec.max_positions),
        speculate=nodes,
        max_prefill_tokens=workload.prompt_tokens,
        prefix_caching=False,
        cuda_graphs=graphs,
    )
    engine = Engine(target, create_drafter(draft, target) if draft else None, limits)
    passes = engine.runner.time_passes() if graphs else None
    for batch in workload.batches:
        steps = _run_steps(engine, batch, workload)
        if target.backend.is_async:
            yield _gpu_time(batch, nodes, steps, passes or PassSeconds({}, {}))
        else:
            yield _cpu_time(batch, nodes, steps)
    engine.runner.release()


def _cpu_time(batch: int, nodes: int, steps: list[EngineStats]) -> StepTime:
    return StepTime(
        batch,
        nodes,
        step=median(step.decoding_seconds for step in steps),
        verify=median(step.verifying_seconds for step in steps),
        draft=median(step.drafting_seconds for step in steps) if nodes else None,
    )


def _gpu_time(batch: int, nodes: int, steps: list[EngineStats], passes: PassSeconds) -> StepTime:
    """A step is padded to the smallest graph that holds it."""
    verify = [rows for rows in passes.verify if rows >= batch * (1 + nodes)]
    draft = [size for size in passes.draft if size.batch >= batch and size.nodes == nodes > 0]
    return StepTime(
        batch,
        nodes,
        step=median(step.decoding_seconds for step in steps),
        verify=passes.verify[min(verify)] if verify else None,
        draft=passes.draft[min(draft)] if draft else None,
        host=median(step.decoding_seconds - step.waiting_seconds for step in steps),
        eager_steps=sum(step.eager_steps for step in steps),
    )


def _run_steps(engine: Engine, batch: int, workload: Workload) -> list[EngineStats]:
    """The statistics of each timed step."""
    nodes, totals = engine.limits.speculate, engine.statistics
    room = workload.total_tokens - workload.context
    prompts = (_random_prompt(engine.target, workload.context, seed) for seed in range(batch))
    request_ids = [engine.add(Request(prompt, room, ignore_eos=True)) for prompt in prompts]
    waiting = set(request_ids)
    while waiting:
        waiting -= _step(engine)
    steps = []
    for _ in range(_UNTIMED_STEPS + workload.steps):
        totals.reset()
        _step(engine)
        steps.append(copy(totals))
    for request_id in request_ids:
        engine.abort(request_id)
    steps = steps[_UNTIMED_STEPS:]
    if any(step.text_trees.by_nodes != {nodes: batch} for step in steps):
        sizes = [dict(step.text_trees.by_nodes) for step in steps]
        raise RuntimeError(f"each step should have {batch} trees of {nodes} nodes, not {sizes}")
    return steps


def _step(engine: Engine) -> set[int]:
    """The requests that gained a token."""
    outputs = engine.step()
    for output in outputs:
        if output.completion:
            raise RuntimeError(f"an answer ended: {output.completion.error or 'it is too short'}")
    return {output.request_id for output in outputs}


def time_prompt(target: Target, tokens: int) -> float:
    """Seconds to its first token, in one chunk."""
    target.decoder.memory()
    limits = Limits(2 * tokens, 2 * tokens, max_prefill_tokens=tokens, prefix_caching=False)
    engine, request = Engine(target, None, limits), Request(_random_prompt(target, tokens, 0), 1)

    def answer() -> None:
        (completion,) = engine.generate([request])
        if completion.error:
            raise RuntimeError(f"the prompt failed: {completion.error}")

    return warm_median(lambda: time_call(answer, target.backend))


def time_tower(target: Target, size: tuple[int, int]) -> tuple[float, int]:
    """Seconds from a picture's pixels to its features, and the tokens that it takes."""
    pixels = random.Random(0).randbytes(3 * size[0] * size[1])
    Image.frombytes("RGB", size, pixels).save(file := io.BytesIO(), "JPEG")
    inputs = target.input_processor

    def encode() -> float:
        inputs.image_cache.clear()
        prompt = inputs.encode([file.getvalue()], False)
        return time_call(lambda: encode_images(target, prompt), target.backend)

    seconds = warm_median(encode)
    return seconds, len(inputs.encode([file.getvalue()], False).images[0].positions)


def measure_bandwidth(backend: Backend, probe_bytes: int) -> float:
    """Bytes read a second, at best."""
    numbers = torch.ones(probe_bytes // 4, device=backend.device)
    reads = _GPU_PROBE_READS if backend.is_async else 1
    seconds = [time_call(lambda: [numbers.sum() for _ in range(reads)], backend) for _ in range(5)]
    return reads * probe_bytes / min(seconds)


def pass_bytes(target: Target, cached_tokens: int) -> int:
    """What a pass of the target must read: its layers, its head and the KV cache."""
    stored, head = target.weights.stored, head_name(target.spec, target.weights)
    names = {name for name in stored if name.startswith("model.") and name != EMBEDDINGS} | {head}
    weights = sum(math.prod(stored[name].shape) for name in names)
    return (
        round(weights * target.precision.weight_bytes) + cached_tokens * target.decoder.slot_bytes
    )


def _random_prompt(target: Target, tokens: int, seed: int) -> Prompt:
    ordinary = range(len(SPECIAL_TOKENS), target.spec.vocab_size)
    return Prompt(random.Random(seed).choices(ordinary, k=tokens))
