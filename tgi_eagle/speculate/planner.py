"""`--speculate auto`: spends a step's rows on the nodes that earn more than their time is worth.

A node earns its chance of being accepted, in tokens. Time is worth the tokens that the server makes
in it. Trees come from the draft and from lookup together, and all sequences bid for the same rows.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from tgi_eagle.core.tree import Tree
from tgi_eagle.speculate.calibration import (
    Calibration,
    NodeProbs,
    TokenPath,
    merge_probs,
    node_probs_of,
    path_probs_of,
    tree_of,
)
from tgi_eagle.speculate.costs import StepCosts
from tgi_eagle.speculate.device_trees import DeviceTree
from tgi_eagle.speculate.drafter import SequenceData, TreeBudget
from tgi_eagle.speculate.lookup import LookupDrafter

MAX_DRAFTED = 15  # nodes from the draft; lookup may add more

_SPARE_NODES = 2  # drafted beyond the usual best size, so that there is a choice
_MIN_LOOKUP_PROB = 0.05
_FIRST_CHILD_PROB = 0.6
_DRAFT_SHARE = 0.1  # of a plain step, until it has been measured
_MARGIN = 0.08  # tokens a sequence; a smaller gain is more often an error of measurement
_RATE = 0.1  # at which averages follow the steps
_RETIMING_RATE = 0.5  # for a resting draft's times, which are seldom taken
_PROBE_STEPS = 16  # for each sequence; a draft that doesn't pay is asked this rarely
_TRIAL_STEPS = 47  # and this rarely a step is smaller or larger than seems best, to time it
_REPEAT_TRIAL_BELOW = 0.85  # a trial that takes less than this of its expected time is repeated

Propose = Callable[[Sequence[TreeBudget]], list[Tree]]


@dataclass
class _DraftTimes:
    step: float
    level: float


@dataclass
class _Plan:
    """What the step under way was given."""

    starts: dict[SequenceData, int]  # each one's length
    context_length: float  # the mean of those
    plain_seconds: float
    rows: int
    trial: int = 0  # below 0, it has no tree; above, larger ones than seem best
    drafting_seconds: float = 0.0
    drafted: dict[SequenceData, Tree] = field(default_factory=dict)


class TreePlanner:
    def __init__(
        self,
        costs: StepCosts,
        spare_nodes: bool = True,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """Without `spare_nodes`, a draft's tree is too dear to look at, and is verified whole."""
        self._costs = costs
        self._spare_nodes = _SPARE_NODES if spare_nodes else 0
        self._clock = clock
        self._lookup = LookupDrafter()
        self._calibrations: dict[bool, Calibration] = defaultdict(Calibration)  # greedy or not
        # Of a draft's nodes, by rank.
        self._mean_path_probs = [_FIRST_CHILD_PROB / rank for rank in range(1, MAX_DRAFTED + 1)]
        self._draft_times: dict[int, _DraftTimes] = {}  # by the batch's order of magnitude
        self._speed_up = 1.0
        self._steps = 0
        self._last_drafting_step = 0
        self._retiming_step = 0
        self._next_lookup_step = 0
        self._trial = 0
        self._plan: _Plan | None = None

    def plan(
        self, budgets: Sequence[TreeBudget], rows: int, draft: Propose | None
    ) -> dict[SequenceData, Tree]:
        """`rows` is the size that the step would have with no tree."""
        self._steps += 1
        starts = {budget.sequence: len(budget.sequence.tokens) for budget in budgets}
        context_length = sum(starts.values()) / len(starts)
        plan = self._plan = _Plan(
            starts, context_length, self._costs.seconds(rows, context_length), rows
        )
        if self._steps % _TRIAL_STEPS == 0:
            self._trial = 1 - 2 * (self._steps // _TRIAL_STEPS % 2)
        trial = plan.trial = self._trial
        self._trial = 0
        if trial < 0:
            return {}
        token_rate = len(budgets) / plan.plain_seconds * self._speed_up  # tokens a second
        looks_up = trial > 0 or self._steps >= self._next_lookup_step
        looked_up = self._look_up(budgets) if looks_up else {}
        if draft is not None:
            # A match that promises twice what the draft does leaves it nothing to add.
            enough = 1 + 2 * sum(self._mean_path_probs[:4])
            served = {own for own, chain in looked_up.items() if sum(chain.path_probs) >= enough}
            unmatched = [budget for budget in budgets if budget.sequence not in served]
            self._draft(plan, unmatched, draft, token_rate, is_trial=trial > 0)

        trees: dict[SequenceData, Tree] = {}
        candidates: list[tuple[float, SequenceData, TokenPath]] = []
        for budget in budgets:
            own = budget.sequence
            drafted, chain = plan.drafted.get(own), looked_up.get(own)
            if isinstance(drafted, DeviceTree):
                trees[own] = drafted
                plan.rows += len(drafted) - 1
            elif drafted or chain:
                node_probs = merge_probs(
                    self._corrected(own, drafted), node_probs_of(chain) if chain else {}
                )
                ranked = sorted(path_probs_of(node_probs).items(), key=lambda item: -item[1])
                candidates += [(prob, own, path) for path, prob in ranked[: budget.nodes]]
        chosen, gain = self._select_nodes(
            plan, candidates, token_rate, extra=max(2, len(budgets) // 4) * trial
        )
        if looks_up:
            # Under load, searching at every step is wasted while it gains next to nothing.
            backoff = len(budgets) if gain < _MARGIN * len(budgets) else 0
            self._next_lookup_step = self._steps + backoff
        return trees | chosen

    def learn(self, seconds: float | None) -> None:
        """Call it when the step's tokens are out. None is for a step whose time tells nothing."""
        plan, self._plan = self._plan, None
        if plan is None:
            return
        for sequence, tree in plan.drafted.items():
            if len(tree) > 1:
                emitted = tuple(sequence.tokens[plan.starts[sequence] :])
                calibration, node_probs = (
                    self._calibrations[sequence.noise is None],
                    node_probs_of(tree),
                )
                calibration.note(node_probs, emitted)
                path_probs = path_probs_of(calibration.corrected(node_probs)).values()
                for rank, prob in enumerate(sorted(path_probs, reverse=True)):
                    self._mean_path_probs[rank] += _RATE * (prob - self._mean_path_probs[rank])
        self._mean_path_probs = list(accumulate(self._mean_path_probs, min))
        if seconds is not None:
            verifying = max(seconds - plan.drafting_seconds, 1e-6)
            if self._costs.note(plan.rows, plan.context_length, verifying) < _REPEAT_TRIAL_BELOW:
                self._trial = plan.trial
            tokens = sum(len(sequence.tokens) - start for sequence, start in plan.starts.items())
            speed_up = tokens / len(plan.starts) * plan.plain_seconds / seconds
            self._speed_up = max(1.0, self._speed_up + _RATE / 2 * (speed_up - self._speed_up))

    def _look_up(self, budgets: Sequence[TreeBudget]) -> dict[SequenceData, Tree]:
        chains = self._lookup.propose([b._replace(floor=_MIN_LOOKUP_PROB) for b in budgets])
        return {b.sequence: c for b, c in zip(budgets, chains, strict=True) if len(c) > 1}

    def _corrected(self, sequence: SequenceData, tree: Tree | None) -> NodeProbs:
        return (
            self._calibrations[sequence.noise is None].corrected(node_probs_of(tree))
            if tree
            else {}
        )

    def _draft(
        self,
        plan: _Plan,
        budgets: list[TreeBudget],
        draft: Propose,
        token_rate: float,
        is_trial: bool,
    ) -> None:
        if not (count := len(budgets)):
            return
        guess = _DRAFT_SHARE * plan.plain_seconds
        times = self._draft_times.setdefault(count.bit_length(), _DraftTimes(guess, guess / 2))
        sizes = (plan.rows + count * nodes for nodes in range(1, MAX_DRAFTED + 1))
        delays = [
            self._costs.seconds(size, plan.context_length) - plan.plain_seconds for size in sizes
        ]
        expected_tokens = [count * path_probs for path_probs in accumulate(self._mean_path_probs)]
        plain_rate = len(plan.starts) / plan.plain_seconds
        pays = (
            max(_gains(expected_tokens, delays, plain_rate))
            > plain_rate * times.step + _MARGIN * count
        )
        # A larger batch's probe costs more and tells more.
        is_probe = self._steps % (_PROBE_STEPS * count) == 0
        if not (pays or is_trial or is_probe or self._steps == self._retiming_step):
            return
        gains = _gains(expected_tokens, delays, token_rate)
        best = 1 + gains.index(max(gains))
        nodes = min(best + max(self._spare_nodes, is_trial), MAX_DRAFTED)
        # A node is worth expanding if its first child repays its row and its share of the pass.
        floor = token_rate * (delays[best - 1] / best + times.level) / count / _FIRST_CHILD_PROB
        wanted = [b._replace(nodes=min(b.nodes, nodes), floor=floor) for b in budgets]

        started = self._clock()
        trees = draft(wanted)
        plan.drafting_seconds = self._clock() - started
        plan.drafted = {budget.sequence: tree for budget, tree in zip(wanted, trees, strict=True)}
        levels = max(1, *(len(path) for tree in trees for path in tree.paths))
        self._note_time(times, plan.drafting_seconds, levels, is_trial)

    def _note_time(self, times: _DraftTimes, seconds: float, levels: int, is_trial: bool) -> None:
        was_backed_off = self._steps > self._last_drafting_step + 1
        self._last_drafting_step = self._steps
        if (
            was_backed_off
        ):  # it was catching up too, so only the next step would show its usual time
            if is_trial:
                self._retiming_step = self._steps + 1
            return
        rate = _RETIMING_RATE if self._steps == self._retiming_step else _RATE
        seconds = min(seconds, 2 * times.step)
        times.step += rate * (seconds - times.step)
        times.level += rate * (seconds / levels - times.level)

    def _select_nodes(
        self,
        plan: _Plan,
        candidates: list[tuple[float, SequenceData, TokenPath]],
        token_rate: float,
        extra: int,
    ) -> tuple[dict[SequenceData, Tree], float]:
        """The selected trees, and the tokens that the best size should gain over a plain step."""
        if not candidates:
            return {}, 0.0
        candidates.sort(key=lambda each: -each[0])  # stably, so a child never overtakes its parent
        expected_tokens = list(accumulate((prob for prob, _, _ in candidates), initial=0.0))
        seconds = [
            self._costs.seconds(plan.rows + n, plan.context_length)
            for n in range(len(expected_tokens))
        ]
        gains = _gains(expected_tokens, seconds, token_rate)
        selected = candidates[: gains.index(max(gains)) + extra]
        plan.rows += len(selected)
        paths: dict[SequenceData, list[TokenPath]] = defaultdict(list)
        for _, sequence, path in selected:
            paths[sequence].append(path)
        trees = {sequence: tree_of(sequence.tokens[-1], own) for sequence, own in paths.items()}
        return trees, max(gains) - gains[0]


def _gains(expected_tokens: list[float], seconds: list[float], token_rate: float) -> list[float]:
    return [
        tokens - token_rate * spent for tokens, spent in zip(expected_tokens, seconds, strict=True)
    ]
