"""Corrects what a draft believes by how often it has been right."""

from collections.abc import Sequence

from tgi_eagle.core.tree import ROOT, Tree

_BINS = 8
_PRIOR = 2.0  # tokens' worth of trust in the draft's own figure
_FADE = 0.99
_SUREST = 0.98

Path = tuple[int, ...]  # tokens below a root
Odds = dict[Path, float]  # each node's chance once its parent is reached; parents come first


def odds_of(tree: Tree) -> Odds:
    paths: list[Path] = [()]
    odds: Odds = {}
    for node in range(1, len(tree)):
        parent = tree.parent(node)
        paths.append((*paths[parent], tree.tokens[node]))
        odds[paths[node]] = tree.chances[node] / (tree.chances[parent] or 1.0)
    return odds


def chances_of(odds: Odds) -> dict[Path, float]:
    """The chance of reaching each node from the root."""
    chances: dict[Path, float] = {(): 1.0}
    for path, odd in odds.items():
        chances[path] = chances[path[:-1]] * odd
    del chances[()]
    return chances


def either(first: Odds, second: Odds) -> Odds:
    """Two drafters that agree make a token likelier, though they are far from independent."""
    merged = dict(first)
    for path, odd in second.items():
        low, high = sorted((odd, merged.get(path, 0.0)))
        merged[path] = high + 0.5 * low * (1 - high)
    return merged


def tree_of(root_token: int, paths: Sequence[Path]) -> Tree:
    tree = Tree(root_token)
    nodes: dict[Path, int] = {(): ROOT}
    for path in paths:
        nodes[path] = tree.add(nodes[path[:-1]], path[-1])
    return tree


class Calibration:
    def __init__(self) -> None:
        self._hits = [_PRIOR] * _BINS
        self._claims = [_PRIOR] * _BINS

    def corrected(self, odds: Odds) -> Odds:
        factors = [hits / claims for hits, claims in zip(self._hits, self._claims, strict=True)]
        return {path: min(_SUREST, odd * factors[_bin(odd)]) for path, odd in odds.items()}

    def note(self, odds: Odds, emitted: Path) -> None:
        """A node is tested whenever its parent is reached, whether it was verified or not."""
        for path, odd in odds.items():
            if len(path) <= len(emitted) and path[:-1] == emitted[: len(path) - 1]:
                index = _bin(odd)
                self._hits[index] = _FADE * self._hits[index] + (path[-1] == emitted[len(path) - 1])
                self._claims[index] = _FADE * self._claims[index] + odd + 1e-3


def _bin(odd: float) -> int:
    return min(int(odd * _BINS), _BINS - 1)
