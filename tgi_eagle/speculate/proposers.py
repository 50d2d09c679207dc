"""The planner's sources of candidate nodes: prompt lookup and the draft.

Each decides whether it is worth asking in a step, backs off when it is not, and reports its time.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from tgi_eagle.core.tree import Tree
from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.backoff import Backoff
from tgi_eagle.speculate.calibration import Calibration, NodeProbs, node_probs_of, path_probs_of
from tgi_eagle.speculate.costs import DraftPassCosts, PassCosts
from tgi_eagle.speculate.drafter import SequenceData, TreeBudget
from tgi_eagle.speculate.lookup import LookupDrafter
from tgi_eagle.speculate.selection import select_nodes
from tgi_eagle.speculate.step_trees import StepTrees

Clock = Callable[[], float]
Propose = Callable[[Sequence[TreeBudget]], StepTrees]


class StepEstimate(NamedTuple):
    """What the planner expects of the step that it is planning."""

    number: int
    rows: int  # with no tree
    seconds: Callable[[range], list[float]]  # for each of these numbers of rows
    plain_rate: float  # tokens a second, without speculation
    token_rate: float  # and with it, of late
    is_probe: bool  # it is to have larger trees than seem best


@dataclass
class Offer:
    trees: StepTrees = field(default_factory=StepTrees)
    seconds: float = 0.0  # that it took to make them


class LookupProposer:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._drafter = LookupDrafter()
        self._backoff = Backoff(retry=True)

    def propose(self, step: StepEstimate, budgets: Sequence[TreeBudget]) -> Offer:
        """Its cost grows with the batch, and so does its back-off."""
        if not (step.is_probe or self._backoff.is_due(step.number, interval=len(budgets))):
            return Offer()
        self._backoff.record_try(step.number, retry=False)
        started = self._clock()
        chains = {b.sequence: self._drafter.chain(b, tuning.LOOKUP_MIN_PROB) for b in budgets}
        trees = StepTrees({sequence: chain for sequence, chain in chains.items() if len(chain) > 1})
        return Offer(trees, self._clock() - started)

    def record_gain(self, step: StepEstimate, gain: float) -> None:
        """`gain` is what all of the step's nodes are expected to add, in tokens a sequence."""
        if self._backoff.last_step == step.number:
            self._backoff.record_try(step.number, retry=gain >= tuning.MIN_GAIN)


@dataclass
class _DraftCost:
    """In seconds."""

    step: float
    level: float


