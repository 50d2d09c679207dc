import math
import random
from itertools import product

import pytest

from tgi_eagle.speculate.costs import PassCosts
from tgi_eagle.speculate.tree_search import ThriftySearch, TreeSearch, max_expanded, repays_pass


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


def test_a_costly_level_runs_only_if_its_nodes_and_its_batch_repay_it():
    def search(*probs):
        found = ThriftySearch(0, nodes=7, depth=7, floor=0.6)
        found.offer([[(token, math.log(prob)) for token, prob in enumerate(probs)]])
        return found

    assert [len(search(*p).frontier) for p in ([0.9, 0.1], [0.4, 0.35], [0.5, 0.1])] == [1, 2, 0]
    costs = PassCosts(draft={1: 1.0, 4: 1.5}, target={1: 3.0, 4: 3.0})
    assert repays_pass([search(0.9)] * 4, costs)
    assert not repays_pass([search(0.9), *[search(0.3)] * 3], costs)
