"""Serves an EAGLE-3 draft.

Draft entry i depends on token i + 1, so it is stored at logical position i + 1: a slot then depends
on no later token, and a tree's nodes sit where the target's do. Position 0 stays empty.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tgi_eagle.core.cache import KVCache
from tgi_eagle.core.noise import gumbel_noise
from tgi_eagle.core.step import RotaryLayout, Step, StepBuilder
from tgi_eagle.core.tree import ROOT, Tree
from tgi_eagle.drafts.checkpoint import Draft
from tgi_eagle.shims.target import Target
from tgi_eagle.speculate.drafter import Committed, Context, TreeBudget
from tgi_eagle.speculate.tree_search import MOST_CHILDREN, TreeSearch, most_expanded

# A child is accepted when it is the target's argmax, with or without noise. The draft's favourite
# is that more often than its own probability says, so scores are sharpened.
_SHARPNESS = 1.8


class _Output(NamedTuple):
    hidden: Tensor  # [hidden_size]
    logits: Tensor  # [draft vocab]


@dataclass
class _Growth:
    context: Context
    search: TreeSearch
    outputs: list[_Output]  # one for each node of `search.expanded` that has run


class Eagle3Drafter:
    def __init__(self, draft: Draft, target: Target) -> None:
        self._config = draft.config
        self._network = draft.network(target)
        self._token_ids = draft.token_ids
        self._embed = target.decoder.embed
        self._backend = target.backend
        self._cache = KVCache(self._config.cache_shape, 0)
        self._roots: WeakKeyDictionary[Context, _Output] = WeakKeyDictionary()

    @property
    def boundaries(self) -> tuple[int, ...]:
        return self._config.aux_boundaries

    @property
    def slot_bytes(self) -> int:
        return self._config.cache_shape.slot_bytes

    def allocate(self, slots: int) -> None:
        self._cache = KVCache(self._config.cache_shape, slots)

    def lookahead(self, nodes: int) -> int:
        return most_expanded(nodes)

    def extend(self, committed: Sequence[Committed]) -> None:
        builder = StepBuilder(prefix_start=1)
        last_rows = []
        for context, start, aux in committed:
            tokens = context.tokens[start + 1 : start + 1 + len(aux)]
            builder.add_chain(context.table, self._rotary_layout(context), start + 1, tokens)
            last_rows.append(len(builder) - 1)
        step = builder.build()

        embeddings = self._embed(step.tokens)
        if self._config.image_rows == "vision":
            for (context, start, aux), last in zip(committed, last_rows, strict=True):
                context.prompt.overlay_images(embeddings[last + 1 - len(aux) : last + 1], start + 1)
        hidden = self._network.fuse(torch.cat([item.aux for item in committed]))
        # Earlier rows are only ever read as keys and values.
        outputs = self._run(step, embeddings, hidden, torch.tensor(last_rows))
        for item, output in zip(committed, outputs, strict=True):
            self._roots[item.context] = output

    def propose(self, budgets: Sequence[TreeBudget]) -> list[Tree]:
        growths = [
            _Growth(context, TreeSearch(context.tokens[-1], nodes, depth), [self._roots[context]])
            for context, nodes, depth in budgets
        ]
        growing = growths
        while growing:
            for growth in growing:
                growth.search.offer([self._children(growth, n) for n in growth.search.frontier])
            growing = [growth for growth in growing if growth.search.frontier]
            if growing:
                self._run_frontiers(growing)
        return [growth.search.result() for growth in growths]

    def _rotary_layout(self, context: Context) -> RotaryLayout:
        layout = self._config.rotary_layout(context.prompt)
        return lambda position: layout(position - 1)

    def _children(self, growth: _Growth, node: int) -> list[tuple[int, float]]:
        scores = growth.outputs[node].logits
        if noise := growth.context.noise:
            position = len(growth.context.tokens) + growth.search.expanded.depth(node)
            scores = (scores - scores.max()) / noise.temperature
            scores += gumbel_noise(noise.seed, position, self._token_ids)
        best = (scores * _SHARPNESS).log_softmax(0).topk(min(MOST_CHILDREN, len(scores)))
        if best.values[0].isnan():
            raise ArithmeticError("the draft's logits are not finite")
        return list(zip(self._token_ids[best.indices].tolist(), best.values.tolist(), strict=True))

    def _run_frontiers(self, growths: list[_Growth]) -> None:
        builder = StepBuilder(prefix_start=1)
        parents = []
        for growth in growths:
            context, tree, frontier = growth.context, growth.search.expanded, growth.search.frontier
            layout = self._rotary_layout(context)
            builder.add_nodes(context.table, layout, len(context.tokens) - 1, tree, frontier.start)
            parents += [growth.outputs[(ROOT, *tree.paths[node])[-2]].hidden for node in frontier]
        step = builder.build()
        outputs = iter(self._run(step, self._embed(step.tokens), torch.stack(parents)))
        for growth in growths:
            growth.outputs += [next(outputs) for _ in growth.search.frontier]

    def _run(
        self, step: Step, embeddings: Tensor, hidden: Tensor, query_rows: Tensor | None = None
    ) -> list[_Output]:
        network = self._network
        attention = self._backend.attention(step, self._cache, query_rows)
        qkv = network.project(embeddings, hidden)
        attended = attention(qkv, 0, network.attention_spec, network.rotary(step.rotary_positions))
        residual = hidden if query_rows is None else hidden.index_select(0, query_rows)
        hidden, logits = network.finish(residual, attended)
        return [_Output(*row) for row in zip(hidden.unbind(), logits.unbind(), strict=True)]
