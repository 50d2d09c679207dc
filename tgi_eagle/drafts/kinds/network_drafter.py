"""What the drafters with a network share: its inputs, its KV cache, and ranking its guesses."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from tgi_eagle.core.kv_cache import KVCache, KVCacheShape
from tgi_eagle.core.tree import Tree
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.block_tree import best_first_tree, fixed_tree
from tgi_eagle.speculate.calibration import TokenPath
from tgi_eagle.speculate.drafter import Committed, Drafter, SequenceData, TreeBudget
from tgi_eagle.speculate.proposal import faulty_tree
from tgi_eagle.speculate.tree_search import Children, Paths

# The logits `[draft vocab]` of the token after a path, or None if it has no guess there.
Guess = Callable[[TokenPath], Tensor | None]


class NetworkDrafter(Drafter):
    def __init__(self, draft: Draft, target: Target, max_depth: int, paths: Paths | None) -> None:
        """With `paths`, every tree has that shape."""
        self.aux_layer_ids = draft.config.aux_layer_ids
        self.max_depth = max_depth
        self._paths = paths
        self._token_ids = draft.token_ids.contiguous()
        self._token_list: list[int] = draft.token_ids.tolist()
        self._device_token_ids = self._token_ids.to(target.backend.device)
        self._aux_width = len(self.aux_layer_ids) * target.spec.hidden_size
        self._backend = target.backend
        self._target_norm = target.decoder.final_norm if draft.config.reads_final_state else None

    def _normed(self, aux: Tensor) -> Tensor:
        """The target's states as the network expects them."""
        return aux if self._target_norm is None else self._backend.norm(aux, self._target_norm)

    def _newest_states(self, committed: Sequence[Committed]) -> Tensor:
        """`[items, width]`, for a network that reads no others."""
        return self._normed(torch.stack([item.aux[-1] for item in committed]))

    def _depth(self, budget: TreeBudget) -> int:
        return max(1, min(budget.depth, budget.nodes, self.max_depth))

    def _ranked(self, sequence: SequenceData, logits: Tensor, depth: int, width: int) -> Children:
        """The children of a node at this depth, under the noise that the target will add there."""
        logits_ops = self._backend.logits_ops
        if not logits.is_cpu or logits.dtype is not torch.float32:
            logits = logits.to("cpu", torch.float32)
        if noise := sequence.noise:
            place = len(sequence.tokens) + depth
            logits = logits_ops.add_gumbel_noise(
                logits, noise.temperature, noise.seed, place, self._token_ids
            )
        children = logits_ops.top_k_logprobs(logits, width, 1 / tuning.SHARPNESS)
        if not children:
            raise ArithmeticError("the draft's logits are not finite")
        return [(self._token_list[index], logprob) for index, logprob in children]

    def _block_tree(self, budget: TreeBudget, guess: Guess) -> Tree:
        """Nodes whose guess is the same tensor share one ranking of it."""
        sequence, nodes, _, floor = budget
        paths = self._paths and self._paths[:nodes]
        width = 1 + max(map(max, paths)) if paths else min(nodes, tuning.MAX_CHILDREN)
        ranked = cache(self._ranked)

        def expand(path: TokenPath) -> Children:
            logits = guess(path)
            return [] if logits is None else ranked(sequence, logits, len(path), width)

        root, depth = sequence.tokens[-1], self._depth(budget)
        try:
            if paths:
                return fixed_tree(root, paths, depth, expand)
            return best_first_tree(root, nodes, depth, expand, None if self.is_parallel else floor)
        except ArithmeticError:
            return faulty_tree(root)


class CachedDrafter(NetworkDrafter):
    """It has a KV cache of its own, whose entries begin at the logical position `prefix_start`."""

    prefix_start = 0

    def _create_cache(self, shape: KVCacheShape) -> None:
        self._cache_shape = shape
        self.slot_bytes = shape.slot_elements * self._backend.dtype.itemsize
        self.allocate(0)

    def allocate(self, slots: int) -> None:
        self._cache = KVCache(self._cache_shape, slots, self._backend.device, self._backend.dtype)

    def take_cache(self, previous: Drafter) -> bool:
        if not isinstance(previous, CachedDrafter) or previous.prefix_start != self.prefix_start:
            return False
        if previous._cache_shape != self._cache_shape:
            return False
        self._cache = previous._cache
        return True

    def zero_entries(self, slots: Tensor) -> bool:
        self._cache.entries.index_fill_(3, slots, 0)
        return True


def guess_by_depth(logits: Tensor) -> Guess:
    """For guesses `[depth, draft vocab]` that do not depend on the tokens before them."""
    rows = logits.unbind()
    return lambda path: rows[len(path)] if len(path) < len(rows) else None
