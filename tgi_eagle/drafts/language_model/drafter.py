"""What both language model drafters share: a search in which each level is a costly pass."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence

from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.options import MAX_SPECULATE, ModelOptions
from tgi_eagle.core.step import RotaryLayout, StepBuilder
from tgi_eagle.core.tree import Tree
from tgi_eagle.drafts.language_model.network import Network, Passes, Query
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.costs import PassCosts
from tgi_eagle.speculate.drafter import Drafter, SequenceData, TreeBudget
from tgi_eagle.speculate.proposal import Proposal, faulty_tree
from tgi_eagle.speculate.tree_search import (
    Children,
    FixedSearch,
    Search,
    ThriftySearch,
    parse_paths,
    repays_pass,
)

_GRAPH_ROWS = (1, 2, 4, 8, 16, 32, 64)  # by then, a pass costs too much beside the target's


class LanguageModelDrafter(Drafter):
    sharpness = tuning.SHARPNESS
    agreement = tuning.SMALL_MODEL_AGREEMENT
    weight_bytes: int  # roughly
    costs: PassCosts | None = None  # once `engine.pass_timing` has measured them

    def __init__(self, network: Network, target: Target, options: ModelOptions) -> None:
        self.network = network
        self._decoder = target.decoder
        self._paths = None if options.tree is None else parse_paths(options.tree)
        ranks = [path[-1] + 1 for path in self._paths or ()]
        self._children = min(max(ranks, default=tuning.MAX_CHILDREN), network.vocab_size)
        self._graph_rows: list[int] = []
        if target.backend.is_async and self._children <= tuning.MAX_CHILDREN:
            most = max(options.graph_sizes, default=0) * tuning.MAX_EXPANDED
            self._graph_rows = [rows for rows in _GRAPH_ROWS if rows <= most]
        self._passes: Passes | None = None

    def create_passes(self, cache: KVCache, network: Network | None = None) -> Passes:
        """Of its own network, by default. On a GPU, this captures graphs for that cache."""
        network = network or self.network
        if not (self._graph_rows and cache.spare_slot):
            return Passes(network, cache, self._children, self.sharpness)
        from tgi_eagle.drafts.language_model.graphed_passes import GraphedPasses  # needs Triton

        longest = self._decoder.spec.max_positions + 1 + MAX_SPECULATE
        pages = -(-min(longest, cache.spare_slot) // self._decoder.backend.page_size)
        passes = GraphedPasses(network, cache, self._children, self.sharpness, pages)
        passes.capture(self._graph_rows)
        return passes

    def lookahead(self, nodes: int) -> int:
        return nodes

    def propose(self, budgets: Sequence[TreeBudget]) -> Proposal:
        if self._is_too_wide(len(budgets), budgets):
            return Proposal.from_trees([Tree(budget.sequence.tokens[-1]) for budget in budgets])
        searches = {budget.sequence: self._search(budget) for budget in budgets}
        growing, failed = searches, set()
        guesses = self._root_children(list(searches))
        while True:
            remaining = iter(guesses)
            for sequence, search in growing.items():
                children = [next(remaining) for _ in search.frontier]
                if all(children):
                    search.offer(children)
                else:
                    failed.add(sequence)
            growing = {s: each for s, each in growing.items() if each.frontier and s not in failed}
            if not (growing and self._repays_pass(searches.values(), budgets)):
                break
            if self._is_too_wide(sum(len(each.frontier) for each in growing.values()), budgets):
                break
            guesses = self._run_frontiers(growing)
        return Proposal.from_trees(
            [
                faulty_tree(s.tokens[-1]) if s in failed else each.result()
                for s, each in searches.items()
            ]
        )

    @abstractmethod
    def _root_children(self, sequences: list[SequenceData]) -> list[Children]:
        """The guesses at what follows each one's newest token."""

    @abstractmethod
    def _layout(self, sequence: SequenceData) -> RotaryLayout:
        """The rotary positions at which it reads that sequence."""

    def _adapter(self, sequence: SequenceData) -> int:
        return 0

    def _run(self, builder: StepBuilder, queries: Sequence[Query]) -> list[Children]:
        assert self._passes is not None, "it has no KV cache yet"
        return self._passes.run(builder.build(), queries)

    def _search(self, budget: TreeBudget) -> Search:
        root = budget.sequence.tokens[-1]
        if self._paths is None:
            return ThriftySearch(root, budget.nodes, budget.depth, budget.floor)
        return FixedSearch(root, self._paths[: budget.nodes], budget.depth)

    def _repays_pass(self, searches: Iterable[Search], budgets: Sequence[TreeBudget]) -> bool:
        """Only the planner sets floors. Without it, a tree does not depend on its batch."""
        thrifty = [search for search in searches if isinstance(search, ThriftySearch)]
        if not thrifty or self.costs is None or budgets[0].floor is None:
            return True
        return repays_pass(thrifty, self.costs)

    def _is_too_wide(self, rows: int, budgets: Sequence[TreeBudget]) -> bool:
        """The planner's probes under load must not stall a GPU with a pass that has no graph."""
        return (
            bool(self._graph_rows) and rows > self._graph_rows[-1] and budgets[0].floor is not None
        )

    def _run_frontiers(self, searches: dict[SequenceData, Search]) -> list[Children]:
        builder = StepBuilder()
        queries: list[Query] = []
        for sequence, search in searches.items():
            length, tree = len(sequence.tokens), search.expanded
            for node in search.frontier:
                queries.append(Query(len(queries), sequence.noise, length + tree.depth(node)))
            builder.add_nodes(
                sequence.table,
                self._layout(sequence),
                length - 1,
                tree,
                search.frontier.start,
                self._adapter(sequence),
            )
        return self._run(builder, queries)
