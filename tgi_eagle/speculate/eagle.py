"""Serves an EAGLE draft.

Draft entry i depends on token i + 1, so it is stored at logical position i + 1: a slot then depends
on no later token, and a tree's nodes sit where the target's do. Position 0 stays empty.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tgi_eagle.core.cache import KVCache
from tgi_eagle.core.options import MAX_SPECULATE
from tgi_eagle.core.step import Step, StepBuilder
from tgi_eagle.drafts.checkpoint import Draft
from tgi_eagle.drafts.config import EagleConfig
from tgi_eagle.drafts.eagle import EagleNetwork, draft_rotary
from tgi_eagle.drafts.parts import Guess
from tgi_eagle.shims.target import Target
from tgi_eagle.speculate.drafter import Committed
from tgi_eagle.speculate.growing import GrowingDrafter, Growth
from tgi_eagle.speculate.tree_search import Paths, most_expanded


class EagleDrafter(GrowingDrafter):
    def __init__(self, draft: Draft, target: Target, paths: Paths | None = None) -> None:
        config = draft.config
        assert isinstance(config, EagleConfig)
        self._passes = config.passes_before_heads if config.parallel_heads else MAX_SPECULATE
        super().__init__(draft, target, self._passes + config.parallel_heads, paths)
        self.slot_bytes = config.cache_shape.slot_bytes
        self._config = config
        tensors = draft.tensors_with_head(target)
        self._network = EagleNetwork(config, tensors, target.decoder, target.backend)
        self._rotary = draft_rotary(config)
        self._cache = KVCache(config.cache_shape, 0)

    def allocate(self, slots: int) -> None:
        self._cache = KVCache(self._config.cache_shape, slots)

    def lookahead(self, nodes: int) -> int:
        return most_expanded(nodes)

    def _catch_up(self, committed: Sequence[Committed]) -> Guess:
        builder = StepBuilder(prefix_start=1)
        last_rows = []
        for context, start, aux in committed:
            tokens = context.tokens[start + 1 : start + 1 + len(aux)]
            layout = self._config.rotary_layout(context.prompt)
            builder.add_chain(context.table, layout, start + 1, tokens)
            last_rows.append(len(builder) - 1)
        step = builder.build()

        embeddings = self._network.embed(step.tokens)
        states = self._read(torch.cat([item.aux for item in committed]))
        for (context, start, aux), last in zip(committed, last_rows, strict=True):
            rows = slice(last + 1 - len(aux), last + 1)
            if self._config.image_rows == "vision":
                context.prompt.overlay_images(embeddings[rows], start + 1)
            elif self._config.image_rows == "blank":
                context.prompt.blank_images(states[rows], start)
        return self._run(step, embeddings, self._network.fuse(states), torch.tensor(last_rows))

    def _descend(self, growths: list[Growth], parents: Tensor, depth: int) -> Guess:
        if depth >= self._passes:
            return Guess(parents, self._network.guess_ahead(parents, depth - self._passes))
        builder = StepBuilder(prefix_start=1)
        for growth in growths:
            context, search = growth.context, growth.search
            layout, root = self._config.rotary_layout(context.prompt), len(context.tokens) - 1
            builder.add_nodes(context.table, layout, root, search.expanded, search.frontier.start)
        step = builder.build()
        return self._run(step, self._network.embed(step.tokens), parents)

    def _run(
        self, step: Step, embeddings: Tensor, hidden: Tensor, query_rows: Tensor | None = None
    ) -> Guess:
        specs, rotation = self._network.attention_specs, self._rotary(step.rotary_positions)

        def attend(layer: int, qkv: Tensor) -> Tensor:
            rows = query_rows if layer == len(specs) - 1 else None
            attention = self._backend.attention(step, self._cache, rows)
            return attention(qkv, layer, specs[layer], rotation)

        return self._network(embeddings, hidden, attend, query_rows)
