"""The calls of eagle.v1. None of them waits for a step."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict

import grpc
from prometheus_client import generate_latest

from tgi_eagle.core.cancellation import cancellable
from tgi_eagle.core.errors import RequestError, TemplateError
from tgi_eagle.core.memory import peak_memory_bytes
from tgi_eagle.engine.detokenizer import Vocabulary
from tgi_eagle.engine.engine import Engine
from tgi_eagle.inputs.processor import MAX_IMAGES, MAX_VIDEOS
from tgi_eagle.inputs.text_encoder import token_spans
from tgi_eagle.learn.status import LearningStatus
from tgi_eagle.shard.batches import Batches
from tgi_eagle.shard.chunks import read_parts, write_without_videos
from tgi_eagle.shard.draft_history import DraftHistory, draft_name
from tgi_eagle.shard.metrics import engine_registry
from tgi_eagle.shard.preparation import Preparer
from tgi_eagle.shard.reader import RequestReader
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import generate_pb2 as v3
from tgi_eagle.wire.transport import REVISION


class EagleService:
    def __init__(
        self,
        engine: Engine,
        reader: RequestReader,
        batches: Batches,
        preparer: Preparer,
        learning_status: Callable[[], LearningStatus | None] = lambda: None,
    ) -> None:
        self._engine = engine
        self._reader = reader
        self._batches = batches
        self._preparer = preparer
        self._vocabulary = Vocabulary(engine.target.tokenizer)
        self._checks: set[grpc.ServicerContext] = set()
        self._learning_status = learning_status
        self._history = DraftHistory(engine, learning_status)
        self._history.start()
        self._registry = engine_registry(engine, learning_status, self._history)

    def Check(
        self, request: eagle.CheckRequest, context: grpc.ServicerContext
    ) -> eagle.CheckResponse:
        message, reader = request.request, self._reader
        stopping = message.stopping_parameters
        fill = stopping.max_new_tokens == 0
        if fill:
            stopping.max_new_tokens = max(request.options.min_tokens, 1)
        with self._checking(context):
            if request.messages:
                parts = reader.render_chat(request)
                message.add_special_tokens = False
            else:
                parts = read_parts(message.input_chunks)
            prompt = reader.read_prompt(message, request.options, parts)
            checked = reader.read(message, request.options, prompt)
            reader.check_lengths(checked)
            self._engine.limits.check(checked)
        if fill:
            stopping.max_new_tokens = reader.max_total_tokens - len(prompt.tokens)
        if parts:
            message.input_chunks.CopyFrom(write_without_videos(parts))
        response = eagle.CheckResponse(
            request=message,
            prompt_tokens=len(prompt.tokens),
            prepared_id=self._preparer.hold(prompt),
        )
        if request.options.prompt_token_ids:
            response.prompt_text = self._vocabulary.decode(prompt.tokens)
        return response

    def Tokenize(
        self, request: v3.Request, context: grpc.ServicerContext
    ) -> eagle.TokenizeResponse:
        text = "".join(chunk.text for chunk in request.input_chunks.chunks) or request.inputs
        with self._checking(context):
            ids = self._reader.encode_input(request, read_parts(request.input_chunks)).tokens
            spans = token_spans(
                self._engine.target.tokenizer, text, request.add_special_tokens, ids
            )
        response = eagle.TokenizeResponse(ids=ids)
        response.starts.extend(spans[:, 0].tolist())
        response.stops.extend(spans[:, 1].tolist())
        return response

    def Reserve(
        self, request: eagle.PreparedIds, context: grpc.ServicerContext
    ) -> eagle.PreparedIds:
        return eagle.PreparedIds(ids=self._preparer.reserve(request.ids))

    def Metrics(
        self, request: eagle.MetricsRequest, context: grpc.ServicerContext
    ) -> eagle.MetricsResponse:
        return eagle.MetricsResponse(exposition=generate_latest(self._registry))

    def Status(
        self, request: eagle.StatusRequest, context: grpc.ServicerContext
    ) -> eagle.StatusResponse:
        engine, target = self._engine, self._engine.target
        learning = self._learning_status()
        points = self._history.points() if request.with_history else []
        return eagle.StatusResponse(
            model_id=target.model_id,
            model_sha=target.checkpoint.commit or "",
            takes_images=target.input_processor.takes_images,
            takes_videos=target.input_processor.takes_videos,
            max_images=MAX_IMAGES,
            max_videos=MAX_VIDEOS,
            template_takes_tools=target.input_processor.template.takes_tools,
            control_tokens=target.input_processor.template.control_tokens,
            backend=target.backend.name,
            precision=target.precision.name,
            threads=target.backend.threads,
            speculate=engine.limits.speculate if engine.head.is_active else 0,
            adapters=target.adapters,
            draft_failures=engine.head.failures,
            max_batch_size=engine.limits.max_batch_size or 0,
            requests=self._batches.requests,
            cache_tokens=engine.kv_cache.pool.capacity,
            free_cache_tokens=engine.kv_cache.pool.free_slots,
            peak_memory_bytes=peak_memory_bytes(),
            revision=REVISION,
            draft=draft_name(engine),
            draft_swaps=engine.statistics.draft_swaps,
            draft_refusals=engine.statistics.draft_refusals,
            learning=None if learning is None else eagle.Learning(**asdict(learning)),
            draft_history=[eagle.DraftPoint(**asdict(point)) for point in points],
            generation_config_json=json.dumps(target.generation_config),
            abandoned_checks=sum(not check.is_active() for check in self._checks.copy()),
        )

    @contextmanager
    def _checking(self, context: grpc.ServicerContext) -> Iterator[None]:
        self._checks.add(context)
        try:
            with cancellable(context.is_active):
                yield
        except TemplateError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error)[:1000])
        except RequestError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:1000])
        finally:
            self._checks.discard(context)
