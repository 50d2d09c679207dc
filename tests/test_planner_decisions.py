"""`--speculate auto`, in a world whose clock and whose draft's luck the test dictates."""

import math
import random
from statistics import mean, mode
from unittest import mock

import pytest

from tgi_eagle.core.pages import PageTable
from tgi_eagle.core.tree import Tree
from tgi_eagle.inputs.prompt import Prompt
from tgi_eagle.speculate.acceptance import accept
from tgi_eagle.speculate.calibration import node_probs_of, tree_of
from tgi_eagle.speculate.costs import DraftPass, DraftPassCosts, Load, PassCosts, StepCosts
from tgi_eagle.speculate.device_search import SearchShape
from tgi_eagle.speculate.drafter import SequenceData, TreeBudget
from tgi_eagle.speculate.lookup import LookupDrafter
from tgi_eagle.speculate.planner import TreePlanner
from tgi_eagle.speculate.selection import select_nodes
from tgi_eagle.speculate.step_trees import StepTrees, UnreadTree
from tgi_eagle.speculate.tree_search import ThriftySearch


def roofline(rows):
    """Memory-bound up to eight rows, and arithmetic-bound from there."""
    return 1e-3 * max(8.0 + 0.1 * rows, 1.1 * rows)


def memory_bound(rows):
    return 8e-3 + 1e-4 * rows


