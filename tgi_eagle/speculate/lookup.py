"""Prompt lookup: proposes what followed the last time that the newest tokens came up."""

import math
from collections import defaultdict
from collections.abc import Sequence

from tgi_eagle.core.tree import ROOT, Tree
from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.drafter import Drafter, SequenceData, TreeBudget
from tgi_eagle.speculate.proposal import Proposal


class _MatchProbs:
    """How often a match of each length has gone on for one more token."""

    def __init__(self) -> None:
        lengths = range(tuning.LOOKUP_MAX_MATCH + 1)
        self._probs = [length / (length + tuning.LOOKUP_EVEN_MATCH) for length in lengths]
        self._trials = [tuning.LOOKUP_PRIOR_TRIALS for _ in lengths]

    def prob(self, length: int) -> float:
        return self._probs[min(length, tuning.LOOKUP_MAX_MATCH)]

    def update(self, length: int, went_on: bool) -> None:
        length = min(length, tuning.LOOKUP_MAX_MATCH)
        outcome = 1.0 if went_on else 0.0
        self._trials[length] = min(self._trials[length] + 1, tuning.LOOKUP_MEMORY)
        self._probs[length] += (outcome - self._probs[length]) / self._trials[length]


class Matcher:
    """Follows the longest earlier match of one sequence's end."""

    def __init__(self, sequence: SequenceData) -> None:
        self.source = 0  # the position after the match
        self.length = 0
        self._prompt_length = len(sequence.prompt.tokens)
        # The positions after each single token and each pair.
        self._ends: dict[tuple[int, ...], list[int]] = defaultdict(list)
        self._seen = 0

    def read(self, tokens: list[int], match_probs: _MatchProbs) -> None:
        for end in range(self._seen + 1, len(tokens) + 1):
            keys = [tuple(tokens[end - size : end]) for size in (2, 1) if size <= end]
            if end >= self._prompt_length:
                went_on = self.length > 0 and tokens[self.source] == tokens[end - 1]
                if self.length:
                    match_probs.update(self.length, went_on)
                if went_on and self.length >= tuning.LOOKUP_MAX_MATCH:
                    self.source, self.length = self.source + 1, self.length + 1
                else:
                    self._find(tokens, end, keys, known=[self.source + 1] if went_on else [])
            for key in keys:
                self._ends[key].append(end)
        self._seen = len(tokens)

    def _find(
        self, tokens: list[int], end: int, keys: list[tuple[int, ...]], known: list[int]
    ) -> None:
        places = next((self._ends[key] for key in keys if key in self._ends), [])
        self.length = 0
        for source in [*known, *reversed(places[-tuning.LOOKUP_CANDIDATES :])]:
            length, longest = 1, min(source, tuning.LOOKUP_MAX_MATCH)
            while length < longest and tokens[source - 1 - length] == tokens[end - 1 - length]:
                length += 1
            if length > self.length:
                self.source, self.length = source, length


class LookupDrafter(Drafter):
    def __init__(self) -> None:
        self._match_probs = _MatchProbs()

    def propose(self, budgets: Sequence[TreeBudget]) -> Proposal:
        return Proposal.from_trees([self.chain(budget) for budget in budgets])

    def chain(self, budget: TreeBudget, min_prob: float = 0.0) -> Tree:
        state, tokens = budget.sequence.draft, budget.sequence.tokens
        if state.matcher is None:
            state.matcher = Matcher(budget.sequence)
        matcher = state.matcher
        matcher.read(tokens, self._match_probs)
        tree, node, prob = Tree(tokens[-1]), ROOT, 1.0
        period = len(tokens) - matcher.source  # a match that runs into its own copy repeats
        for ahead in range(min(budget.nodes, budget.depth) if matcher.length else 0):
            prob *= self._match_probs.prob(matcher.length + ahead)
            if prob <= min_prob:
                break
            node = tree.add(node, tokens[matcher.source + ahead % period], math.log(prob))
        return tree
