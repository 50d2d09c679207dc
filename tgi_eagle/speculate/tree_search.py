"""Tree search on the host, level by level: for the likeliest paths (EAGLE-2), or fixed ones."""

import json
import math
from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple, Protocol

from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import MAX_SPECULATE
from tgi_eagle.core.tree import ROOT, Tree
from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.costs import PassCosts

Children = Sequence[tuple[int, float]]  # tokens with their log-probabilities, the likeliest first
Paths = Sequence[tuple[int, ...]]  # each node as the ranks that lead to it, shorter ones first


@cache
def max_expanded(nodes: int) -> int:
    """A bound on the nodes that the search expands for a tree of this size."""
    return sum(min(tuning.MAX_EXPANDED, left) for left in range(nodes))


class Search(Protocol):
    width: int  # the children of a node that it wants to see
    expanded: Tree  # the nodes that the draft has run, or is about to
    frontier: range  # those whose children are awaited

    def offer(self, children: Sequence[Children]) -> None:
        """Takes the children of each frontier node, and moves on."""

    def result(self) -> Tree: ...


class _Candidate(NamedTuple):
    score: float  # log-probability of the whole path
    path: tuple[int, ...]  # its tokens, below the root


class TreeSearch:
    def __init__(self, root_token: int, nodes: int, depth: int, floor: float | None = None) -> None:
        self.width = min(nodes, tuning.MAX_CHILDREN)
        self._min_score = math.log(floor or tuning.MIN_EXPANDED_PROB)
        self.expanded = Tree(root_token)
        self.frontier = range(1)
        self._nodes = nodes
        self._depth = depth
        self._best: list[_Candidate] = []
        self._expanded_candidates = [_Candidate(0.0, ())]

    def offer(self, children: Sequence[Children]) -> None:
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
            if candidate.path[:-1] in parents and len(candidate.path) < self._depth
        ]
        first = len(self.expanded)
        for candidate in self._worth_a_pass(promising[: tuning.MAX_EXPANDED]):
            self.expanded.add(parents[candidate.path[:-1]], candidate.path[-1])
            self._expanded_candidates.append(candidate)
        self.frontier = range(first, len(self.expanded))

    def result(self) -> Tree:
        tree = Tree(self.expanded.tokens[ROOT])
        nodes: dict[tuple[int, ...], int] = {(): ROOT}
        for score, path in self._best:
            nodes[path] = tree.add(nodes[path[:-1]], path[-1], score)
        return tree

    def _worth_a_pass(self, candidates: list[_Candidate]) -> list[_Candidate]:
        return [candidate for candidate in candidates if candidate.score >= self._min_score]


class ThriftySearch(TreeSearch):
    """For a costly draft. The nodes of a level must reach the floor together.

    It expands no more nodes than the tree may have, so it writes only that tree's slots.
    """

    def __init__(self, root_token: int, nodes: int, depth: int, floor: float | None = None) -> None:
        self.floor = floor or tuning.MIN_LEVEL_PROB
        super().__init__(root_token, nodes, depth, self.floor)

    @property
    def reach(self) -> float:
        """The probability that the target gets to a node of the frontier."""
        return sum(math.exp(self._expanded_candidates[node].score) for node in self.frontier)

    def _worth_a_pass(self, candidates: list[_Candidate]) -> list[_Candidate]:
        floor, room = self.floor, self._nodes + 1 - len(self.expanded)
        level = [c for c in candidates[:room] if math.exp(c.score) >= tuning.MIN_NODE_SHARE * floor]
        return level if sum(math.exp(candidate.score) for candidate in level) >= floor else []


def repays_pass(searches: Collection[ThriftySearch], costs: PassCosts) -> bool:
    """Whether a batch's next level is worth running, for those of its searches that go on.

    Each floor was set for a share of a pass with one row from every search.
    """
    rows = sum(len(search.frontier) for search in searches)
    relative_cost = costs.draft_seconds(rows) / costs.draft_seconds(len(searches))
    floors = sum(search.floor for search in searches)
    return sum(search.reach for search in searches) >= floors * relative_cost


class FixedSearch:
    def __init__(self, root_token: int, paths: Paths, depth: int) -> None:
        self._paths = [path for path in paths if len(path) <= depth]
        self.width = 1 + max(path[-1] for path in paths)
        self.expanded = Tree(root_token)
        self.frontier = range(1)
        self._tree = Tree(root_token)
        self._places: list[tuple[tuple[int, ...], int]] = [((), ROOT)]  # of the expanded nodes

    def offer(self, children: Sequence[Children]) -> None:
        first, inner = len(self.expanded), {path[:-1] for path in self._paths}
        for parent, options in zip(self.frontier, children, strict=True):
            above, place = self._places[parent]
            for path in self._paths:
                if path[:-1] == above and path[-1] < len(options):
                    token, score = options[path[-1]]
                    node = self._tree.add(place, token, self._tree.logprobs[place] + score)
                    if path in inner:
                        self.expanded.add(parent, token)
                        self._places.append((path, node))
        self.frontier = range(first, len(self.expanded))

    def result(self) -> Tree:
        return self._tree


def parse_paths(text: str) -> Paths:
    """From JSON such as `[[0], [1], [0, 0]]`."""
    try:
        paths = {tuple(path) for path in json.loads(text)}
    except (TypeError, ValueError, RecursionError):
        paths = set()
    if not paths or not all(
        p and all(type(rank) is int and rank >= 0 for rank in p) for p in paths
    ):
        raise SetupError("--tree must be a JSON list of paths of ranks, such as [[0],[1],[0,0]]")
    if len(paths) > MAX_SPECULATE:
        raise SetupError(f"--tree has {len(paths)} nodes, and the limit is {MAX_SPECULATE}")
    if orphans := sorted(path for path in paths if len(path) > 1 and path[:-1] not in paths):
        raise SetupError(
            f"--tree has {list(orphans[0])} but not its parent {list(orphans[0][:-1])}"
        )
    return sorted(paths, key=lambda path: (len(path), path))