class DraftProposer:
    _spare_nodes = tuning.SPARE_NODES

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._backoff = Backoff()
        self._costs: dict[int, _DraftCost] = {}  # by the batch's order of magnitude
        self._calibrations: dict[bool, Calibration] = defaultdict(Calibration)  # greedy or not
        # The calibrated probability of a tree's likeliest node, of its second, and so on.
        ranks = range(1, tuning.MAX_DRAFTED + 1)
        self._mean_probs = [tuning.FIRST_CHILD_PROB / rank for rank in ranks]

    def expected_tokens(self, nodes: int) -> float:
        """That a usual tree of this size adds."""
        return sum(self.expected_probs(nodes))

    def sufficient_match(self) -> float:
        """The tokens that lookup's chain must promise for the draft not to be asked."""
        return tuning.LOOKUP_SUFFICES * self.expected_tokens(tuning.LOOKUP_SUFFICES_NODES)

    def expected_probs(self, nodes: int) -> list[float]:
        """Of the nodes of a usual tree, the likeliest first."""
        return self._mean_probs[:nodes]

    def calibration(self, sequence: SequenceData) -> Calibration:
        return self._calibrations[sequence.noise is None]

    def calibrated(self, sequence: SequenceData, tree: Tree) -> NodeProbs:
        return self.calibration(sequence).corrected(node_probs_of(tree))

    def propose(self, step: StepEstimate, budgets: Sequence[TreeBudget], draft: Propose) -> Offer:
        count = len(budgets)
        if not count:
            return Offer()
        probs, seconds = self._prospects(step, count)
        cost = self._cost(count, plain_seconds=seconds[0])

        # Under load, a single level may pay where the usual depth does not.
        gain = max(
            select_nodes(probs, seconds, step.plain_rate).gain - step.plain_rate * cost.step,
            select_nodes(probs[:1], seconds[:2], step.plain_rate).gain
            - step.plain_rate * cost.level,
        )
        if not self._is_worth_asking(step, count, gain):
            return Offer()

        best = select_nodes(probs, seconds, step.token_rate, min_nodes=1).nodes
        nodes = min(best + self._spare_nodes, tuning.MAX_DRAFTED)
        # A node is worth expanding if its first child repays its row and its share of the pass.
        child_seconds = ((seconds[best] - seconds[0]) / best + cost.level) / count
        floor = step.token_rate * child_seconds / self._child_prob()
        wanted = [TreeBudget(b.sequence, min(b.nodes, nodes), b.depth, floor) for b in budgets]

        started = self._clock()
        trees = draft(wanted)
        offer = Offer(trees, self._clock() - started)
        self._record_cost(step, cost, offer)
        return offer

    def learn(self, trees: Mapping[SequenceData, Tree], starts: Mapping[SequenceData, int]) -> None:
        """Compares the draft's trees with the tokens that have followed since `starts`."""
        mean_probs = self._mean_probs
        for sequence, tree in trees.items():
            calibration, node_probs = self.calibration(sequence), node_probs_of(tree)
            calibration.update(node_probs, emitted=tuple(sequence.tokens[starts[sequence] :]))
            path_probs = path_probs_of(calibration.corrected(node_probs)).values()
            for rank, prob in enumerate(sorted(path_probs, reverse=True)):
                mean_probs[rank] += tuning.PROB_RATE * (prob - mean_probs[rank])
        self._mean_probs = list(accumulate(mean_probs, min))

    def _prospects(self, step: StepEstimate, count: int) -> tuple[list[float], list[float]]:
        """What each rank of node adds, and the step's times, if `count` trees have one size."""
        probs = [count * prob for prob in self._mean_probs]
        seconds = step.seconds(range(step.rows, step.rows + count * len(probs) + 1, count))
        return probs, seconds

    def _is_worth_asking(self, step: StepEstimate, count: int, gain: float) -> bool:
        is_due = self._backoff.is_due(step.number, interval=tuning.DRAFT_BACKOFF_STEPS * count)
        return gain > tuning.MIN_GAIN * count or is_due or step.is_probe

    def _cost(self, count: int, plain_seconds: float) -> _DraftCost:
        magnitude = count.bit_length()
        if magnitude not in self._costs:
            level = self._level_share(count) * plain_seconds
            self._costs[magnitude] = _DraftCost(step=2 * level, level=level)
        return self._costs[magnitude]

    def _level_share(self, count: int) -> float:
        """Of a plain step, until a level has been timed in serving."""
        return tuning.DRAFT_COST_GUESS / 2

    def _child_prob(self) -> float:
        """That expanding a node adds a token, once the target has reached it."""
        return tuning.FIRST_CHILD_PROB

    def _record_cost(self, step: StepEstimate, cost: _DraftCost, offer: Offer) -> None:
        is_retiming = self._backoff.retry
        # After a gap it was catching up too, so only the next step would show its usual time.
        follows_gap = step.number > self._backoff.last_step + 1
        self._backoff.record_try(step.number, retry=follows_gap and step.is_probe)
        if follows_gap:
            return
        rate = tuning.DRAFT_RETIMING_RATE if is_retiming else tuning.DRAFT_COST_RATE
        seconds = min(offer.seconds, tuning.DRAFT_COST_MAX_RATIO * cost.step)
        cost.step += rate * (seconds - cost.step)
        cost.level += rate * (seconds / self._passes_of(offer) - cost.level)

    def _passes_of(self, offer: Offer) -> int:
        return max([1, *(max(map(len, tree.paths)) for tree in offer.trees.on_host.values())])


class ParallelDraftProposer(DraftProposer):
    """For a draft that guesses a block in one pass, which a single level costs in full."""

    def _passes_of(self, offer: Offer) -> int:
        return 1


class CostlyDraftProposer(DraftProposer):
    """For a language model, whose levels cost much and are mostly right.

    The floor alone sets the depth, so a sure chain runs on and a doubtful one ends after a pass.
    """

    _spare_nodes = tuning.MAX_DRAFTED

    def __init__(self, clock: Clock, passes: PassCosts) -> None:
        super().__init__(clock)
        self._passes = passes
        self._mean_probs = [tuning.SELF_AGREEMENT**rank for rank in range(1, self._spare_nodes + 1)]

    def sufficient_match(self) -> float:
        """Lookup's chain is free, so it need only beat what the draft gains after its cost."""
        return tuning.LOOKUP_SUFFICES * max(self._passes.speed_up(self._child_prob()) - 1, 0.5)

    def _level_share(self, count: int) -> float:
        return self._passes.share(count)

    def _child_prob(self) -> float:
        return max(self._mean_probs[0], tuning.CALIBRATION_MIN_CLAIM)


class DeviceDraftProposer(DraftProposer):
    """A GPU pays for all of a size's passes in every step, so it is the size that is chosen."""

    def __init__(self, clock: Clock, passes: DraftPassCosts) -> None:
        super().__init__(clock)
        self._passes = passes
        self._sizes = [size for size in passes.sizes if size <= tuning.MAX_DRAFTED]

    def propose(self, step: StepEstimate, budgets: Sequence[TreeBudget], draft: Propose) -> Offer:
        if not (count := len(budgets)):
            return Offer()
        probs, seconds = self._prospects(step, count)

        def gain(size: int, rate: float) -> float:
            verified = select_nodes(probs[:size], seconds[: size + 1], rate, min_nodes=1)
            return verified.gain - rate * self._passes.seconds(count, size)

        size = max(self._sizes, key=lambda size: gain(size, step.token_rate))
        if not self._is_worth_asking(step, count, gain(size, step.plain_rate)):
            return Offer()
        self._backoff.record_try(step.number, retry=False)
        if step.is_probe:  # so that the chances of later nodes stay known
            size = next((larger for larger in self._sizes if larger > size), size)
        return Offer(draft([b._replace(nodes=min(b.nodes, size)) for b in budgets]))
