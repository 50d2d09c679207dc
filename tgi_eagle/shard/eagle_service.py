"""The calls of eagle.v1. None of them waits for a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

import grpc
from prometheus_client import generate_latest

from tgi_eagle.core.cancellation import cancellable
from tgi_eagle.core.errors import RequestError, TemplateError
from tgi_eagle.core.memory import peak_memory_bytes
from tgi_eagle.engine.engine import Engine
from tgi_eagle.shard.batches import Batches
from tgi_eagle.shard.metrics import engine_registry
from tgi_eagle.shard.reader import RequestReader
from tgi_eagle.shims.prompter import MAX_IMAGES
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import generate_pb2 as v3

Context = grpc.ServicerContext


@contextmanager
def _refusals(context: Context) -> Iterator[None]:
    try:
        with cancellable(context.is_active):
            yield
    except TemplateError as error:
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error)[:1000])
    except RequestError as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:1000])


class EagleService:
    def __init__(self, engine: Engine, reader: RequestReader, batches: Batches) -> None:
        self._engine = engine
        self._reader = reader
        self._batches = batches
        self._registry = engine_registry(engine)

    def Check(self, request: eagle.CheckRequest, context: Context) -> eagle.CheckResponse:
        message, reader = request.request, self._reader
        stopping = message.stopping_parameters
        fill = stopping.max_new_tokens == 0
        stopping.max_new_tokens = max(stopping.max_new_tokens, 1)
        with _refusals(context):
            if request.messages:
                content = reader.render_chat(request.messages, request.tools_json)
                message.input_chunks.CopyFrom(content)
                message.add_special_tokens = False
            checked = reader.read(message, request.options)
            reader.check_lengths(checked)
            self._engine.limits.check(checked)
        if fill:
            stopping.max_new_tokens = reader.max_total_tokens - len(checked.prompt.tokens)
        return eagle.CheckResponse(request=message, prompt_tokens=len(checked.prompt.tokens))

    def Tokenize(self, request: v3.Request, context: Context) -> eagle.TokenizeResponse:
        with _refusals(context):
            ids = self._reader.prompt(request).tokens
        text = "".join(chunk.text for chunk in request.input_chunks.chunks) or request.inputs
        # Unlike `encode`, this frees the GIL.
        [encoding] = self._engine.target.tokenizer.backend_tokenizer.encode_batch(
            [text], add_special_tokens=request.add_special_tokens
        )
        spans = encoding.offsets if encoding.ids == ids else [(0, 0)] * len(ids)
        bytes_before = [0, *accumulate(len(character.encode()) for character in text)]
        return eagle.TokenizeResponse(
            ids=ids,
            starts=[bytes_before[start] for start, _ in spans],
            stops=[bytes_before[stop] for _, stop in spans],
        )

    def Metrics(self, request: eagle.MetricsRequest, context: Context) -> eagle.MetricsResponse:
        return eagle.MetricsResponse(exposition=generate_latest(self._registry))

    def Status(self, request: eagle.StatusRequest, context: Context) -> eagle.StatusResponse:
        engine, target = self._engine, self._engine.target
        return eagle.StatusResponse(
            model_id=target.model_id,
            model_sha=target.checkpoint.commit or "",
            takes_images=target.prompter.takes_images,
            max_images=MAX_IMAGES,
            template_takes_tools=target.prompter.template.takes_tools,
            backend=target.backend.name,
            threads=target.backend.threads,
            speculate=engine.limits.speculate if engine.head.is_active else 0,
            adapters=target.adapters,
            draft_failures=engine.head.failures,
            max_batch_size=engine.limits.max_batch_size or 0,
            requests=self._batches.requests,
            cache_tokens=engine.pool.capacity,
            free_cache_tokens=engine.pool.free_slots,
            peak_memory_bytes=peak_memory_bytes(),
        )
