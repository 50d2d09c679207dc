"""Scores drafts on held-out traffic, with the serving code and the server's own settings."""

from collections.abc import Callable, Sequence
from operator import itemgetter

from tgi_eagle.core.options import USUAL_SPECULATE, ModelOptions
from tgi_eagle.core.tree import Tree
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.engine.replay import Recording, replay
from tgi_eagle.engine.statistics import TreeCounts
from tgi_eagle.learn.speed import CostModel, Score
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.calibration import (
    Calibration,
    NodeProbs,
    merge_probs,
    node_probs_of,
    path_probs_of,
    tree_of,
)
from tgi_eagle.speculate.drafter import Committed, Drafter, SequenceData, TreeBudget
from tgi_eagle.speculate.lookup import LookupDrafter
from tgi_eagle.speculate.proposal import Proposal, build_tree
from tgi_eagle.speculate.tree_search import parse_paths
from tgi_eagle.train.features import Features

_SAMPLES_AT_ONCE = 8
_USUAL_SPEED = 2  # a node pays if it adds more tokens than this makes in the node's time


class Judge:
    def __init__(
        self,
        target: Target,
        options: ModelOptions,
        costs: CostModel,
        aux_layer_ids: Sequence[int],
        rest: Callable[[], None],
    ) -> None:
        """`rest` is called between parts of the work."""
        self._target, self._options, self._costs = target, options, costs
        self._aux_layer_ids = aux_layer_ids
        self._rest = rest

    def score(self, draft: Draft | None, samples: Sequence[Features]) -> Score:
        """Of a draft that reads the stored states, or else of lookup."""
        target, options, costs = self._target, self._options, self._costs
        paths = None if options.tree is None else parse_paths(options.tree)
        network = None if draft is None else create_drafter(draft, target, paths)
        least_prob = None if options.speculate else _USUAL_SPEED * costs.node
        drafter = _AsServed(network, least_prob, target.spec.vocab_size)
        counts = TreeCounts()
        for first in range(0, len(samples), _SAMPLES_AT_ONCE):
            recordings = [self._recording(s) for s in samples[first : first + _SAMPLES_AT_ONCE]]
            part = replay(target, drafter, recordings, options.speculate or tuning.MAX_DRAFTED)
            counts.by_nodes += part.by_nodes
            counts.by_accepted += part.by_accepted
            self._rest()
        step = costs.verifying(counts)
        if draft is not None:
            step += costs.drafting(draft.config, drafter.levels / max(1, counts.by_nodes.total()))
        return Score(counts.tokens_per_step, counts.tokens_per_step / step)

    def _recording(self, sample: Features) -> Recording:
        target = self._target
        aux = sample.aux.to(target.backend.device, target.backend.dtype)
        states = zip(self._aux_layer_ids, aux.split(target.spec.hidden_size, dim=1), strict=True)
        prompt = sample.as_prompt(target, int(sample.answer_positions[0]))
        return Recording(prompt, sample.tokens.tolist(), dict(states))


class _AsServed(Drafter):
    """Under `auto`, lookup works beside any draft, and only the nodes that pay are verified."""

    def __init__(self, network: Drafter | None, least_prob: float | None, vocab_size: int) -> None:
        """`least_prob` is that of a node which pays, or None for trees of a fixed size."""
        self.aux_layer_ids = () if network is None else network.aux_layer_ids
        self.levels = 0  # of the network's trees so far
        self._network, self._least_prob, self._vocab_size = network, least_prob, vocab_size
        self._lookup = LookupDrafter()
        self._calibration = Calibration()
        self._claims: dict[SequenceData, tuple[NodeProbs, int]] = {}  # the last, and from where

    def allocate(self, slots: int) -> None:
        self._claims.clear()
        if self._network is not None:
            self._network.allocate(slots)

    def lookahead(self, nodes: int) -> int:
        return 0 if self._network is None else self._network.lookahead(nodes)

    def extend(self, committed: Sequence[Committed]) -> None:
        if self._network is not None:
            self._network.extend(committed)

    def propose(self, budgets: Sequence[TreeBudget]) -> Proposal:
        if self._least_prob is None:
            if self._network is None:
                return self._lookup.propose(budgets)
            return Proposal.from_trees(self._drafted(budgets))
        drafted = self._drafted([budget._replace(nodes=USUAL_SPECULATE) for budget in budgets])
        pairs = zip(budgets, drafted, strict=True)
        return Proposal.from_trees([self._merged(b, tree, self._least_prob) for b, tree in pairs])

    def _drafted(self, budgets: Sequence[TreeBudget]) -> list[Tree]:
        roots = [budget.sequence.tokens[-1] for budget in budgets]
        if self._network is None:
            return [Tree(root) for root in roots]
        proposed = zip(roots, self._network.propose(budgets).read(), strict=True)
        trees = [build_tree(root, nodes, self._vocab_size) for root, nodes in proposed]
        self.levels += sum(max(map(len, tree.paths)) for tree in trees)
        return trees

    def _merged(self, budget: TreeBudget, drafted: Tree, least_prob: float) -> Tree:
        sequence, claimed = budget.sequence, node_probs_of(drafted)
        if sequence in self._claims:
            earlier, start = self._claims[sequence]
            self._calibration.update(earlier, emitted=tuple(sequence.tokens[start:]))
        self._claims[sequence] = claimed, len(sequence.tokens)
        chain = node_probs_of(self._lookup.chain(budget, tuning.LOOKUP_MIN_PROB))
        probs = path_probs_of(merge_probs(self._calibration.corrected(claimed), chain))
        ranked = sorted(probs.items(), key=itemgetter(1), reverse=True)[: budget.nodes]
        return tree_of(sequence.tokens[-1], [path for path, prob in ranked if prob >= least_prob])
