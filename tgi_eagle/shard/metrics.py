"""The engine's statistics as Prometheus metrics, read when they are scraped."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from tgi_eagle.core.errors import SetupError
from tgi_eagle.engine.engine import Engine
from tgi_eagle.learn.status import LearningStatus
from tgi_eagle.shard.draft_history import DraftHistory
from tgi_eagle.shard.draft_metrics import DraftCollector

_NODE_BUCKETS = (0, 1, 2, 3, 4, 5, 6, 7, 11, 15, 31, 63)


def engine_registry(
    engine: Engine, learning_status: Callable[[], LearningStatus | None], history: DraftHistory
) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_EngineCollector(engine))
    registry.register(DraftCollector(engine, learning_status, history))
    return registry


def serve_metrics(
    engine: Engine,
    hostname: str,
    port: int,
    learning_status: Callable[[], LearningStatus | None] = lambda: None,
) -> int:
    """Serves them over HTTP for as long as the process lives. Returns the port."""
    history = DraftHistory(engine, learning_status, logs=False)  # the gRPC service's one logs
    history.start()
    registry = engine_registry(engine, learning_status, history)
    try:
        server, _ = start_http_server(port, hostname, registry)
    except OSError as error:
        raise SetupError(
            f"cannot serve metrics on {hostname} port {port}: {error.strerror}"
        ) from error
    return server.server_port


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine, totals, pool = self._engine, self._engine.statistics, self._engine.kv_cache.pool
        yield from self._speculation()
        for name, meaning, count in (
            ("draft_failures", "Times that the draft failed", engine.head.failures),
            ("failed_requests", "Requests that failed in the shard", totals.failed_requests),
            ("prompt_tokens", "Prompt tokens admitted", totals.prompt_tokens),
            ("reused_prompt_tokens", "Those found in the cache", totals.reused_prompt_tokens),
            ("tower_calls", "Images or tiles encoded", totals.tower_calls),
            ("preemptions", "Times that a request lost its pages", totals.preemptions),
            ("decoding_steps", "Steps that ran no prompt", totals.decoding_steps),
            ("decoding_seconds", "Their time, with the router's", totals.decoding_seconds),
            ("drafting_seconds", "The part that went to drafting", totals.drafting_seconds),
            ("verifying_seconds", "The part that went to the target", totals.verifying_seconds),
            ("waiting_seconds", "The part spent waiting for a GPU", totals.waiting_seconds),
            ("eager_steps", "Decoding steps that lacked a CUDA graph", totals.eager_steps),
        ):
            yield CounterMetricFamily(f"tgi_eagle_{name}", meaning, count)
        target = engine.target
        images = target.input_processor.image_cache
        for name, meaning, level in (
            ("draft_active", "1 while a draft is at work", int(engine.head.is_drafting)),
            ("cache_tokens", "The size of the cache", pool.capacity),
            ("cache_used_tokens", "The part that requests hold", pool.capacity - pool.free_slots),
            ("image_cache_bytes", "Remembered pixels and features", images.size_bytes),
            ("decoder_parameters", "With embeddings and head", target.decoder_parameters),
            ("decoder_weight_bytes", "Their memory on the first rank", target.decoder.weight_bytes),
        ):
            yield GaugeMetricFamily(f"tgi_eagle_{name}", meaning, level)

    def _speculation(self) -> Iterator[Metric]:
        by_depth = ["prompt", "depth"]
        nodes = HistogramMetricFamily(
            "tgi_eagle_tree_nodes", "Draft nodes in a verification step", labels=["prompt"]
        )
        drafted = CounterMetricFamily(
            "tgi_eagle_depth_drafted", "Steps whose tree reached a depth", labels=by_depth
        )
        accepted = CounterMetricFamily(
            "tgi_eagle_depth_accepted", "Steps that accepted a token at a depth", labels=by_depth
        )
        totals = self._engine.statistics
        for prompt, trees in (("image", totals.image_trees), ("text", totals.text_trees)):
            # Copies, since the engine's thread goes on counting.
            sizes, depths, gains = map(dict, (trees.by_nodes, trees.by_depth, trees.by_accepted))
            steps = sum(sizes.values())
            buckets = [(str(most), steps - _at_least(sizes, most + 1)) for most in _NODE_BUCKETS]
            total = sum(size * count for size, count in sizes.items())
            nodes.add_metric([prompt], [*buckets, ("+Inf", steps)], total)
            for depth in range(1, max(depths, default=0) + 1):
                drafted.add_metric([prompt, str(depth)], _at_least(depths, depth))
                accepted.add_metric([prompt, str(depth)], _at_least(gains, depth))
        yield from (nodes, drafted, accepted)


def _at_least(counts: Mapping[int, int], least: int) -> int:
    return sum(count for value, count in counts.items() if value >= least)
