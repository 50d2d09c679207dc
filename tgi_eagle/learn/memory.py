"""The learner's share of a GPU's memory: set aside by the shard, and enforced in the learner."""

import math
from typing import cast

import torch

from tgi_eagle.core.options import ModelOptions, default_aux_layer_ids
from tgi_eagle.drafts.config import HEAD
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.eagle.config import EagleConfig
from tgi_eagle.learn.rounds import BATCH_ROWS, NEW_SHAPE
from tgi_eagle.learn.schedule import Schedule
from tgi_eagle.learn.traffic import LOOKBACK, MAX_ANSWER_TOKENS
from tgi_eagle.loading.target import Target
from tgi_eagle.train.settings import TrainSettings
from tgi_eagle.train.start import draft_config

CONTEXT_BYTES = 1 << 30  # CUDA's context and kernels, which PyTorch's allocator does not count

_MARGIN = 1.15  # for fragmentation
_WORKSPACE_BYTES = 256 << 20  # cuBLAS's, and the allocator's rounding
# In float32 a weight, its gradient, its momentum and a stacked copy; in bfloat16, one for each
# unrolled step.
_BYTES_PER_WEIGHT = 4 * 4 + 2 * TrainSettings.unroll_steps


def reserved_bytes(options: ModelOptions, target: Target, draft: Draft | None = None) -> int:
    """The GPU memory to set aside for the learner. `draft` is the one that was loaded."""
    if options.learn is None or not target.backend.is_async:
        return 0
    layers, steps = default_aux_layer_ids(len(target.spec.layers)), TrainSettings.unroll_steps
    configs = [draft_config(target, NEW_SHAPE, layers, steps)]
    if draft is not None and draft.config.kind == "eagle3":
        configs.append(draft.config)
    most = max(training_bytes(cast(EagleConfig, config)) for config in configs)
    return int(_MARGIN * most) + _WORKSPACE_BYTES + CONTEXT_BYTES


def training_bytes(config: EagleConfig) -> int:
    """The peak of an update on the largest batch. Judging needs less, and comes between two."""
    sample = LOOKBACK + MAX_ANSWER_TOKENS
    queries, rows = Schedule.batch_tokens + MAX_ANSWER_TOKENS, BATCH_ROWS + sample
    width, layers = config.hidden_size, len(config.windows)
    weights = sum(map(math.prod, config.tensor_shapes().values()))
    weights += math.prod(config.optional_shapes()[HEAD])
    embeddings = 6 * config.vocab_size * width  # the target's, and a draft's own in float32
    layer = 10 * config.intermediate_size + 48 * width + 8 * config.num_attention_heads * sample
    passes = TrainSettings.unroll_steps
    logits = (10 * (passes + config.parallel_heads) + 12) * config.draft_vocab_size
    inputs = 18 * len(config.aux_layer_ids) * config.target_hidden_size + 32 * width
    activations = queries * (passes * layers * layer + logits)
    activations += rows * (inputs + (layers - 1) * layer)
    return _BYTES_PER_WEIGHT * weights + embeddings + activations


def limit_gpu_memory(device: torch.device, reserved: int) -> None:
    """Beyond it the learner runs out of memory, and the shard does not."""
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, (reserved - CONTEXT_BYTES) / total), device)
