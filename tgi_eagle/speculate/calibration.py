"""Corrects what a draft believes by how often it has been right."""

from collections.abc import Sequence

from tgi_eagle.core.tree import ROOT, Tree

_BINS = 8
_PRIOR = 2.0  # tokens' worth of trust in the draft's own figure
_FADE = 0.99
_MAX_PROB = 0.98

TokenPath = tuple[int, ...]  # tokens below a root
NodeProbs = dict[
    TokenPath, float
]  # each node's chance once its parent is reached; parents come first


def node_probs_of(tree: Tree) -> NodeProbs:
    paths: list[TokenPath] = [()]
    node_probs: NodeProbs = {}
    for node in range(1, len(tree)):
        parent = tree.parent(node)
        paths.append((*paths[parent], tree.tokens[node]))
        node_probs[paths[node]] = tree.path_probs[node] / (tree.path_probs[parent] or 1.0)
    return node_probs


def path_probs_of(node_probs: NodeProbs) -> dict[TokenPath, float]:
    """The chance of reaching each node from the root."""
    path_probs: dict[TokenPath, float] = {(): 1.0}
    for path, prob in node_probs.items():
        path_probs[path] = path_probs[path[:-1]] * prob
    del path_probs[()]
    return path_probs


def merge_probs(first: NodeProbs, second: NodeProbs) -> NodeProbs:
    """Two drafters that agree make a token likelier, though they are far from independent."""
    merged = dict(first)
    for path, prob in second.items():
        low, high = sorted((prob, merged.get(path, 0.0)))
        merged[path] = high + 0.5 * low * (1 - high)
    return merged


def tree_of(root_token: int, paths: Sequence[TokenPath]) -> Tree:
    tree = Tree(root_token)
    nodes: dict[TokenPath, int] = {(): ROOT}
    for path in paths:
        nodes[path] = tree.add(nodes[path[:-1]], path[-1])
    return tree


class Calibration:
    def __init__(self) -> None:
        self._hits = [_PRIOR] * _BINS
        self._claims = [_PRIOR] * _BINS

    def corrected(self, node_probs: NodeProbs) -> NodeProbs:
        factors = [hits / claims for hits, claims in zip(self._hits, self._claims, strict=True)]
        return {
            path: min(_MAX_PROB, prob * factors[_bin(prob)]) for path, prob in node_probs.items()
        }

    def note(self, node_probs: NodeProbs, emitted: TokenPath) -> None:
        """A node is tested whenever its parent is reached, whether it was verified or not."""
        for path, prob in node_probs.items():
            if len(path) <= len(emitted) and path[:-1] == emitted[: len(path) - 1]:
                index = _bin(prob)
                self._hits[index] = _FADE * self._hits[index] + (path[-1] == emitted[len(path) - 1])
                self._claims[index] = _FADE * self._claims[index] + prob + 1e-3


def _bin(prob: float) -> int:
    return min(int(prob * _BINS), _BINS - 1)
