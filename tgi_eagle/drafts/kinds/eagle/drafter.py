"""Serves an EAGLE draft.

Draft entry i depends on token i + 1, so it is stored at logical position i + 1: a slot then depends
on no later token, and a tree's nodes sit where the target's do. Position 0 stays empty.
"""

from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor

from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.options import MAX_SPECULATE
from tgi_eagle.core.step import Step, StepBuilder
from tgi_eagle.core.tree import Tree
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.eagle.config import EagleConfig
from tgi_eagle.drafts.kinds.eagle.network import EagleNetwork
from tgi_eagle.drafts.kinds.growing import GrowingDrafter, Growth
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.drafter import Committed, Drafter, DraftOutput, SequenceData
from tgi_eagle.speculate.tree_search import Paths, max_expanded


class EagleDrafter(GrowingDrafter):
    def __init__(
        self, draft: Draft, target: Target, paths: Paths | None = None, quantize: bool = False
    ) -> None:
        config = cast(EagleConfig, draft.config)
        self._passes = config.passes_before_heads if config.parallel_heads else MAX_SPECULATE
        super().__init__(draft, target, self._passes + config.parallel_heads, paths)
        self.slot_bytes = config.cache_shape.slot_elements * target.backend.dtype.itemsize
        self._config = config
        tensors = draft.tensors_with_head(target)
        self._network = EagleNetwork(config, tensors, target.decoder, self._backend, quantize)
        self.allocate(0)

    def allocate(self, slots: int) -> None:
        backend = self._backend
        self._cache = KVCache(self._config.cache_shape, slots, backend.device, backend.dtype)

    def take_cache(self, previous: Drafter) -> bool:
        if not isinstance(previous, EagleDrafter):
            return False
        if previous._config.cache_shape != self._config.cache_shape:
            return False
        self._cache = previous._cache
        return True

    def zero_entries(self, slots: Tensor) -> bool:
        self._cache.entries.index_fill_(3, slots, 0)
        return True

    def lookahead(self, nodes: int) -> int:
        return max_expanded(nodes)

    def _draft_extend(self, committed: Sequence[Committed]) -> DraftOutput:
        builder, backend = StepBuilder(prefix_start=1), self._backend
        last_rows = []
        for sequence, start, aux in committed:
            tokens = sequence.tokens[start + 1 : start + 1 + len(aux)]
            layout = self._config.rotary_layout(sequence.prompt)
            builder.add_chain(sequence.table, layout, start + 1, tokens)
            last_rows.append(len(builder) - 1)
        step = builder.build(backend.upload)

        embeddings = self._network.embed(step.tokens)
        auxes = [item.aux for item in committed]
        is_changed = self._config.image_rows == "blank"
        states = self._normed(torch.cat(auxes) if len(auxes) > 1 or is_changed else auxes[0])
        for (sequence, start, aux), last in zip(committed, last_rows, strict=True):
            rows = slice(last + 1 - len(aux), last + 1)
            if self._config.image_rows == "vision":
                sequence.prompt.overlay_images(embeddings[rows], start + 1)
            elif self._config.image_rows == "blank":
                sequence.prompt.blank_images(states[rows], start)
        query_rows = backend.indices(last_rows)
        return self._network.extend(step, self._cache, embeddings, states, query_rows)

    def _descend(self, growths: list[Growth], parents: Tensor, depth: int) -> DraftOutput:
        if depth >= self._passes:
            return DraftOutput(parents, self._network.guess_ahead(parents, depth - self._passes))
        frontiers = ((g.sequence, g.search.expanded, g.search.frontier.start) for g in growths)
        return self._run_nodes(self._build_node_step(frontiers), parents)

    def _build_node_step(self, frontiers: Iterable[tuple[SequenceData, Tree, int]]) -> Step:
        builder = StepBuilder(prefix_start=1)
        for sequence, tree, first in frontiers:
            layout = self._config.rotary_layout(sequence.prompt)
            builder.add_nodes(sequence.table, layout, len(sequence.tokens) - 1, tree, first)
        return builder.build(self._backend.upload)

    def _run_nodes(self, step: Step, parents: Tensor) -> DraftOutput:
        return self._network.decode(step, self._cache, parents)
