"""The router's Prometheus metrics, under TGI's names."""

import time
from collections.abc import Awaitable, Sequence
from contextlib import AbstractContextManager

from prometheus_client import CollectorRegistry, Gauge, Histogram, disable_created_metrics

from router_adapter.entry import Entry
from router_adapter.errors import RouterError
from router_adapter.jobs import Update
from router_adapter.shard_client import Stepped

_SECONDS = [float(f"{0.0001 * 1.5**power:.3g}") for power in range(1, 36)]
_TOKENS = [2**power for power in range(18)]
_BY_METHOD = ["method"]


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()
        self.registry = CollectorRegistry()

        # TGI's counters are gauges here, since the library would add `_total` to their names.
        def gauge(name: str, meaning: str, labels: Sequence[str] = ()) -> Gauge:
            return Gauge(f"tgi_{name}", meaning, labels, registry=self.registry)

        def sizes(name: str, meaning: str, buckets: Sequence[int] = _TOKENS) -> Histogram:
            return Histogram(f"tgi_{name}", meaning, buckets=buckets, registry=self.registry)

        def seconds(name: str, meaning: str, labels: Sequence[str] = ()) -> Histogram:
            name = f"tgi_{name}duration"
            return Histogram(name, meaning, labels, buckets=_SECONDS, registry=self.registry)

        def latency(name: str, meaning: str) -> Histogram:
            name = f"tgi_eagle_{name}_seconds"
            return Histogram(name, meaning, buckets=_SECONDS, registry=self.registry)

        self._first_token = latency("time_to_first_token", "From arrival to a choice's first token")
        self._inter_token = latency("inter_token_latency", "A wait, over the tokens that ended it")
        self.queue_size = gauge("queue_size", "Choices that wait for room in the batch")
        self.batch_size = gauge("batch_current_size", "Choices in the batch")
        self.batch_tokens = gauge("batch_current_max_tokens", "The cache that they should need")
        self.requests = gauge("request_count", "Requests received")
        self.successes = gauge("request_success", "Requests answered in full")
        self._failures = gauge("request_failure", "Requests refused or failed", ["err"])
        self._steps = gauge("batch_inference_count", "Steps begun", _BY_METHOD)
        self._good_steps = gauge("batch_inference_success", "Steps completed", _BY_METHOD)
        self._bad_steps = gauge("batch_inference_failure", "Steps failed", _BY_METHOD)
        self._joins = gauge("batch_concat", "Times that requests joined a batch", ["reason"])
        self._next_size = sizes("batch_next_size", "Choices admitted together")
        self._input_length = sizes("request_input_length", "Prompt tokens")
        self._max_new_tokens = sizes("request_max_new_tokens", "Tokens that an answer may have")
        self._generated = sizes("request_generated_tokens", "Tokens that an answer had")
        self._skipped = sizes("request_skipped_tokens", "Tokens beyond one in a step", range(16))
        self._total = seconds("request_", "From arrival to the last token")
        self._phases = [
            seconds("request_validation_", "Fetching and checking"),
            seconds("request_queue_", "Waiting for room in the batch"),
            seconds("request_inference_", "From admission to the last token"),
        ]
        self._per_token = seconds("request_mean_time_per_token_", "Inference over tokens")
        self._step = seconds("batch_inference_", "A step, as the router sees it", _BY_METHOD)
        self._forward = seconds("batch_forward_", "The engine's part of a step", _BY_METHOD)
        self._decode = seconds("batch_decode_", "The rest of the shard's part", _BY_METHOD)
        self._concat = seconds("batch_concat_", "Merging batches", _BY_METHOD)
        self._filter = seconds("batch_filter_", "Dropping cancelled requests", _BY_METHOD)

    def failed(self, error: RouterError) -> None:
        self._failures.labels(error.error_type).inc()

    def admitted(self, entries: Sequence[Entry], joining: bool) -> None:
        self._next_size.observe(len(entries))
        self._joins.labels("chunking").inc(joining)
        for entry in entries:
            self._input_length.observe(entry.checked.prompt_tokens)
            self._max_new_tokens.observe(entry.max_new_tokens)

    def delivered(self, entry: Entry, update: Update) -> None:
        now = time.monotonic()
        if entry.last_sent is None:
            self._first_token.observe(now - entry.received)
        else:
            for _ in update.tokens:
                self._inter_token.observe((now - entry.last_sent) / len(update.tokens))
        entry.last_sent = now
        drafted = 0
        for token in update.tokens:  # each step ends with one that was not drafted
            if not token.drafted:
                self._skipped.observe(drafted)
            drafted = drafted + 1 if token.drafted else 0
        if ending := update.ending:
            self._generated.observe(ending.generated_tokens)
            self._total.observe(sum(ending.timings))
            self._per_token.observe(ending.seconds_per_token)
            for phase, duration in zip(self._phases, ending.timings, strict=True):
                phase.observe(duration)

    def filtering(self) -> AbstractContextManager[object]:
        return self._filter.labels("decode").time()

    async def step(self, method: str, call: Awaitable[Stepped]) -> Stepped:
        self._steps.labels(method).inc()
        started = time.perf_counter()
        try:
            stepped = await call
        except RouterError:
            self._bad_steps.labels(method).inc()
            raise
        self._good_steps.labels(method).inc()
        self._step.labels(method).observe(time.perf_counter() - started)
        self._forward.labels(method).observe(stepped.response.forward_ns / 1e9)
        self._decode.labels(method).observe(stepped.response.decode_ns / 1e9)
        if stepped.response.HasField("concat_ns"):
            self._concat.labels(method).observe(stepped.response.concat_ns / 1e9)
        return stepped
