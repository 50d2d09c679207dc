"""Trees from a draft that guesses several places at once, so that a further level needs no pass."""

import heapq
import math
from collections.abc import Callable

from tgi_eagle.core.tree import ROOT, Tree
from tgi_eagle.speculate.calibration import TokenPath
from tgi_eagle.speculate.tree_search import Children, FixedSearch, Paths

Expand = Callable[[TokenPath], Children]


def best_first_tree(
    root_token: int, nodes: int, depth: int, expand: Expand, floor: float | None = None
) -> Tree:
    """The likeliest paths, in that order (DDTree). A node below `floor` gets no children."""
    tree, min_score = Tree(root_token), math.log(floor) if floor else -math.inf
    # The negated score of a path, its parent's node, and the path.
    waiting: list[tuple[float, int, TokenPath]] = []
    node, path = ROOT, TokenPath()
    while len(tree) <= nodes:
        score = tree.logprobs[node]
        if node == ROOT or (len(path) < depth and score >= min_score):
            for token, logprob in expand(path):
                heapq.heappush(waiting, (-score - min(logprob, 0.0), node, (*path, token)))
        if not waiting:
            break
        cost, parent, path = heapq.heappop(waiting)
        node = tree.add(parent, path[-1], -cost)
    return tree


def fixed_tree(root_token: int, paths: Paths, depth: int, expand: Expand) -> Tree:
    search = FixedSearch(root_token, paths, depth)
    while search.frontier:
        search.offer([expand(token_path(search.expanded, node)) for node in search.frontier])
    return search.result()


def token_path(tree: Tree, node: int) -> TokenPath:
    return tuple(tree.tokens[each] for each in tree.paths[node])
