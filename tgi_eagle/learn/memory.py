"""The learner's share of a GPU's memory: set aside by the shard, and enforced in the learner."""

import math
from typing import cast

import torch

from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.config import HEAD, DraftConfig
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.transformer import TransformerConfig
from tgi_eagle.learn.first_draft import block_size, learnable, new_config
from tgi_eagle.learn.rounds import BATCH_ROWS, anchor_limits
from tgi_eagle.learn.schedule import Schedule
from tgi_eagle.learn.traffic import LOOKBACK, MAX_ANSWER_TOKENS
from tgi_eagle.loading.target import Target
from tgi_eagle.train.objective import PIECE_LOGITS
from tgi_eagle.train.settings import TrainSettings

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
    configs: list[DraftConfig] = [new_config(target)]
    if (draft := learnable(draft)) is not None:
        # After a swap, a new draft would read the aux layers that are stored for this one.
        configs = [draft.config, new_config(target, draft.config.aux_layer_ids)]
    return int(_MARGIN * max(map(training_bytes, configs))) + _WORKSPACE_BYTES + CONTEXT_BYTES


def fits_in(reserved: int, config: DraftConfig) -> bool:
    """For a draft that comes later, which may use up the margin."""
    return training_bytes(config) + _WORKSPACE_BYTES + CONTEXT_BYTES <= reserved


def training_bytes(config: DraftConfig) -> int:
    """The peak of an update on the largest batch. Judging needs less, and comes between two."""
    config = cast(TransformerConfig, config)
    sample = LOOKBACK + MAX_ANSWER_TOKENS
    queries, rows = sum(anchor_limits(config)), BATCH_ROWS + sample
    width, layers = config.hidden_size, len(config.windows)
    weights = sum(map(math.prod, config.tensor_shapes().values()))
    weights += math.prod(config.optional_shapes()[HEAD])
    embeddings = 6 * config.vocab_size * width  # the target's, and a draft's own in float32
    layer = 10 * config.intermediate_size + 48 * width + 8 * config.num_attention_heads * sample
    passes = block_size(config) or TrainSettings.unroll_steps
    inputs = 18 * len(config.aux_layer_ids) * config.target_hidden_size + 32 * width
    if config.kind in ("dflash", "dspark"):  # the context's rows give only keys and values
        context = layers * 32 * config.num_key_value_heads * config.head_dim
    else:
        context = (layers - 1) * layer
    activations = queries * passes * layers * layer + rows * (inputs + context)
    return _BYTES_PER_WEIGHT * weights + embeddings + activations + _loss_bytes(config, queries)


def _loss_bytes(config: DraftConfig, queries: int) -> int:
    """A piece's logits, and the target's probabilities for all the tokens that it guesses."""
    vocabulary = config.draft_vocab_size
    piece = min(queries, max(1, PIECE_LOGITS["cuda"] // vocabulary))
    spacing = math.ceil(MAX_ANSWER_TOKENS / anchor_limits(config)[0])  # of a long answer's anchors
    taught = min(piece * spacing, Schedule.batch_tokens + MAX_ANSWER_TOKENS)
    return (16 * piece + 10 * taught) * vocabulary


def limit_gpu_memory(device: torch.device, reserved: int) -> None:
    """Beyond it the learner runs out of memory, and the shard does not."""
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, (reserved - CONTEXT_BYTES) / total), device)
