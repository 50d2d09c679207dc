import math
import random
from itertools import product

import pytest

from tgi_eagle.speculate.tree_search import TreeSearch, max_expanded


def grow(children_of, nodes, depth=99):
    search = TreeSearch(99, nodes, depth)
    while search.frontier:
        search.offer([children_of(path) for path in paths(search.expanded, search.frontier)])
    assert len(search.expanded) - 1 <= max_expanded(nodes)
    tree = search.result()
    return set(paths(tree, range(1, len(tree))))


def paths(tree, nodes):
    return [tuple(tree.tokens[step] for step in tree.paths[node]) for node in nodes]


def fixed(*probabilities):
    return lambda path: list(enumerate(map(math.log, probabilities)))


def test_a_confident_draft_gets_a_chain():
    assert grow(fixed(1.0, 1e-9), 4) == {(0,), (0, 0), (0, 0, 0), (0, 0, 0, 0)}


def test_a_doubtful_draft_gets_a_fan():
    assert grow(fixed(0.25, 0.25, 0.25, 0.25), 4) == {(0,), (1,), (2,), (3,)}


def test_no_node_lies_deeper_than_the_answer_can_go():
    assert grow(fixed(0.9, 0.1), 4, depth=2) == {(0,), (0, 0), (1,), (0, 1)}


@pytest.mark.parametrize("seed", range(20))
def test_small_trees_hold_the_likeliest_paths(seed):
    def children_of(path):
        first = random.Random(f"{seed}{path}").uniform(0.5, 0.95)
        return fixed(first, 1 - first)(path)

    def score(path):
        return sum(children_of(path[:level])[token][1] for level, token in enumerate(path))

    every_path = [path for length in range(1, 6) for path in product((0, 1), repeat=length)]
    assert grow(children_of, 5) == set(sorted(every_path, key=score)[-5:])
