"""Turns chats into features. Where a chat has no answer, the serving engine writes one."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tgi_eagle.core.errors import RequestError
from tgi_eagle.engine.encoder_queue import encode_images
from tgi_eagle.engine.request import Request, SamplingParams
from tgi_eagle.engine.states import hidden_states
from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.dataset.row_reader import Source
from tgi_eagle.inputs.dataset.rows import Row, Skips
from tgi_eagle.inputs.dataset.video_source import VideoSource
from tgi_eagle.inputs.prompt import ImageItem, Prompt
from tgi_eagle.loading.target import Target
from tgi_eagle.train.budget import Budget
from tgi_eagle.train.engines import Speculation, batch_size, private_engine
from tgi_eagle.train.features import Features
from tgi_eagle.train.given_answers import encode_answered
from tgi_eagle.train.settings import CaptureSettings
from tgi_eagle.train.small_pictures import prepare_small
from tgi_eagle.train.state_recorder import StateRecorder

_MOST_WAITING_VIDEO_BYTES = 256 << 20  # of frames that the tower has yet to encode
# Answers take these in turn, so the draft meets both greedy and sampled text. 0 is greedy.
_TEMPERATURES = (0.0, 0.7, 0.5, 0.9)
_UNRUN_TOKENS = 2  # of a finished answer, that are left out of its features
# Of the time that a picture took. For so long, steps go on before the next picture fills the batch.
_STEPPING_SHARE = 0.1


class Task(NamedTuple):
    number: int  # seeds its answer, and names its file
    row: Row
    subject: str
    turn: int = 0  # picks its temperature
    shrinks_pictures: bool = False


class _Running(NamedTuple):
    task: Task
    prompt: Prompt
    answer: list[int]  # so far


class Capturer:
    def __init__(
        self,
        target: Target,
        settings: CaptureSettings,
        skips: Skips,
        speculation: Speculation | None = None,
    ) -> None:
        self._target = target
        self._settings = settings
        self._skips = skips
        self._aux_layer_ids = settings.aux_layer_ids(target.spec)
        self._recorder = StateRecorder((*self._aux_layer_ids, len(target.spec.layers)))
        observer = self._recorder if settings.keep_states else None
        self._engine = private_engine(target, observer, speculation)
        self._running: dict[int, _Running] = {}
        self._stepping_until = 0.0
        self._leader: _Running | None = None  # the first question about the newest picture

    def capture(
        self,
        tasks: Iterable[Task],
        budget: Budget | None = None,
        on_step: Callable[[], None] = lambda: None,
    ) -> Iterator[tuple[Task, Features]]:
        """Yields each task as it ends. The budget stops new ones, and then cuts the rest short."""
        budget, waiting, running = budget or Budget(), iter(tasks), self._running
        is_closed = False
        while True:
            while not is_closed and self._has_room() and (task := next(waiting, None)):
                try:
                    yield from self._begin(task, budget)
                except RequestError as error:
                    self._skips.note(task.row.location, "refused by the target", error)
                is_closed = budget.is_spent
            if not running:
                return
            for output in self._engine.step():
                running[output.request_id].answer.extend(token.id for token in output.tokens)
                budget.tokens += len(output.tokens)
                if output.completion:
                    yield from self._finish(output.request_id, output.completion.error)
            on_step()
            is_closed = is_closed or budget.is_spent
            begun = [i for i, each in running.items() if len(each.answer) > _UNRUN_TOKENS]
            if budget.is_overdrawn and begun:
                for request_id in running:
                    self._engine.abort(request_id)
                for request_id in begun:
                    yield from self._finish(request_id, error=None)
                running.clear()
                return

    def _has_room(self) -> bool:
        running = self._running.values()
        if not running:
            return True
        # Once a picture's first prompt has run, its other questions reuse those pages.
        is_prefilling = any(each is self._leader and not each.answer for each in running)
        if is_prefilling or time.monotonic() < self._stepping_until:
            return False
        is_full = len(running) >= batch_size(self._target)
        return not is_full and _waiting_video_bytes(running) < _MOST_WAITING_VIDEO_BYTES

    def _begin(self, task: Task, budget: Budget) -> Iterator[tuple[Task, Features]]:
        if self._target.input_processor.takes_images and task.row.lacks_its_image:
            detail = "it has an <image> mark, but no `image` or `images`"
            self._skips.note(task.row.location, "with a missing image", detail)
            return
        if self._settings.keeps_answer(task.row):
            features = self._given(task)
            budget.tokens += len(features.answer_positions)
            yield task, features
            return
        request = self._request(task)
        added = _Running(task, request.prompt, [])
        self._running[self._engine.add(request)] = added
        has_tiles = any(placed.image.tiles for placed in request.prompt.images)
        if has_tiles and not self._target.backend.is_async:
            # The engine would put a step between the tower's slices, for a batch that is not full.
            started = time.monotonic()
            encode_images(self._target, request.prompt)
            seconds = time.monotonic() - started
            budget.tower_seconds += seconds
            self._stepping_until = started + (1 + _STEPPING_SHARE) * seconds
            self._leader = added

    def _finish(self, request_id: int, error: str | None) -> Iterator[tuple[Task, Features]]:
        task, prompt, answer = self._running.pop(request_id)
        if error:
            self._skips.note(task.row.location, "refused by the target", error)
        elif len(answer) <= _UNRUN_TOKENS:
            self._skips.counts["with too short an answer"] += 1
        else:
            yield task, self._written(request_id, task, prompt, answer[:-_UNRUN_TOKENS])
        self._recorder.states.pop(request_id, None)

    def _prepared(self, task: Task, messages: list[Message[Source]]) -> list[Message[ImageItem]]:
        def prepare(source: Source) -> ImageItem:
            if isinstance(source, VideoSource):
                return self._target.input_processor.prepare_video(source.read(), source.label)
            if task.shrinks_pictures:
                return prepare_small(self._target, source.read(), task.subject)
            label = "an image" if isinstance(source.content, bytes) else str(source.content)
            return self._target.input_processor.prepare_image(source.read(), label)

        return [
            Message(m.role, [p if isinstance(p, str) else prepare(p) for p in m.parts])
            for m in messages
        ]

    def _request(self, task: Task) -> Request:
        temperature = _TEMPERATURES[task.turn % len(_TEMPERATURES)]
        sampling = SamplingParams(seed=task.number, temperature=temperature or 1.0)
        prompt = self._target.input_processor.encode_chat(self._prepared(task, task.row.question))
        return Request(prompt, self._settings.max_new_tokens, sampling)

    def _written(self, request_id: int, task: Task, prompt: Prompt, answer: list[int]) -> Features:
        target, text = self._target, replace(prompt, tokens=prompt.tokens + answer)
        positions = list(range(len(prompt.tokens), len(text.tokens)))
        features = Features.without_states(target, text, positions, task.subject)
        if not self._settings.keep_states:
            return features
        rows = self._recorder.take(request_id, target, prompt, answer)
        width = target.spec.hidden_size
        return features.with_states(target, rows[:, :-width], rows[:, -width:])

    def _given(self, task: Task) -> Features:
        target = self._target
        text, answers = encode_answered(target, self._prepared(task, task.row.messages))
        features = Features.without_states(target, text, answers, task.subject)
        if not self._settings.keep_states:
            return features
        ((hidden, aux),) = hidden_states(target, [text], self._aux_layer_ids)
        return features.with_states(target, aux, hidden)


def _waiting_video_bytes(running: Collection[_Running]) -> int:
    videos = {p.image for each in running for p in each.prompt.images if p.image.is_video}
    return sum(tile.nbytes for video in videos for tile in video.tiles)