class World:
    def __init__(self, start_up=roofline, has_draft=True):
        self._propose = self._draft if has_draft else None
        self.now, self.cost, self.luck, self.drafts = 0.0, roofline, 0.8, 0
        self.draft_seconds, self.catch_up_seconds, self._seen = 5e-4, 0.0, {}
        self._rng = random.Random(0)
        self._planner = TreePlanner(
            StepCosts({n: start_up(n) for n in (1, 2, 4, 8, 16, 32)}), clock=lambda: self.now
        )

    def _draft(self, budgets):
        """A chain that claims 0.8 for each token, whatever its real luck."""
        self.now += self.draft_seconds + 5e-5 * len(budgets)
        for budget in budgets:
            self._draft_extend(budget.sequence)
        self.drafts += 1
        trees = [Tree(budget.sequence.tokens[-1]) for budget in budgets]
        for budget, tree in zip(budgets, trees, strict=True):
            for depth, token in enumerate(
                self._texts[budget.sequence][len(budget.sequence.tokens) :][: budget.nodes]
            ):
                guess = token if self._rng.random() < self.luck else -1
                tree.add(depth, guess, (depth + 1) * math.log(0.8))
        return StepTrees({b.sequence: tree for b, tree in zip(budgets, trees, strict=True)})

    def _draft_extend(self, context):
        unseen = (len(context.tokens) - self._seen.get(context, 0)) % 64
        self.now += self.catch_up_seconds * unseen
        self._seen[context] = len(context.tokens)

    def run(self, streams, steps, period=None, speculating=None):
        """The mean nodes a stream in the later half of the steps, and the speed against plain."""
        contexts = [SequenceData(Prompt([0]), [0], PageTable(16), None) for _ in range(streams)]
        self._texts = {
            c: [i % period if period else i for i in range(40 * steps)] for c in contexts
        }
        wanted = contexts[:speculating]
        budgets = [TreeBudget(c, 31 if c in wanted else 0, 99) for c in contexts]
        nodes, tokens, seconds, self.drafts = [], [], [], 0
        for _ in range(steps):
            started, before = self.now, sum(len(c.tokens) for c in contexts)
            trees = self._planner.plan(budgets, streams, self._propose).on_host
            nodes.append(sum(len(tree) - 1 for tree in trees.values()))
            for context in contexts:
                self._follow(context, trees.get(context) or Tree(0))
            self.now += self.cost(streams + nodes[-1]) * self._rng.uniform(0.9, 1.1)
            self._planner.learn(self.now - started, read_back={})
            tokens.append(sum(len(c.tokens) for c in contexts) - before)
            seconds.append(self.now - started)
        late = slice(steps // 2, None)
        plain = streams / self.cost(streams)
        return mean(nodes[late]) / streams, sum(tokens[late]) / sum(seconds[late]) / plain

    def _follow(self, context, tree):
        def emit(node):
            context.tokens.append(self._texts[context][len(context.tokens)])
            return context.tokens[-1]

        accept(tree, emit)


def test_lookup_alone_recovers_from_a_stall_in_the_start_up_timing():
    world = World(lambda rows: roofline(rows) * (10 if rows > 1 else 1), has_draft=False)
    assert world.run(1, 600, period=20)[1] > 5


def test_under_load_the_tree_shrinks_to_the_root_and_then_grows_back():
    world = World()
    for streams, least, most, speed in (
        (1, 5, 9, 3.0),
        (4, 0.7, 2, 1.4),
        (32, 0, 0.05, 0.98),
        (1, 5, 9, 3.0),
    ):
        nodes, speed_up = world.run(streams, 200)
        assert least <= nodes <= most and speed_up > speed


def test_it_goes_by_measured_time_though_acceptance_stays_high():
    world = World()
    assert world.run(1, 100)[0] > 5
    world.cost = lambda rows: 8e-3 * rows**1.2
    nodes, speed_up = world.run(1, 400)
    assert nodes < 0.2 and speed_up > 0.9
    world.cost = roofline
    assert world.run(1, 1200)[0] > 4


@pytest.mark.parametrize(("streams", "cost"), [(1, roofline), (4, roofline), (32, memory_bound)])
def test_a_confident_but_useless_draft_backs_off_until_it_is_of_use(streams, cost):
    world = World(cost)
    world.cost, world.luck = cost, 0
    assert world.run(streams, 400)[1] > 0.97
    assert world.drafts < 80
    world.luck = 0.8
    assert world.run(streams, 400)[1] > 1.3


def test_requests_that_do_not_speculate_are_not_made_to_wait_for_one_that_does():
    nodes, speed_up = World().run(32, 200, speculating=1)
    assert nodes * 32 < 0.5 and speed_up > 0.99
    assert World().run(2, 200, speculating=1)[1] > 1.5


def test_catching_up_after_a_long_back_off_does_not_make_a_draft_look_slow():
    world = World()
    world.luck, world.catch_up_seconds = 0, 1e-4
    world.run(4, 2000)
    world.luck = 0.8
    assert world.run(4, 400)[1] > 1.3


def test_a_draft_that_backed_off_for_being_slow_is_timed_again():
    world = World()
    world.draft_seconds = 0.05
    world.run(1, 200)
    world.run(1, 400)
    assert world.drafts < 40
    world.draft_seconds = 5e-4
    assert world.run(1, 400)[1] > 3


def test_text_that_repeats_takes_long_strides_without_the_draft():
    world = World()
    world.cost = memory_bound
    nodes, speed_up = world.run(1, 600, period=50)
    assert nodes > 20 and speed_up > 12 and world.drafts < 40


@pytest.mark.parametrize(("streams", "least", "most"), [(1, 390, 400), (16, 20, 40)])
def test_under_load_a_fruitless_lookup_backs_off_until_it_is_of_use(streams, least, most):
    world = World(memory_bound, has_draft=False)
    world.cost = memory_bound
    with mock.patch.object(
        LookupDrafter, "chain", autospec=True, side_effect=LookupDrafter.chain
    ) as chain:
        world.run(streams, 400)
    assert least <= chain.call_count / streams <= most
    assert world.run(streams, 200, period=20)[1] > 3


def test_a_sequences_keys_are_read_once_however_many_rows_it_has():
    """Or a long context in a large batch would be held against every node."""

    def truth(rows, load):
        return memory_bound(rows) + (rows * 2e-7 + load.sequences * 3e-6) * load.context_length

    costs = StepCosts({n: memory_bound(n) for n in (1, 8, 64)}, 2e-7, read_seconds=3e-6)
    for context in range(100, 1000):
        costs.update(16, Load(16, context), truth(16, Load(16, context)))
    load = Load(16, 1000)
    assert costs.seconds([16, 32], load) == pytest.approx([truth(16, load), truth(32, load)])


def test_selection_looks_past_a_jump_in_cost_and_stops_where_a_row_is_not_repaid():
    seconds = [1.0, 2.0, 2.0, 2.0, 2.5]
    assert select_nodes([0.75, 0.5, 0.5, 0.25], seconds, token_rate=1) == (3, 0.75)
    assert select_nodes([0.75, 0.5, 0.5, 0.25], seconds, token_rate=2) == (0, 0)
    assert select_nodes([0.75, 0.5, 0.5, 0.25], seconds, token_rate=2, min_nodes=1) == (3, -0.25)


class CostlyWorld(World):
    """Each level is a pass of a third of the target's time, and of all of it for many rows."""

    def __init__(self):
        super().__init__()
        self.luck, self._level = 0.9, lambda rows: 1e-3 * max(2.5 + 0.2 * rows, 1.1 * rows)
        times = [{rows: cost(rows) for rows in (1, 4, 16)} for cost in (self._level, roofline)]
        costs = StepCosts({rows: roofline(rows) for rows in (1, 2, 4, 8, 16, 32)})
        self._planner = TreePlanner(costs, PassCosts(*times), clock=lambda: self.now)

    def _draft(self, budgets):
        searches = {b.sequence: ThriftySearch(0, b.nodes, b.depth, b.floor) for b in budgets}
        self.drafts += 1
        while growing := [item for item in searches.items() if item[1].frontier]:
            self.now += self._level(len(growing))
            for sequence, search in growing:
                token = self._texts[sequence][len(sequence.tokens) + search.frontier.start]
                search.offer([[(token if self._rng.random() < self.luck else -1, math.log(0.9))]])
        return StepTrees({sequence: search.result() for sequence, search in searches.items()})


def test_a_costly_draft_goes_deep_for_one_stream_and_backs_off_under_load():
    world = CostlyWorld()
    nodes, speed_up = world.run(1, 300)
    assert 2 <= nodes <= 6 and speed_up > 1.55  # the best chain has 1.7
    assert world.run(32, 200)[1] > 0.96 and world.drafts < 12
    assert world.run(1, 300)[1] > 1.55


def test_a_costly_draft_that_is_wrong_costs_little_until_it_is_right_again():
    world = CostlyWorld()
    world.luck = 0
    assert world.run(1, 600)[1] > 0.95
    world.luck = 0.9
    assert world.run(1, 1200)[1] > 1.55  # it is tried only now and then, so this takes long


class GpuWorld(World):
    """The draft's trees are unread, a level costs `level_seconds`, and no clock shows that."""

    def __init__(self, level_seconds):
        super().__init__()
        self.cost, self.luck, self.sizes = lambda rows: 6e-3 + 4e-6 * rows, 0.7, []
        self._seconds = lambda nodes: level_seconds * SearchShape.of(nodes, 99).levels
        passes = {DraftPass(1, nodes): self._seconds(nodes) for nodes in (1, 2, 3, 5, 7, 15)}
        costs = StepCosts({rows: self.cost(rows) for rows in (1, 2, 4, 8, 16, 32)})
        self._planner = TreePlanner(costs, DraftPassCosts(passes), clock=lambda: 0.0)

    def step(self, context):
        chains, passes = {}, []

        def draft(budgets):
            (budget,) = budgets
            passes.append(DraftPass(1, budget.nodes))
            chains.update(self._draft(budgets).on_host)
            return StepTrees(unread={context: UnreadTree(0, budget.nodes, budget.nodes)})

        unread = self._planner.plan([TreeBudget(context, 31, 99)], 1, draft).unread.get(context)
        nodes = unread.nodes if unread else 0
        self._follow(
            context, tree_of(0, list(node_probs_of(chains[context]))[:nodes]) if unread else Tree(0)
        )
        seconds = self.cost(1 + nodes) + sum(self._seconds(size) for _, size in passes)
        self._planner.learn(seconds, chains, passes)
        self.sizes.append(passes[0].nodes if passes else 0)
        return unread

    def usual_size(self, period=None):
        context = SequenceData(Prompt([0]), [0], PageTable(16), None)
        self._texts = {context: [i % period if period else i for i in range(9000)]}
        self.unread = [self.step(context) for _ in range(300)]
        return mode(self.sizes[150:])


@pytest.mark.parametrize(
    ("level_seconds", "sizes"), [(2e-5, {15}), (1e-3, {3, 5, 7}), (2.5e-3, {1, 2}), (1e-2, {0})]
)
def test_on_a_gpu_the_drafts_passes_set_the_size_though_rows_are_free(level_seconds, sizes):
    assert GpuWorld(level_seconds).usual_size() in sizes


def test_on_a_gpu_lookups_chain_goes_with_the_drafts_tree_and_gets_rows_of_its_own():
    world = GpuWorld(1e-3)
    world.usual_size(period=20)
    merged = [tree for tree in world.unread if tree and tree.chain]
    assert merged and all(len(tree.calibration) == 8 for tree in merged)
    assert any(tree.nodes > tree.drafted for tree in merged)
