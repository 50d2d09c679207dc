"""Calibration: corrects a draft's probabilities by how often it has been right."""

import math
from collections.abc import Sequence

from tgi_eagle.core.tree import ROOT, Tree
from tgi_eagle.speculate import tuning

TokenPath = tuple[int, ...]  # tokens below a root
NodeProbs = dict[TokenPath, float]  # given that the parent is reached; parents come first


def node_probs_of(tree: Tree) -> NodeProbs:
    paths: list[TokenPath] = [()]
    node_probs: NodeProbs = {}
    for node in range(1, len(tree)):
        parent = tree.parents[node]
        paths.append((*paths[parent], tree.tokens[node]))
        node_probs[paths[node]] = math.exp(min(tree.logprobs[node] - tree.logprobs[parent], 0.0))
    return node_probs


def path_probs_of(node_probs: NodeProbs) -> dict[TokenPath, float]:
    """The probability of reaching each node from the root."""
    path_probs: dict[TokenPath, float] = {(): 1.0}
    for path, prob in node_probs.items():
        path_probs[path] = path_probs[path[:-1]] * prob
    del path_probs[()]
    return path_probs


def merge_probs(first: NodeProbs, second: NodeProbs) -> NodeProbs:
    """Two drafters that agree make a token likelier than either says."""
    merged = dict(first)
    for path, prob in second.items():
        low, high = sorted((prob, merged.get(path, 0.0)))
        merged[path] = high + tuning.AGREEMENT_WEIGHT * low * (1 - high)
    return merged


def tree_of(root_token: int, paths: Sequence[TokenPath]) -> Tree:
    tree = Tree(root_token)
    nodes: dict[TokenPath, int] = {(): ROOT}
    for path in paths:
        nodes[path] = tree.add(nodes[path[:-1]], path[-1])
    return tree


class Calibration:
    """For each bin of claimed probabilities, the ratio of accepted tokens to claimed ones."""

    def __init__(self) -> None:
        self._hits = [tuning.CALIBRATION_PRIOR] * tuning.CALIBRATION_BINS
        self._claims = [tuning.CALIBRATION_PRIOR] * tuning.CALIBRATION_BINS

    @property
    def factors(self) -> list[float]:
        return [hits / claims for hits, claims in zip(self._hits, self._claims, strict=True)]

    def corrected(self, node_probs: NodeProbs) -> NodeProbs:
        hits, claims, corrected = self._hits, self._claims, {}
        for path, prob in node_probs.items():
            index = _bin(prob)
            corrected[path] = min(tuning.MAX_PROB, prob * hits[index] / claims[index])
        return corrected

    def update(self, node_probs: NodeProbs, emitted: TokenPath) -> None:
        """A node is tested whenever its parent is reached, whether it was verified or not."""
        for path, prob in node_probs.items():
            depth = len(path)
            if depth > len(emitted) or path[:-1] != emitted[: depth - 1]:
                continue
            index = _bin(prob)
            self._hits[index] *= tuning.CALIBRATION_DECAY
            self._claims[index] *= tuning.CALIBRATION_DECAY
            self._claims[index] += prob + tuning.CALIBRATION_MIN_CLAIM
            if path[-1] == emitted[depth - 1]:
                self._hits[index] += 1


def _bin(prob: float) -> int:
    return int(prob * tuning.CALIBRATION_BINS) if prob < 1 else tuning.CALIBRATION_BINS - 1
