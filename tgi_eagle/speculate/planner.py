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
    Odds,
    Path,
    chances_of,
    either,
    odds_of,
    tree_of,
)
from tgi_eagle.speculate.costs import StepCosts
from tgi_eagle.speculate.device_trees import DeviceTree
from tgi_eagle.speculate.drafter import SequenceData, TreeBudget
from tgi_eagle.speculate.lookup import LookupDrafter

MOST_DRAFTED = 15  # nodes from the draft; lookup may add more

_SPARE_NODES = 2  # drafted beyond the usual best size, so that there is a choice
_LEAST_LOOKUP_CHANCE = 0.05
_FIRST_CHILD_CHANCE = 0.6
_DRAFT_SHARE = 0.1  # of a plain step, until it has been measured
_MARGIN = 0.08  # tokens a sequence; a smaller gain is more often an error of measurement
_RATE = 0.1  # at which averages follow the steps
_RETIMING_RATE = 0.5  # for a resting draft's times, which are seldom taken
_PROBE_STEPS = 16  # for each sequence; a draft that doesn't pay is asked this rarely
_TRIAL_STEPS = 47  # and this rarely a step is smaller or larger than seems best, to time it
_GOOD_NEWS = 0.85  # a trial that takes less than this of its expected time is repeated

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
        self._usual_chances = [_FIRST_CHILD_CHANCE / rank for rank in range(1, MOST_DRAFTED + 1)]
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
        worth = len(budgets) / plan.plain_seconds * self._speed_up  # tokens a second
        looks_up = trial > 0 or self._steps >= self._next_lookup_step
        looked_up = self._look_up(budgets) if looks_up else {}
        if draft is not None:
            # A match that promises twice what the draft does leaves it nothing to add.
            enough = 1 + 2 * sum(self._usual_chances[:4])
            served = {own for own, chain in looked_up.items() if sum(chain.chances) >= enough}
            needy = [budget for budget in budgets if budget.sequence not in served]
            self._draft(plan, needy, draft, worth, is_trial=trial > 0)

        trees: dict[SequenceData, Tree] = {}
        bids: list[tuple[float, SequenceData, Path]] = []
        for budget in budgets:
            own = budget.sequence
            drafted, chain = plan.drafted.get(own), looked_up.get(own)
            if isinstance(drafted, DeviceTree):
                trees[own] = drafted
                plan.rows += len(drafted) - 1
            elif drafted or chain:
                odds = either(self._corrected(own, drafted), odds_of(chain) if chain else {})
                ranked = sorted(chances_of(odds).items(), key=lambda item: -item[1])
                bids += [(chance, own, path) for path, chance in ranked[: budget.nodes]]
        won, profit = self._auction(plan, bids, worth, extra=max(2, len(budgets) // 4) * trial)
        if looks_up:
            # Under load, searching at every step is wasted while all bids earn next to nothing.
            rest = len(budgets) if profit < _MARGIN * len(budgets) else 0
            self._next_lookup_step = self._steps + rest
        return trees | won

    def learn(self, seconds: float | None) -> None:
        """Call it when the step's tokens are out. None is for a step whose time tells nothing."""
        plan, self._plan = self._plan, None
        if plan is None:
            return
        for sequence, tree in plan.drafted.items():
            if len(tree) > 1:
                emitted = tuple(sequence.tokens[plan.starts[sequence] :])
                calibration, odds = self._calibrations[sequence.noise is None], odds_of(tree)
                calibration.note(odds, emitted)
                chances = chances_of(calibration.corrected(odds)).values()
                for rank, chance in enumerate(sorted(chances, reverse=True)):
                    self._usual_chances[rank] += _RATE * (chance - self._usual_chances[rank])
        self._usual_chances = list(accumulate(self._usual_chances, min))
        if seconds is not None:
            verifying = max(seconds - plan.drafting_seconds, 1e-6)
            if self._costs.note(plan.rows, plan.context_length, verifying) < _GOOD_NEWS:
                self._trial = plan.trial
            tokens = sum(len(sequence.tokens) - start for sequence, start in plan.starts.items())
            speed_up = tokens / len(plan.starts) * plan.plain_seconds / seconds
            self._speed_up = max(1.0, self._speed_up + _RATE / 2 * (speed_up - self._speed_up))

    def _look_up(self, budgets: Sequence[TreeBudget]) -> dict[SequenceData, Tree]:
        chains = self._lookup.propose([b._replace(floor=_LEAST_LOOKUP_CHANCE) for b in budgets])
        return {b.sequence: c for b, c in zip(budgets, chains, strict=True) if len(c) > 1}

    def _corrected(self, sequence: SequenceData, tree: Tree | None) -> Odds:
        return self._calibrations[sequence.noise is None].corrected(odds_of(tree)) if tree else {}

    def _draft(
        self, plan: _Plan, budgets: list[TreeBudget], draft: Propose, worth: float, is_trial: bool
    ) -> None:
        if not (count := len(budgets)):
            return
        guess = _DRAFT_SHARE * plan.plain_seconds
        times = self._draft_times.setdefault(count.bit_length(), _DraftTimes(guess, guess / 2))
        sizes = (plan.rows + count * nodes for nodes in range(1, MOST_DRAFTED + 1))
        delays = [
            self._costs.seconds(size, plan.context_length) - plan.plain_seconds for size in sizes
        ]
        earnings = [count * chances for chances in accumulate(self._usual_chances)]
        plain_worth = len(plan.starts) / plan.plain_seconds
        pays = (
            max(_profits(earnings, delays, plain_worth))
            > plain_worth * times.step + _MARGIN * count
        )
        # A larger batch's probe costs more and tells more.
        is_probe = self._steps % (_PROBE_STEPS * count) == 0
        if not (pays or is_trial or is_probe or self._steps == self._retiming_step):
            return
        profits = _profits(earnings, delays, worth)
        best = 1 + profits.index(max(profits))
        nodes = min(best + max(self._spare_nodes, is_trial), MOST_DRAFTED)
        # A node is worth expanding if its first child repays its row and its share of the pass.
        floor = worth * (delays[best - 1] / best + times.level) / count / _FIRST_CHILD_CHANCE
        wanted = [b._replace(nodes=min(b.nodes, nodes), floor=floor) for b in budgets]

        started = self._clock()
        trees = draft(wanted)
        plan.drafting_seconds = self._clock() - started
        plan.drafted = {budget.sequence: tree for budget, tree in zip(wanted, trees, strict=True)}
        levels = max(1, *(len(path) for tree in trees for path in tree.paths))
        self._note_time(times, plan.drafting_seconds, levels, is_trial)

    def _note_time(self, times: _DraftTimes, seconds: float, levels: int, is_trial: bool) -> None:
        has_rested = self._steps > self._last_drafting_step + 1
        self._last_drafting_step = self._steps
        if has_rested:  # it was catching up too, so only the next step would show its usual time
            if is_trial:
                self._retiming_step = self._steps + 1
            return
        rate = _RETIMING_RATE if self._steps == self._retiming_step else _RATE
        seconds = min(seconds, 2 * times.step)
        times.step += rate * (seconds - times.step)
        times.level += rate * (seconds / levels - times.level)

    def _auction(
        self, plan: _Plan, bids: list[tuple[float, SequenceData, Path]], worth: float, extra: int
    ) -> tuple[dict[SequenceData, Tree], float]:
        """The winners' trees, and the tokens that the best size should gain over a plain step."""
        if not bids:
            return {}, 0.0
        bids.sort(key=lambda bid: -bid[0])  # stably, so a child never overtakes its parent
        earnings = list(accumulate((chance for chance, _, _ in bids), initial=0.0))
        seconds = [
            self._costs.seconds(plan.rows + n, plan.context_length) for n in range(len(earnings))
        ]
        profits = _profits(earnings, seconds, worth)
        winners = bids[: profits.index(max(profits)) + extra]
        plan.rows += len(winners)
        paths: dict[SequenceData, list[Path]] = defaultdict(list)
        for _, sequence, path in winners:
            paths[sequence].append(path)
        trees = {sequence: tree_of(sequence.tokens[-1], own) for sequence, own in paths.items()}
        return trees, max(profits) - profits[0]


def _profits(earnings: list[float], seconds: list[float], worth: float) -> list[float]:
    return [tokens - worth * spent for tokens, spent in zip(earnings, seconds, strict=True)]
