"""Adaptive speculation, or `--speculate auto`: chooses the nodes that each step verifies.

The proposers offer candidate nodes for all sequences, `select_nodes` takes as many as pay, and the
step's tokens and time then correct the estimates behind that choice.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from operator import itemgetter

from tgi_eagle.core.tree import Tree
from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.backoff import Backoff
from tgi_eagle.speculate.calibration import (
    NodeProbs,
    TokenPath,
    merge_probs,
    node_probs_of,
    path_probs_of,
    tree_of,
)
from tgi_eagle.speculate.costs import DraftPass, DraftPassCosts, Load, PassCosts, StepCosts
from tgi_eagle.speculate.drafter import SequenceData, TreeBudget
from tgi_eagle.speculate.proposers import (
    Clock,
    CostlyDraftProposer,
    DeviceDraftProposer,
    DraftProposer,
    LookupProposer,
    Offer,
    ParallelDraftProposer,
    Propose,
    StepEstimate,
)
from tgi_eagle.speculate.selection import select_nodes
from tgi_eagle.speculate.step_trees import StepTrees, UnreadTree

# A node, after its probability of acceptance. Of a tree that is unread, it has an empty path.
Candidate = tuple[float, SequenceData, TokenPath]


class _Probe(Enum):
    """A step of another size than seems best, so that the time of that size stays known."""

    NO_TREES = auto()
    LARGER_TREES = auto()


@dataclass
class _Plan:
    """What the step under way was given."""

    starts: dict[SequenceData, int]  # each one's length
    load: Load
    plain_seconds: float
    rows: int
    probe: _Probe | None
    proposing_seconds: float = 0.0
    drafted: dict[SequenceData, Tree] = field(default_factory=dict)


class TreePlanner:
    def __init__(
        self,
        costs: StepCosts,
        draft_passes: DraftPassCosts | PassCosts | None = None,
        clock: Clock = time.perf_counter,
        is_parallel: bool = False,
    ) -> None:
        """`draft_passes` is for a draft whose loop is one graph on a GPU, or a language model."""
        self._costs = costs
        self._draft_passes = draft_passes if isinstance(draft_passes, DraftPassCosts) else None
        self._lookup = LookupProposer(clock)
        self._draft = _draft_proposer(clock, draft_passes, is_parallel)
        self._probes = Backoff()
        self._last_probe = _Probe.LARGER_TREES
        self._speed_up = 1.0  # over plain decoding, of late
        self._steps = 0
        self._plan: _Plan | None = None

    def for_another_draft(self, passes: PassCosts | None, is_parallel: bool) -> "TreePlanner":
        """It keeps only the target's costs."""
        return TreePlanner(self._costs, passes, is_parallel=is_parallel)

    def plan(self, budgets: Sequence[TreeBudget], rows: int, draft: Propose | None) -> StepTrees:
        """`rows` is the size that the step would have with no tree.

        `budgets` includes the sequences that want no nodes, since they wait for the others'.
        """
        plan = self._plan = self._begin(budgets, rows)
        if plan.probe is _Probe.NO_TREES:
            return StepTrees()
        step = self._estimate(plan)
        budgets = [budget for budget in budgets if budget.nodes]

        chains = self._lookup.propose(step, budgets)
        drafts = Offer()
        if draft is not None:
            unmatched = self._without_long_matches(budgets, chains.trees.on_host)
            drafts = self._draft.propose(step, unmatched, draft)
        plan.proposing_seconds = chains.seconds + drafts.seconds
        plan.drafted = drafts.trees.on_host

        candidates = self._candidates(budgets, drafts.trees, chains.trees.on_host)
        seconds = step.seconds(range(plan.rows, plan.rows + len(candidates) + 1))
        nodes, gain = select_nodes([prob for prob, _, _ in candidates], seconds, step.token_rate)
        self._lookup.record_gain(step, gain / len(budgets))
        if step.is_probe:
            extra = len(budgets) // tuning.PROBE_SEQUENCES_PER_EXTRA_NODE
            nodes += max(tuning.PROBE_MIN_EXTRA_NODES, extra)
        selected = candidates[:nodes]
        plan.rows += len(selected)
        unread = self._sized(drafts.trees.unread, chains.trees.on_host, selected)
        return replace(drafts.trees, on_host=_trees_of(selected), unread=unread)

    def learn(
        self,
        seconds: float | None,
        read_back: Mapping[SequenceData, Tree],
        passes: Sequence[DraftPass] = (),
    ) -> None:
        """Call it when the step's tokens are out, with the trees that were unread until then.

        `seconds` is None for a step whose time tells nothing. `passes` ran on a GPU in that time.
        """
        plan, self._plan = self._plan, None
        if plan is None:
            return
        if plan.drafted or read_back:
            self._draft.learn({**plan.drafted, **read_back}, plan.starts)
        if seconds is None:
            return
        proposing = plan.proposing_seconds
        if self._draft_passes is not None:
            proposing += sum(self._draft_passes.seconds(*each) for each in passes)
        verifying = max(seconds - proposing, 1e-6)
        ratio = self._costs.update(plan.rows, plan.load, verifying)
        if plan.probe and ratio < tuning.PROBE_REPEAT_RATIO:
            self._probes.record_try(self._steps, retry=True)
        tokens = sum(len(sequence.tokens) - start for sequence, start in plan.starts.items())
        speed_up = tokens / len(plan.starts) * plan.plain_seconds / seconds
        self._speed_up += tuning.SPEED_UP_RATE * (speed_up - self._speed_up)
        self._speed_up = max(1.0, self._speed_up)

    def _begin(self, budgets: Sequence[TreeBudget], rows: int) -> _Plan:
        self._steps += 1
        starts = {budget.sequence: len(budget.sequence.tokens) for budget in budgets}
        load = Load(len(starts), sum(starts.values()) / len(starts))
        (plain_seconds,) = self._costs.seconds([rows], load)
        return _Plan(starts, load, plain_seconds, rows, self._next_probe())

    def _next_probe(self) -> _Probe | None:
        if not self._probes.is_due(self._steps, tuning.PROBE_INTERVAL):
            return None
        if not self._probes.retry:
            was_larger = self._last_probe is _Probe.LARGER_TREES
            self._last_probe = _Probe.NO_TREES if was_larger else _Probe.LARGER_TREES
        self._probes.record_try(self._steps, retry=False)
        return self._last_probe

    def _estimate(self, plan: _Plan) -> StepEstimate:
        plain_rate = len(plan.starts) / plan.plain_seconds
        return StepEstimate(
            number=self._steps,
            rows=plan.rows,
            seconds=partial(self._costs.seconds, load=plan.load),
            plain_rate=plain_rate,
            token_rate=plain_rate * self._speed_up,
            is_probe=plan.probe is _Probe.LARGER_TREES,
        )

    def _without_long_matches(
        self, budgets: list[TreeBudget], chains: Mapping[SequenceData, Tree]
    ) -> list[TreeBudget]:
        enough = self._draft.sufficient_match()
        matched = {
            sequence
            for sequence, chain in chains.items()
            if sum(map(math.exp, chain.logprobs[1:])) >= enough
        }
        if self._draft_passes is not None and len(matched) < len(budgets):
            return budgets  # the draft's graph runs for the whole batch or not at all
        return [budget for budget in budgets if budget.sequence not in matched]

    def _candidates(
        self,
        budgets: list[TreeBudget],
        drafts: StepTrees,
        chains: Mapping[SequenceData, Tree],
    ) -> list[Candidate]:
        """The likeliest first. The sorts are stable, so a child never overtakes its parent."""
        candidates: list[Candidate] = []
        for sequence, nodes, _, _ in budgets:
            node_probs: NodeProbs = {}
            if unread := drafts.unread.get(sequence):
                probs = self._draft.expected_probs(unread.drafted)
                if chain := chains.get(sequence):
                    probs = sorted([*probs, *map(math.exp, chain.logprobs[1:])], reverse=True)
                candidates += [(prob, sequence, ()) for prob in probs[:nodes]]
                continue
            if tree := drafts.on_host.get(sequence):
                node_probs = self._draft.calibrated(sequence, tree)
            if chain := chains.get(sequence):
                node_probs = merge_probs(node_probs, node_probs_of(chain))
            if node_probs:
                ranked = sorted(path_probs_of(node_probs).items(), key=itemgetter(1), reverse=True)
                candidates += [(prob, sequence, path) for path, prob in ranked[:nodes]]
        return sorted(candidates, key=itemgetter(0), reverse=True)

    def _sized(
        self,
        unread: Mapping[SequenceData, UnreadTree],
        chains: Mapping[SequenceData, Tree],
        selected: list[Candidate],
    ) -> dict[SequenceData, UnreadTree]:
        """The device will calibrate and merge as `_candidates` does, and fill so many rows."""
        counts = Counter(sequence for _, sequence, path in selected if not path)
        return {
            sequence: tree._replace(
                nodes=counts[sequence],
                chain=chains.get(sequence),
                calibration=self._draft.calibration(sequence).factors,
            )
            for sequence, tree in unread.items()
        }


def _draft_proposer(
    clock: Clock, passes: DraftPassCosts | PassCosts | None, is_parallel: bool
) -> DraftProposer:
    if isinstance(passes, PassCosts):
        return CostlyDraftProposer(clock, passes)
    if passes is not None:
        return DeviceDraftProposer(clock, passes)
    return ParallelDraftProposer(clock) if is_parallel else DraftProposer(clock)


def _trees_of(candidates: list[Candidate]) -> dict[SequenceData, Tree]:
    paths: dict[SequenceData, list[TokenPath]] = defaultdict(list)
    for _, sequence, path in candidates:
        if path:
            paths[sequence].append(path)
    return {sequence: tree_of(sequence.tokens[-1], own) for sequence, own in paths.items()}
