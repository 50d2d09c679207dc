"""The shard's verdict on a candidate, and its account of what is serving."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from tgi_eagle.core.errors import RankLostError, one_line
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.language_model.drafter import LanguageModelDrafter
from tgi_eagle.engine.engine import Engine
from tgi_eagle.learn.folder import LearningFolder, Record
from tgi_eagle.learn.messages import Incumbent
from tgi_eagle.learn.speed import MARGIN, CostModel, LiveCounts, Score, unmeasured_score

logger = logging.getLogger(__name__)

Swap = Callable[[Draft, str], None]  # returns once the draft serves, or raises SetupError
Submit = Callable[[Callable[[], Any]], Future[Any]]  # to the engine's thread


def owned(draft: Draft) -> Draft:
    """Its tensors may be mapped from a file that the user is free to overwrite."""
    return replace(draft, tensors={name: tensor.clone() for name, tensor in draft.tensors.items()})


class Promoter:
    """For one thread, though any may read its fields."""

    def __init__(
        self, engine: Engine, swap: Swap, submit: Submit, folder: LearningFolder, name: str
    ) -> None:
        self.costs = CostModel.of(engine.target)
        self.candidates = self.promotions = 0
        self.incumbent = Incumbent(draft=None, is_lookup=False, origin="")
        self.record: Record | None = None  # if the incumbent was learnt
        self._engine, self._swap, self._submit = engine, swap, submit
        self._folder, self._name = folder, name
        self._counts_before = self._live_counts()  # those of earlier drafts

    def follow_swap(self, incumbent: Incumbent, draft: Draft, name: str) -> None:
        """After the user's own draft was swapped in."""
        if self._submit(lambda: self._engine.draft_name).result() == self._name:
            self._swap(draft, name)  # a candidate overtook it, and was never compared with it
        self.incumbent, self.record = incumbent, None
        self._counts_before = self._live_counts()

    def consider_candidate(self) -> None:
        """If there is one. It is gone afterwards, whatever the verdict."""
        if not self._folder.candidate.exists():
            return
        try:
            self._consider(*self._folder.read_candidate(self._engine.target))
        except RankLostError:
            raise
        except Exception as error:  # a damaged file can raise nearly anything
            logger.warning("Refused and removed a candidate: %s", one_line(error))
        finally:
            self._folder.remove_candidate()

    def _consider(self, draft: Draft, record: Record) -> None:
        rival = self._rival_score(record)
        rival_name = self._engine.draft_name
        is_faster = record.score.speed >= MARGIN * rival.speed
        if is_faster:
            self._swap(draft, self._name)
            self._keep(draft, record)
        logger.info(
            "A candidate learnt from %d tokens has %s on held-out traffic, and %s has %s: %s",
            record.learnt_tokens,
            record.score,
            "the last one" if rival_name == self._name else rival_name,
            rival,
            "promoted" if is_faster else "not promoted",
        )
        self.promotions += 1 if is_faster else 0
        self.candidates += 1

    def _rival_score(self, record: Record) -> Score:
        head, replayed = self._engine.head, record.rival_score
        live = self._live_counts().since(self._counts_before).score(self.costs)
        # Lookup copies from all of a prompt, and a sample has only its end. Under `auto` that is
        # fair, since it would work beside the candidate too.
        if replayed and live and self.incumbent.is_lookup and head.planner is None:
            return max(replayed, live, key=lambda score: score.speed)
        # A candidate's score is for one stream, and under load `auto` stops asking a costly draft.
        if live and head.planner is not None and isinstance(head.drafter, LanguageModelDrafter):
            return max(live, unmeasured_score(head.drafter), key=lambda score: score.speed)
        return replayed or live or unmeasured_score(head.drafter)

    def _keep(self, draft: Draft, record: Record) -> None:
        self.record = record
        self.incumbent = Incumbent(
            owned(draft), False, record.origin, record.learnt_tokens, record.files
        )
        try:
            self._folder.promote_candidate()
        except OSError as error:
            logger.warning(
                "The new draft serves, but could not be kept in %s: %s",
                self._folder.path,
                error.strerror,
            )

    def _live_counts(self) -> LiveCounts:
        counts: LiveCounts = self._submit(lambda: LiveCounts.of(self._engine.statistics)).result()
        return counts
