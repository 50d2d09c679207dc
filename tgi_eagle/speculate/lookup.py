"""Prompt lookup: proposes what followed the last time that the newest tokens came up."""

from collections import defaultdict
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from tgi_eagle.core.tree import ROOT, Tree
from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.drafter import Drafter, SequenceData, TreeBudget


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


class _Matcher:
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
        self._matchers: WeakKeyDictionary[SequenceData, _Matcher] = WeakKeyDictionary()

    def propose(self, budgets: Sequence[TreeBudget]) -> list[Tree]:
        return [self._chain(budget) for budget in budgets]

    def _chain(self, budget: TreeBudget) -> Tree:
        sequence, tokens = budget.sequence, budget.sequence.tokens
        if (matcher := self._matchers.get(sequence)) is None:
            matcher = self._matchers[sequence] = _Matcher(sequence)
        matcher.read(tokens, self._match_probs)
        tree, node, prob = Tree(tokens[-1]), ROOT, 1.0
        period = len(tokens) - matcher.source  # a match that runs into its own copy repeats
        for ahead in range(min(budget.nodes, budget.depth) if matcher.length else 0):
            prob *= self._match_probs.prob(matcher.length + ahead)
            if prob < (budget.floor or 0):
                break
            node = tree.add(node, tokens[matcher.source + ahead % period], prob)
        return tree
