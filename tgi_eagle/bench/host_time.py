"""Times the host's share of a GPU step, with no GPU: the graphs' replays are stubbed out.

A tiny model runs on the cuda backend in Triton's interpreter until every sequence is decoding.
From then on a replay does nothing, so each step reads the last real one's trees and choices.
"""

import time
from collections.abc import Callable
from statistics import median

import torch

from tgi_eagle.backends.base import Backend
from tgi_eagle.backends.cuda import CudaBackend
from tgi_eagle.backends.cuda.recorder import Replay, Result
from tgi_eagle.bench.random_models import SHAPES, Shape, random_draft, random_target
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.limits import Limits
from tgi_eagle.engine.request import Request, SamplingParams
from tgi_eagle.inputs.prompt import Prompt

# A batch, its nodes, and whether it samples.
CASES = ((1, 0, False), (1, 3, False), (1, 15, False), (1, 15, True), (8, 7, False))
_SIZES = {
    "hidden_size": 48,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "vocab_size": 512,
}
_SHAPE = Shape("tiny", {**SHAPES["135m"].config, **_SIZES}, draft_vocab_size=256)
_PROMPT_TOKENS = 16
_STEPS = 300


class _HostBackend(CudaBackend):
    free_memory = Backend.free_memory
    peak_scratch = Backend.peak_scratch


class _StubRecorder:
    is_stubbed = False

    def warm_up(self, work: Callable[[], Result]) -> Result:
        return work()

    def capture(self, work: Callable[[], object]) -> Replay:
        def replay() -> None:
            if not self.is_stubbed:
                work()

        return replay

    def close(self) -> None:
        pass


def host_seconds(batch: int, nodes: int, samples: bool, steps: int = _STEPS) -> float:
    """The median of a step."""
    recorder = _StubRecorder()
    backend = _HostBackend(torch.device("cpu"), torch.float32, lambda: recorder)
    target = random_target(_SHAPE, backend, ModelOptions())
    drafter = create_drafter(random_draft(_SHAPE, target), target) if nodes else None
    length = target.spec.max_positions
    limits = Limits(batch * length, length, nodes, batch * _PROMPT_TOKENS, cuda_graphs=(batch,))
    engine = Engine(target, drafter, limits)
    for seed in range(batch):
        prompt = Prompt([10 + seed + index for index in range(_PROMPT_TOKENS)])
        sampling = SamplingParams(do_sample=samples, seed=seed)
        engine.add(Request(prompt, length - _PROMPT_TOKENS, sampling, ignore_eos=True))
    while engine.statistics.decoding_steps < 1:
        engine.step()
    recorder.is_stubbed = True
    times = []
    for _ in range(steps):
        started = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - started)
    totals = engine.statistics
    if totals.eager_steps or totals.text_trees.by_nodes != {nodes: batch * (1 + steps)}:
        raise RuntimeError(f"not every step was a graph with trees of {nodes} nodes")
    return median(times)


def _main() -> None:
    print("The host's time for a GPU step, without its launches\nBatch  Nodes  Choice   Host ms")
    for batch, nodes, samples in CASES:
        choice, seconds = "sampled" if samples else "greedy", host_seconds(batch, nodes, samples)
        print(f"{batch:5}  {nodes:5}  {choice:7}  {1e3 * seconds:7.2f}")


if __name__ == "__main__":
    _main()
