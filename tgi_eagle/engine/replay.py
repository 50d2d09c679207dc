"""Measures a drafter on answers that are already known, which takes no pass of the target.

The drafter and the acceptance rule are the server's own, so the counts are those of serving.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from tgi_eagle.core.tree import Tree
from tgi_eagle.engine.states import allocate_page_tables, hidden_states
from tgi_eagle.engine.statistics import TreeCounts
from tgi_eagle.inputs.prompt import Prompt
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.acceptance import accept
from tgi_eagle.speculate.drafter import Committed, Drafter, SequenceData, TreeBudget
from tgi_eagle.speculate.proposal import build_tree


@dataclass(frozen=True)
class Recording:
    prompt: Prompt
    tokens: list[int]  # the prompt's, then those of the target's greedy answer
    states: dict[int, Tensor]  # by boundary, [tokens, hidden_size]

    @classmethod
    def make(
        cls, target: Target, prompt: Prompt, answer: list[int], aux_layer_ids: Sequence[int]
    ) -> Self:
        whole = replace(prompt, tokens=prompt.tokens + answer)
        ((_, aux),) = hidden_states(target, [whole], aux_layer_ids)
        states = aux.split(target.spec.hidden_size, dim=1)
        return cls(prompt, whole.tokens, dict(zip(aux_layer_ids, states, strict=False)))


@dataclass
class _Playback:
    recording: Recording
    sequence: SequenceData
    cached: int = 0

    @property
    def remaining(self) -> int:
        return len(self.recording.tokens) - len(self.sequence.tokens)

    def commit(self, aux_layer_ids: Sequence[int]) -> Committed:
        start, self.cached = self.cached, len(self.sequence.tokens) - 1
        states = [self.recording.states[b][start : self.cached] for b in aux_layer_ids]
        return Committed(self.sequence, start, torch.cat(states, dim=1))

    def follow(self, tree: Tree) -> int:
        """Returns how many of its nodes were accepted."""

        def emit(node: int) -> int | None:
            self.sequence.tokens.append(self.recording.tokens[len(self.sequence.tokens)])
            return self.sequence.tokens[-1] if self.remaining else None

        return len(accept(tree, emit)) - 1


@torch.inference_mode()
def replay(
    target: Target, drafter: Drafter, recordings: Sequence[Recording], nodes: int
) -> TreeCounts:
    lengths = [len(each.tokens) + 1 + drafter.lookahead(nodes) for each in recordings]
    tables, slots = allocate_page_tables(lengths, target.backend.page_size)
    drafter.allocate(slots)
    playing = [
        _Playback(
            each, SequenceData(each.prompt, each.tokens[: len(each.prompt.tokens) + 1], table, None)
        )
        for each, table in zip(recordings, tables, strict=True)
    ]
    counts = TreeCounts()
    with target.backend.stepping():
        while playing := [each for each in playing if each.remaining]:
            if drafter.aux_layer_ids:
                drafter.extend([each.commit(drafter.aux_layer_ids) for each in playing])
            budgets = [TreeBudget(each.sequence, nodes, depth=nodes) for each in playing]
            for each, proposed in zip(playing, drafter.propose(budgets).read(), strict=True):
                tree = build_tree(each.sequence.tokens[-1], proposed, target.spec.vocab_size)
                counts.add(tree, each.follow(tree))
    return counts
