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
from tgi_eagle.drafts.kinds.network_drafter import CachedDrafter
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.drafter import Committed, DraftOutput, SequenceData
from tgi_eagle.speculate.tree_search import Paths, max_expanded


class EagleDrafter(GrowingDrafter, CachedDrafter):
    prefix_start = 1

    def __init__(
        self, draft: Draft, target: Target, paths: Paths | None = None, quantize: bool = False
    ) -> None:
        config = cast(EagleConfig, draft.config)
        passes = config.passes_before_heads if config.parallel_heads else MAX_SPECULATE
        super().__init__(draft, target, passes + config.parallel_heads, paths)
        self._config = config
        tensors = draft.tensors_with_head(target)
        self._network = EagleNetwork(config, tensors, target.decoder, self._backend, quantize)
        self._create_cache(config.cache_shape)

    def lookahead(self, nodes: int) -> int:
        return max_expanded(nodes)

    def _draft_extend(self, committed: Sequence[Committed]) -> DraftOutput:
        auxes = [item.aux for item in committed]
        is_changed = self._config.image_rows == "blank"
        states = self._normed(torch.cat(auxes) if len(auxes) > 1 or is_changed else auxes[0])
        return extend_entries(self._network, self._cache, committed, states)

    def _descend(self, growths: list[Growth], parents: Tensor, depth: int) -> DraftOutput:
        frontiers = ((g.sequence, g.search.expanded, g.search.frontier.start) for g in growths)
        return self._run_nodes(self._build_node_step(frontiers), parents)

    def _build_node_step(self, frontiers: Iterable[tuple[SequenceData, Tree, int]]) -> Step:
        builder = StepBuilder(self.prefix_start)
        for sequence, tree, first in frontiers:
            layout = self._config.rotary_layout(sequence.prompt)
            builder.add_nodes(sequence.table, layout, len(sequence.tokens) - 1, tree, first)
        return builder.build(self._backend.upload)

    def _run_nodes(self, step: Step, parents: Tensor) -> DraftOutput:
        return self._network.decode(step, self._cache, parents)


def extend_entries(
    network: EagleNetwork,
    cache: KVCache,
    committed: Sequence[Committed],
    states: Tensor,  # [rows, width], of all items; it may be overwritten
    with_guesses: bool = True,
) -> DraftOutput:
    """Stores the committed tokens' entries. With guesses, each item's last row has an output."""
    builder, config, last_rows = StepBuilder(prefix_start=1), network.config, []
    for sequence, start, aux in committed:
        tokens = sequence.tokens[start + 1 : start + 1 + len(aux)]
        builder.add_chain(sequence.table, config.rotary_layout(sequence.prompt), start + 1, tokens)
        last_rows.append(len(builder) - 1)
    step = builder.build(network.backend.upload)

    embeddings = network.embed(step.tokens)
    for (sequence, start, aux), last in zip(committed, last_rows, strict=True):
        rows = slice(last + 1 - len(aux), last + 1)
        if config.image_rows == "vision":
            sequence.prompt.overlay_images(embeddings[rows], start + 1)
        elif config.image_rows == "blank":
            sequence.prompt.blank_images(states[rows], start)
    query_rows = network.backend.indices(last_rows if with_guesses else [])
    return network.extend(step, cache, embeddings, states, query_rows)
