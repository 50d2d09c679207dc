"""Times steps on random weights, against the memory's bandwidth. No download."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec

from tgi_eagle.backends.base import Backend
from tgi_eagle.bench.random_models import DSPARK, Shape, random_draft, random_target
from tgi_eagle.bench.step_times import (
    StepTime,
    Workload,
    measure_bandwidth,
    pass_bytes,
    time_prompt,
    time_steps,
    time_tower,
)
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.draft import Draft

Section = Callable[[], Iterator[str]]  # measures, and yields each line as soon as it has it

_COLUMNS = "Batch|Nodes|Step ms|Of bandwidth|Verify ms|Draft ms|Host ms|Eager steps|Pays above"
_CACHE_SHARE = 0.6  # of the free memory; the rest is for the draft, the graphs and a prompt


class SyntheticBench:
    def __init__(
        self, shape: Shape, backend: Backend, options: ModelOptions, workload: Workload
    ) -> None:
        self._shape, self._options, self._workload = shape, options, workload
        self._bandwidth = measure_bandwidth(backend, workload.probe_bytes)
        self._target = random_target(shape, backend, options)
        self._plain: dict[int, float] = {}  # a step's seconds, by batch

    def step_sections(self) -> list[Section]:
        eagle = [partial(self._steps, nodes) for nodes in (0, *self._workload.nodes)]
        blocks = [self._block_steps] if self._workload.block_nodes else []
        return [self._heading, *eagle, *blocks]

    def prefill_sections(self) -> list[Section]:
        return [self._prompt, self._tower] if self._target.vision else [self._prompt]

    @cached_property
    def _draft(self) -> Draft:
        return random_draft(self._shape, self._target)

    def _heading(self) -> Iterator[str]:
        target, workload = self._target, self._workload
        yield (
            f"A random {self._shape.name} in {target.precision.name} on {target.backend}, "
            f"at {workload.context} tokens of context"
        )
        yield (
            f"Memory reads at {self._bandwidth / 1e9:.0f} GB/s, "
            f"so the weights alone take {1e3 * pass_bytes(target, 0) / self._bandwidth:.2f} ms"
        )
        free, _ = target.decoder.memory()
        most = _CACHE_SHARE * free / (workload.total_tokens * target.decoder.slot_bytes)
        batches = dict.fromkeys(max(1, min(batch, int(most))) for batch in workload.batches)
        self._workload = replace(workload, batches=tuple(batches))
        if max(batches) < max(workload.batches):
            yield f"There is room for a batch of only {max(batches)}"
        yield _COLUMNS.replace("|", "  ")

    def _steps(self, nodes: int) -> Iterator[str]:
        options, workload = self._options, self._workload
        graphs = workload.batches if options.cuda_graphs is None else options.graph_sizes
        draft = self._draft if nodes else None
        for timed in time_steps(self._target, draft, nodes, workload, graphs):
            if not nodes:
                self._plain[timed.batch] = timed.step
            yield self._row(timed)

    def _block_steps(self) -> Iterator[str]:
        """For the smallest batch alone, since its layers and their cache take much memory."""
        yield f"With a DSpark draft of {DSPARK.layers} layers and a block of {DSPARK.block_size}"
        workload = replace(self._workload, batches=(min(self._workload.batches),))
        draft = random_draft(self._shape, self._target, DSPARK)
        for nodes in workload.block_nodes:
            timed = time_steps(self._target, draft, nodes, workload, workload.batches)
            yield from map(self._row, timed)

    def _row(self, timed: StepTime) -> str:
        least = pass_bytes(self._target, timed.batch * self._workload.context) / self._bandwidth
        plain = self._plain.get(timed.batch) if timed.nodes else None
        cells = (
            timed.batch,
            timed.nodes,
            _milliseconds(timed.step),
            f"{least / timed.step:.0%}",
            *map(_milliseconds, (timed.verify, timed.draft, timed.host)),
            "-" if timed.eager_steps is None else timed.eager_steps,
            f"{timed.step / plain:.2f} tokens a step" if plain else "",
        )
        widths = map(len, _COLUMNS.split("|"))
        return "  ".join(f"{c:>{width}}" for c, width in zip(cells, widths, strict=True)).rstrip()

    def _prompt(self) -> Iterator[str]:
        tokens = self._workload.prompt_tokens
        seconds = time_prompt(self._target, tokens)
        yield f"A prompt of {tokens} tokens takes {_milliseconds(seconds)} ms"

    def _tower(self) -> Iterator[str]:
        width, height = self._workload.picture
        seconds, tokens = time_tower(self._target, (width, height))
        yield f"The tower takes {_milliseconds(seconds)} ms for {width}x{height}, {tokens} tokens"


def bench_synthetic(
    shape: Shape, backend: Backend, options: ModelOptions, nodes: tuple[int, ...]
) -> Iterator[str]:
    """On a CPU, a large batch, a long prompt and a tower would each take minutes."""
    workload = Workload(nodes=nodes)
    if not backend.is_async:
        workload = replace(workload, batches=(1,))
    bench = SyntheticBench(shape, backend, options, workload)
    for section in bench.step_sections() + (bench.prefill_sections() if backend.is_async else []):
        yield from section()


def time_host_steps() -> str:
    """In a new process, since Triton picks its interpreter when it is imported."""
    command = [sys.executable, "-P", "-m", "tgi_eagle.bench.host_time"]
    env = os.environ | {"TRITON_INTERPRET": "1"}
    if find_spec("triton") is None:
        raise SetupError("--synthetic host needs Triton, which a CPU-only PyTorch does not bring")
    return subprocess.check_output(command, env=env, text=True)


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1e3 * seconds:.2f}"
