"""The engine client: steps the engine for streams and batches that share one thread."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from tgi_eagle.api.outputs import Answer, Piece, answer_of, failed_answer
from tgi_eagle.core.errors import RequestError
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.request import Request, StepOutput, Token

USUAL_BATCH_SIZE = 64
# Until its first token, a request may hold its images' pixels: 50 MB for one of 17 tiles.
_MAX_WAITING_IMAGES = 4

Inbox = deque[StepOutput]
Item = TypeVar("Item")


class _Owner(NamedTuple):
    inbox: Inbox
    scored_prompt: list[Token]


class EngineClient:
    """Whichever caller steps the engine, each output goes to the inbox of its request's owner."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._owners: dict[int, _Owner] = {}  # of the unfinished requests
        self._abandoned: list[Inbox] = []
        self._busy = threading.Lock()

    def stream(self, request: Request) -> Generator[Piece, None, None]:
        with self._inbox() as inbox:
            self._add(request, inbox)
            sent = 0
            while not (output := self._receive(inbox)).completion:
                text = "".join(token.text for token in output.tokens if not token.special)
                sent += len(text)
                yield Piece(text, [token.id for token in output.tokens])
        answer = answer_of(output.completion, output.scored_prompt)
        if answer.error:
            raise RequestError(answer.error)
        yield Piece(answer.text[sent:], [token.id for token in output.tokens], answer)

    def run_batch(
        self, items: Iterable[Item], build: Callable[[Item], Request]
    ) -> Generator[Answer, None, None]:
        """Continuous batching. Builds each request when there is room, and answers in order."""
        batch_size = self._engine.limits.max_batch_size or USUAL_BATCH_SIZE
        upcoming = enumerate(items)
        running: dict[int, int] = {}  # each request's place in the batch, by its id
        waiting_images: dict[int, int] = {}  # by request id
        finished: dict[int, Answer] = {}  # by place
        next_place = 0
        with self._inbox() as inbox:
            while True:
                is_full = len(running) >= batch_size
                has_room = not is_full and sum(waiting_images.values()) < _MAX_WAITING_IMAGES
                if has_room and (numbered := next(upcoming, None)):
                    place, item = numbered
                    try:
                        request = build(item)
                        request_id = self._add(request, inbox)
                    except Exception as error:  # of whatever kind, it must not lose the others
                        finished[place] = failed_answer(error)
                    else:
                        running[request_id] = place
                        waiting_images[request_id] = len(request.prompt.images)
                elif running:
                    output = self._receive(inbox)
                    waiting_images.pop(output.request_id, None)
                    if output.completion:
                        place = running.pop(output.request_id)
                        finished[place] = answer_of(output.completion, output.scored_prompt)
                else:
                    return
                while next_place in finished:
                    yield finished.pop(next_place)
                    next_place += 1

    @contextmanager
    def _inbox(self) -> Iterator[Inbox]:
        """On the way out, aborts its requests that have not finished."""
        inbox = Inbox()
        try:
            yield inbox
        finally:
            self._abandoned.append(inbox)
            # The garbage collector may close a dropped stream in the middle of another's step.
            if not self._busy.locked():
                with _deferring_interrupt(), self._busy:
                    self._abort_abandoned()

    def _add(self, request: Request, inbox: Inbox) -> int:
        with self._using_engine():
            request_id = self._engine.add(request)
            self._owners[request_id] = _Owner(inbox, scored_prompt=[])
        return request_id

    def _receive(self, inbox: Inbox) -> StepOutput:
        while not inbox:
            with self._using_engine():
                for output in self._engine.step():
                    self._deliver(output)
        return inbox.popleft()

    def _deliver(self, output: StepOutput) -> None:
        """The scored prompt comes with a request's first output, and is repeated in its last."""
        owner = self._owners[output.request_id]
        owner.scored_prompt.extend(output.scored_prompt)
        if output.completion:
            output = output._replace(scored_prompt=owner.scored_prompt)
            del self._owners[output.request_id]
        owner.inbox.append(output)

    @contextmanager
    def _using_engine(self) -> Iterator[None]:
        with _deferring_interrupt(), self._busy:
            try:
                yield
            finally:
                self._abort_abandoned()

    def _abort_abandoned(self) -> None:
        while self._abandoned:
            abandoned = self._abandoned.pop()
            for request_id, owner in list(self._owners.items()):
                if owner.inbox is abandoned:
                    self._engine.abort(request_id)
                    del self._owners[request_id]


@contextmanager
def _deferring_interrupt() -> Iterator[None]:
    """Ctrl-C takes effect at the end, since half a step would corrupt the other requests."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(signal.SIGINT, None)
