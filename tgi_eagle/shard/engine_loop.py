"""The engine's thread. It steps on between the router's calls, which collect what is ready."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tgi_eagle.core.errors import RankLostError, RequestError, one_line
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.request import Completion, Request, StepOutput

logger = logging.getLogger(__name__)

MAX_STEPS_AHEAD = 4  # of a router that is not waiting
# After a longer step than this, the engine gives the router as long to bring new requests. They
# would otherwise wait for the next long step too.
ROUTER_TURN_SECONDS = 0.05
_IDLE_SECONDS = 0.25  # then a call returns with nothing, since the router may have new requests

Result = TypeVar("Result")


class StepError(Exception):
    """A step failed, and took every request in the engine with it."""


@dataclass(eq=False)
class OutputStream:
    """One request's outputs, from the engine's thread to the router's calls."""

    request: Request | None = None  # None until it has been prepared
    outputs: deque[StepOutput] = field(default_factory=deque)
    is_urgent: bool = False  # they hold its first token or its end
    has_begun: bool = False
    is_closed: bool = False
    engine_id: int | None = None
    step_error: str | None = None

    @property
    def has_completion(self) -> bool:
        return bool(self.outputs and self.outputs[-1].completion)


@dataclass(eq=False)
class _WaitingCall:
    streams: Collection[OutputStream]
    after_step: int  # only a later one ends the wait
    deadline: float  # more steps are awaited while they should end before this
    done: threading.Event = field(default_factory=threading.Event)

    @property
    def has_urgent_output(self) -> bool:
        return any(stream.is_urgent for stream in self.streams)


