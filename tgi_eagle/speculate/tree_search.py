"""Grows the tree of the likeliest continuations, one level at a time (as in EAGLE-2)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tgi_eagle.core.tree import ROOT, Tree

MOST_CHILDREN = 8
_MOST_EXPANDED = 4  # nodes of one level
# A level costs a pass of the draft, which the children of unlikely nodes don't repay.
_WORTH_EXPANDING = math.log(0.15)


def most_expanded(nodes: int) -> int:
    """A bound on the nodes that the search expands for a tree of this size."""
    return sum(min(_MOST_EXPANDED, left) for left in range(nodes))


class _Candidate(NamedTuple):
    score: float  # log-probability of the whole path
    path: tuple[int, ...]  # its tokens, below the root


class TreeSearch:
    def __init__(self, root_token: int, nodes: int, depth: int) -> None:
        self.expanded = Tree(root_token)  # the nodes that the draft has run, or is about to
        self.frontier = range(1)  # those whose children are awaited
        self._nodes = nodes
        self._depth = depth
        self._best: list[_Candidate] = []
        self._expanded_candidates = [_Candidate(0.0, ())]

    def offer(self, children: Sequence[Sequence[tuple[int, float]]]) -> None:
        """Takes the (token, log-probability) children of each frontier node, and moves on."""
        parents = {self._expanded_candidates[node].path: node for node in self.frontier}
        for node, options in zip(self.frontier, children, strict=True):
            score, path = self._expanded_candidates[node]
            self._best += [_Candidate(score + min(p, 0.0), (*path, token)) for token, p in options]
        # The sort is stable, so a child never overtakes its parent.
        self._best.sort(key=lambda candidate: -candidate.score)
        del self._best[self._nodes :]

        # A child of the last candidate could not displace any other.
        promising = [
            candidate
            for candidate in self._best[: self._nodes - 1]
            if candidate.path[:-1] in parents
            and len(candidate.path) < self._depth
            and candidate.score >= _WORTH_EXPANDING
        ]
        first = len(self.expanded)
        for candidate in promising[:_MOST_EXPANDED]:
            self.expanded.add(parents[candidate.path[:-1]], candidate.path[-1])
            self._expanded_candidates.append(candidate)
        self.frontier = range(first, len(self.expanded))

    def result(self) -> Tree:
        tree = Tree(self.expanded.tokens[ROOT])
        nodes: dict[tuple[int, ...], int] = {(): ROOT}
        for _, path in self._best:
            nodes[path] = tree.add(nodes[path[:-1]], path[-1])
        return tree
