"""The metrics of the draft in use, and of learning from traffic."""

from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tgi_eagle.engine.engine import Engine
from tgi_eagle.learn.status import LearnerState, LearningStatus
from tgi_eagle.shard.draft_history import DraftHistory, draft_name


class DraftCollector(Collector):
    def __init__(
        self,
        engine: Engine,
        learning_status: Callable[[], LearningStatus | None],
        history: DraftHistory,
    ) -> None:
        self._engine = engine
        self._learning_status = learning_status
        self._history = history

    def collect(self) -> Iterator[Metric]:
        totals, learning = self._engine.statistics, self._learning_status()
        info = GaugeMetricFamily("tgi_eagle_draft_info", "The draft in use", labels=["draft"])
        info.add_metric([draft_name(self._engine)], 1)
        yield info
        for name, meaning, count in (
            ("swaps", "Drafts that took over while the shard served", totals.draft_swaps),
            ("refusals", "Drafts of a watched folder that did not", totals.draft_refusals),
        ):
            yield CounterMetricFamily(f"tgi_eagle_draft_{name}", meaning, count)
        if (latest := self._history.points()[-1]).steps:
            meaning = "Of the draft in use, over the latest stretch of traffic"
            yield GaugeMetricFamily("tgi_eagle_tokens_per_step", meaning, latest.tokens_per_step)
        meaning = "1 if the shard stores its traffic and learns from it"
        yield GaugeMetricFamily("tgi_eagle_learning", meaning, int(learning is not None))
        if learning is not None:
            yield from _learning_metrics(learning)


def _learning_metrics(status: LearningStatus) -> Iterator[Metric]:
    states = GaugeMetricFamily("tgi_eagle_learn_state", "1 for the learner's", labels=["state"])
    for state in get_args(LearnerState):
        states.add_metric([state], int(state == status.state))
    yield states
    for name, meaning, level in (
        ("stored_answers", "Answers in the store", status.stored_answers),
        ("stored_tokens", "Their tokens", status.stored_tokens),
        ("stored_bytes", "The size of the store", status.stored_bytes),
        ("learnt_tokens", "Answer tokens behind the learnt draft", status.learnt_tokens),
        ("held_out_tokens_per_step", "Of the learnt draft", status.held_out_tokens_per_step),
    ):
        yield GaugeMetricFamily(f"tgi_eagle_learn_{name}", meaning, level)
    for name, meaning, count in (
        ("dropped_answers", "Answers that could not be stored", status.dropped_answers),
        ("candidates", "Learnt drafts that were judged", status.candidates),
        ("promotions", "Those that were faster than the draft in use", status.promotions),
    ):
        yield CounterMetricFamily(f"tgi_eagle_learn_{name}", meaning, count)
