"""Prepares the requests of a Prefill off the engine's thread, each prompt once."""

import logging
import secrets
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from tgi_eagle.core.cancellation import cancellable
from tgi_eagle.core.errors import RequestError, one_line
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.request import Request
from tgi_eagle.inputs.prompt import Prompt
from tgi_eagle.shard.chunks import has_videos, read_parts
from tgi_eagle.shard.engine_loop import EngineLoop, OutputStream
from tgi_eagle.shard.reader import RequestReader
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import generate_pb2 as v3

logger = logging.getLogger(__name__)

# As many as a router has requests: a long text or a slow grammar waits in its thread.
_THREADS = 128
IMAGE_THREADS = 4  # more would take the cores and the memory of the running answers
_VIDEO_THREADS = 2  # of their own, since decoding may take many seconds
_HELD_BYTES = 128 << 20
_HELD_PROMPTS = 256


@dataclass(frozen=True)
class Arrival:
    message: v3.Request
    options: eagle.Options
    stream: OutputStream
    prepared: Future[None] = field(default_factory=Future)


class Preparer:
    """Safe across threads."""

    def __init__(self, engine: Engine, reader: RequestReader, loop: EngineLoop) -> None:
        self._engine = engine
        self._reader = reader
        self._loop = loop
        self._threads = ThreadPoolExecutor(_THREADS, "prepare")
        self._image_threads = ThreadPoolExecutor(IMAGE_THREADS, "prepare-images")
        self._video_threads = ThreadPoolExecutor(_VIDEO_THREADS, "prepare-videos")
        self._reserved: dict[int, Prompt] = {}
        self._held: OrderedDict[int, tuple[Prompt, int]] = OrderedDict()  # with their bytes
        self._lock = threading.Lock()

    def hold(self, prompt: Prompt) -> int:
        """Keeps what Check prepared for its Prefill, which may never come. Returns its id."""
        prepared_id = 1 + secrets.randbits(63)  # so that a restarted shard mistakes none
        with self._lock:
            self._held[prepared_id] = (prompt, prompt.size_bytes)
            excess = sum(size for _, size in self._held.values()) - _HELD_BYTES
            while len(self._held) > _HELD_PROMPTS or (excess > 0 and len(self._held) > 1):
                _, (_, size) = self._held.popitem(last=False)
                excess -= size
        return prepared_id

    def reserve(self, prepared_ids: Sequence[int]) -> list[int]:
        """Returns those that are still held, which the next Prefill is then sure to find."""
        with self._lock:
            held = self._held.keys() & prepared_ids
            self._reserved = {each: self._held.pop(each)[0] for each in held}
        return sorted(held)

    def start(self, arrivals: list[Arrival]) -> list[Future[None]]:
        """Each joins the engine when it is ready, and its future then has a result."""
        for group in _grouped(arrivals, _prompt_key):
            message, options = group[0].message, group[0].options
            with self._lock:
                prompt, _ = self._held.pop(options.prepared_id, (None, 0))
                prompt = self._reserved.pop(options.prepared_id, prompt)
            threads = self._threads if prompt else self._threads_for(message.input_chunks)
            threads.submit(self._prepare_prompt, group, prompt)
        return [arrival.prepared for arrival in arrivals]

    def _threads_for(self, content: v3.Input) -> ThreadPoolExecutor:
        if has_videos(content):
            return self._video_threads
        has_images = any(chunk.HasField("image") for chunk in content.chunks)
        return self._image_threads if has_images else self._threads

    def _prepare_prompt(self, group: list[Arrival], prompt: Prompt | None) -> None:
        message, options = group[0].message, group[0].options
        try:
            with cancellable(lambda: not all(arrival.stream.is_closed for arrival in group)):
                if prompt is None:
                    parts = read_parts(message.input_chunks)
                    prompt = self._reader.read_prompt(message, options, parts)
        except Exception as error:
            self._add(group, [_refusal(error)] * len(group))
            return
        # A slow grammar must hold up neither an image thread nor a request with the same prompt.
        for same_grammar in _grouped(group, lambda arrival: arrival.message.parameters.grammar):
            self._threads.submit(self._prepare_requests, same_grammar, prompt)

    def _prepare_requests(self, group: list[Arrival], prompt: Prompt) -> None:
        self._add(group, [self._read(arrival, prompt) for arrival in group])

    def _add(self, group: list[Arrival], requests: Sequence[Request | RequestError]) -> None:
        self._loop.add([(a.stream, r) for a, r in zip(group, requests, strict=True)])
        for arrival in group:
            arrival.prepared.set_result(None)

    def _read(self, arrival: Arrival, prompt: Prompt) -> Request | RequestError:
        try:
            request = self._reader.read(arrival.message, arrival.options, prompt)
            # TGI's router may have counted an image short, and promised more room than there is.
            room = self._engine.limits.max_total_tokens - len(prompt.tokens)
            if 0 < room < request.max_new_tokens:
                request = replace(request, max_new_tokens=room)
        except Exception as error:
            return _refusal(error)
        return request


def _grouped(arrivals: list[Arrival], key: Callable[[Arrival], Hashable]) -> list[list[Arrival]]:
    groups: dict[Hashable, list[Arrival]] = defaultdict(list)
    for arrival in arrivals:
        groups[key(arrival)].append(arrival)
    return list(groups.values())


def _prompt_key(arrival: Arrival) -> Hashable:
    """The same for the choices of one request, whichever router sent them."""
    message, options = arrival.message, arrival.options
    if options.prepared_id:
        return options.prepared_id
    inputs = (message.input_chunks.SerializeToString(), message.inputs, *options.prompt_token_ids)
    return (inputs, message.add_special_tokens, message.truncate)


def _refusal(error: Exception) -> RequestError:
    """A new error, since a traceback would keep the whole batch alive."""
    if isinstance(error, RequestError):
        return RequestError(str(error))
    logger.error("A request could not be read", exc_info=error)
    return RequestError(f"the request could not be read: {one_line(error)}")