class EngineLoop:
    """Safe across threads. All that touches the engine runs on its thread, between steps."""

    def __init__(self, engine: Engine) -> None:
        self.breakdown = Future[RankLostError]()  # once it has a result, the shard must end
        self.busy_since = math.inf  # when the step or command under way began
        self.steps_begun = 0
        # Called on the engine's thread: with True before its first step after having had no
        # request, and with False when its last request has left.
        self.on_activity: Callable[[bool], None] | None = None
        self._is_active = False
        self._engine = engine
        self._changed = threading.Condition()  # guards all below, and the streams
        self._commands: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._streams: dict[int, OutputStream] = {}  # those in the engine, by its ids
        self._calls: set[_WaitingCall] = set()
        self._steps_ended = 0
        self._steps_at_last_call = 0
        self._router_turn_ends = 0.0
        self._uncollected_ns = 0
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, command: Callable[[], Result]) -> Future[Result]:
        future = Future[Result]()
        with self._changed:
            if self.breakdown.done():
                future.set_exception(self.breakdown.result())
            else:
                self._commands.append((command, future))
                self._changed.notify()
        return future

    def add(self, arrivals: Collection[tuple[OutputStream, Request | RequestError]]) -> None:
        """A request that is refused has its error as its one output."""

        def add_all() -> None:
            for stream, request in arrivals:
                self._add(stream, request)

        self.submit(add_all)

    def abort(self, streams: Collection[OutputStream]) -> Future[None]:
        for stream in streams:
            stream.is_closed = True
        return self.submit(lambda: self._abort(streams))

    def collect(
        self, streams: Collection[OutputStream], after_step: int | None, burst_seconds: float
    ) -> tuple[list[list[StepOutput]], int]:
        """Each stream's oldest output, or in a burst all, and the engine's nanoseconds.

        It waits for a step unless there is an output. With `after_step`, a later one must end.
        """
        with self._changed:
            if after_step is None:
                after_step = self._steps_ended
                is_ready = not burst_seconds and any(stream.outputs for stream in streams)
            else:
                is_ready = self._steps_ended > after_step
            call = _WaitingCall(streams, after_step, time.monotonic() + burst_seconds)
            if is_ready or call.has_urgent_output or self.breakdown.done():
                self._end_calls([call])
            else:
                self._calls.add(call)
                self._changed.notify()
        while not call.done.wait(_IDLE_SECONDS) and self._is_busy():
            pass
        with self._changed:
            self._calls.discard(call)
            if self.breakdown.done():
                raise self.breakdown.result()
            # Answers that ended before a step failed are delivered first.
            errors = [stream.step_error for stream in streams if stream.step_error]
            if errors and not any(stream.has_completion for stream in streams):
                raise StepError(errors[0])
            outputs = [_take(stream, take_all=burst_seconds > 0) for stream in streams]
            nanoseconds, self._uncollected_ns = self._uncollected_ns, 0
            self._changed.notify()
        return outputs, nanoseconds

    def close(self, timeout: float) -> None:
        """Ends the thread after the commands that are waiting."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify()
        self._thread.join(timeout)

    def _is_busy(self) -> bool:
        return bool(self._commands or self._streams) or self.busy_since != math.inf

    def _run(self) -> None:
        try:
            while self._await_work():
                if self._commands:
                    self._run_command()
                else:
                    self._report_activity(True)
                    self._step()
                if not self._streams:
                    self._report_activity(False)
        except RankLostError as error:
            with self._changed:
                self.breakdown.set_result(error)
                for _, future in self._commands:
                    future.set_exception(error)
                self._end_calls(self._calls)

    def _report_activity(self, is_active: bool) -> None:
        if self.on_activity is None or is_active == self._is_active:
            return
        self._is_active = is_active
        try:
            self.on_activity(is_active)
        except Exception:
            logger.exception("Reporting the engine's activity failed")

    def _await_work(self) -> bool:
        """False when it is time to stop."""
        with self._changed:
            self.busy_since = math.inf
            while not self._commands:
                if self._is_stopping:
                    return False
                pause = self._router_turn_ends - time.monotonic()
                if not self._streams:
                    self._end_calls([call for call in self._calls if call.has_urgent_output])
                elif self._calls or (pause <= 0 and self._steps_ahead() < MAX_STEPS_AHEAD):
                    break
                self._changed.wait(pause if pause > 0 else None)
            self.busy_since = time.monotonic()
            return True

    def _steps_ahead(self) -> int:
        uncollected = max(len(stream.outputs) for stream in self._streams.values())
        return max(uncollected, self._steps_ended - self._steps_at_last_call)

    def _run_command(self) -> None:
        command, future = self._commands.popleft()
        try:
            future.set_result(command())
        except Exception as error:
            future.set_exception(error)
            if isinstance(error, RankLostError):
                raise

    def _step(self) -> None:
        self.steps_begun += 1
        started = time.monotonic()
        try:
            outputs = self._engine.step()
        except RankLostError:
            raise
        except Exception as error:
            logger.exception("A step failed")
            self._fail_all(one_line(error))
            return
        ended = time.monotonic()
        seconds = ended - started
        with self._changed:
            for output in outputs:
                _put(self._streams[output.request_id], output)
                if output.completion:
                    del self._streams[output.request_id]
            self._steps_ended = self.steps_begun
            self._uncollected_ns += int(seconds * 1e9)
            if seconds > ROUTER_TURN_SECONDS:
                self._router_turn_ends = ended + ROUTER_TURN_SECONDS
            self._end_calls(
                call
                for call in self._calls
                if call.has_urgent_output
                or (self._steps_ended > call.after_step and ended + seconds > call.deadline)
            )

    def _end_calls(self, calls: Iterable[_WaitingCall]) -> None:
        for call in list(calls):
            self._calls.discard(call)
            # Counted now: a call's thread may wake several steps later.
            self._steps_at_last_call = self._steps_ended
            call.done.set()

    def _add(self, stream: OutputStream, request: Request | RequestError) -> None:
        if stream.is_closed:
            return
        if isinstance(request, RequestError):
            cause = str(request)
        else:
            try:
                stream.engine_id, stream.request = self._engine.add(request), request
                self._streams[stream.engine_id] = stream
                return
            except Exception as error:
                cause = one_line(error)
        with self._changed:
            _put(stream, StepOutput(-1, [], Completion.refusal(cause), []))

    def _abort(self, streams: Iterable[OutputStream]) -> None:
        for stream in streams:
            if stream.engine_id is not None:
                self._engine.abort(stream.engine_id)
                self._streams.pop(stream.engine_id, None)

    def _fail_all(self, cause: str) -> None:
        with self._changed:
            for stream in self._streams.values():
                stream.step_error, stream.is_urgent = cause, True
            self._abort(list(self._streams.values()))


def _put(stream: OutputStream, output: StepOutput) -> None:
    stream.outputs.append(output)
    if output.completion or not stream.has_begun:
        stream.is_urgent = stream.has_begun = True


def _take(stream: OutputStream, take_all: bool) -> list[StepOutput]:
    count = len(stream.outputs) if take_all else min(1, len(stream.outputs))
    taken = [stream.outputs.popleft() for _ in range(count)]
    stream.is_urgent = stream.has_completion or stream.step_error is not None
    return taken
