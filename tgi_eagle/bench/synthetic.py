"""Times the three kinds of pass on random weights, against the memory's bandwidth. No download."""

import math
import time
from collections.abc import Callable
from statistics import median
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from tgi_eagle.backends import create_backend
from tgi_eagle.backends.base import Backend
from tgi_eagle.backends.precision import DTYPES, choose_precision
from tgi_eagle.core.group import SINGLE_PROCESS
from tgi_eagle.core.kv_cache import FP8_DTYPES
from tgi_eagle.core.options import ModelOptions, default_aux_layer_ids
from tgi_eagle.core.step import StepBuilder
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.engine.states import allocate_page_tables
from tgi_eagle.inputs.prompt import Prompt, linear_layout
from tgi_eagle.layers.decoder import Decoder
from tgi_eagle.layers.decoder_layer import LayerLoader
from tgi_eagle.layers.stack import EMBEDDINGS, DecoderStack
from tgi_eagle.layers.weights import StoredTensor, TensorSlice, Weights
from tgi_eagle.shims.llama import decoder_spec
from tgi_eagle.speculate.drafter import Committed, SequenceData, TreeBudget
from tgi_eagle.train.settings import DraftShape, TrainSettings
from tgi_eagle.train.start import blank_draft, draft_config

_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
_SHAPES = {"8b": (4096, 14336, 32, 32, 8, 128256), "135m": (576, 1536, 30, 9, 3, 49152)}
_DRAFT_VOCABULARIES = {"8b": 32000, "135m": 6144}
_CONTEXT = 1024
_REPEATS = 15
_PROBE_BYTES = 1 << 30


@torch.inference_mode()
def time_passes(shape: str, nodes: int, options: ModelOptions) -> str:
    backend = create_backend(options.backend, options)
    target = _random_target(shape, backend, options)
    decoder, spec = target.decoder, target.spec
    sizes = DraftShape(draft_vocab_size=_DRAFT_VOCABULARIES[shape])
    config = draft_config(target, sizes, default_aux_layer_ids(len(spec.layers)), 1)
    draft = blank_draft(config, torch.arange(config.draft_vocab_size), target, TrainSettings())
    draft.tensors.update({name: tensor.bfloat16() for name, tensor in draft.tensors.items()})
    drafter = create_drafter(draft, target)

    length = _CONTEXT + 2 + nodes + drafter.lookahead(nodes)
    (table,), slots = allocate_page_tables([length], backend.page_size)
    tokens = torch.randint(spec.vocab_size, (_CONTEXT + 1,)).tolist()
    sequence = SequenceData(Prompt(tokens), tokens, table, noise=None)
    cache = decoder.create_kv_cache(slots)
    drafter.allocate(slots)

    def target_pass(start: int, rows: int) -> Tensor:
        builder = StepBuilder()
        builder.add_chain(table, linear_layout, start, (tokens * 2)[start : start + rows])
        step = builder.build(backend.upload)
        hidden, aux = decoder(decoder.embed(step.tokens), step, cache, drafter.aux_layer_ids)
        decoder.logits(hidden[-1 - nodes :])
        states: Tensor = aux
        return states

    def draft_step() -> None:
        drafter.extend([Committed(sequence, _CONTEXT - 2, aux[-2:])])
        drafter.propose([TreeBudget(sequence, nodes, nodes, floor=1e-30)])

    bandwidth = _bandwidth(backend)
    with backend.stepping():
        aux = target_pass(0, _CONTEXT)
        drafter.extend([Committed(sequence, 0, aux)])
        plain = _seconds(lambda: target_pass(_CONTEXT, 1), backend)
        verify = _seconds(lambda: target_pass(_CONTEXT, 1 + nodes), backend)
        drafting = _seconds(draft_step, backend)
    read = target.precision.weight_bytes * sum(
        math.prod(t.shape) for name, t in target.weights.stored.items() if name != EMBEDDINGS
    )
    least = (read + _CONTEXT * decoder.slot_bytes) / bandwidth
    return (
        f"A random {shape} Llama in {target.precision.name} on {backend}, "
        f"at {_CONTEXT} tokens of context\n"
        f"Memory           {bandwidth / 1e9:7.0f} GB/s, so a pass needs {1e3 * least:.2f} ms\n"
        f"Plain pass       {1e3 * plain:7.2f} ms, {least / plain:.0%} of the bandwidth\n"
        f"Verify {nodes:2} nodes  {1e3 * verify:7.2f} ms, {least / verify:.0%} of the bandwidth\n"
        f"Draft {nodes:2} nodes   {1e3 * drafting:7.2f} ms\n"
        f"Speculation pays above {(verify + drafting) / plain:.2f} tokens a step."
    )


def _random_target(shape: str, backend: Backend, options: ModelOptions) -> Any:
    """As much of a target as a drafter needs."""
    config: Any = LlamaConfig.from_dict(dict(zip(_FIELDS, _SHAPES[shape], strict=True)))
    with torch.device("meta"):
        shapes = {name: t.shape for name, t in LlamaForCausalLM(config).state_dict().items()}

    def random(size: torch.Size) -> StoredTensor:
        def read(part: TensorSlice) -> Tensor:
            noise = torch.randn(size, device=backend.device, dtype=torch.bfloat16)
            return (noise.mul_(size[1] ** -0.5) if len(size) == 2 else noise.fill_(1))[part]

        return StoredTensor(tuple(size), read)

    spec = decoder_spec(config)
    precision = choose_precision(options, backend)
    stored = {name: random(size) for name, size in shapes.items()}
    weights = Weights(shape, stored, DTYPES[options.dtype], precision.decoder)
    stack = DecoderStack(
        LayerLoader(spec, weights, backend, SINGLE_PROCESS),
        FP8_DTYPES.get(options.kv_cache_dtype or ""),
    )
    return SimpleNamespace(
        model_id=shape,
        fingerprint=None,
        dtype=options.dtype,
        precision=precision,
        spec=spec,
        weights=weights,
        backend=backend,
        decoder=Decoder(stack, weights),
        read_head=lambda token_ids: weights.stored["lm_head.weight"].read(())[token_ids],
    )


def _bandwidth(backend: Backend) -> float:
    numbers = torch.ones(_PROBE_BYTES // 4, device=backend.device)
    return _PROBE_BYTES / _seconds(numbers.sum, backend)


def _seconds(work: Callable[[], object], backend: Backend) -> float:
    times = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        work()
        backend.wait()
        times.append(time.perf_counter() - started)
    return median(times)
