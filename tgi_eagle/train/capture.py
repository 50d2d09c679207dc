"""Turns chats into features. Where a chat has no answer, the serving engine writes one."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_eagle.core.deadline import NEVER, Deadline
from tgi_eagle.core.errors import RequestError
from tgi_eagle.core.options import default_graph_sizes
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.limits import GPU_PREFILL_TOKENS, Limits, default_cache_tokens
from tgi_eagle.engine.observer import CommitObserver
from tgi_eagle.engine.request import Request, SamplingParams
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.engine.states import hidden_states
from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.dataset.row_reader import Source
from tgi_eagle.inputs.dataset.rows import Row, Skips
from tgi_eagle.inputs.dataset.video_source import VideoSource
from tgi_eagle.inputs.prompt import ImageItem, Prompt
from tgi_eagle.loading.target import Target
from tgi_eagle.train.features import Features
from tgi_eagle.train.settings import CaptureSettings

_BATCH = 40
_MOST_WAITING_VIDEO_BYTES = 256 << 20  # of frames that the tower has yet to encode
_MOST_CACHE_TOKENS = 65_536
# Answers take these in turn, so the draft meets both greedy and sampled text. 0 is greedy.
_TEMPERATURES = (0.0, 0.7, 0.5, 0.9)
_UNRUN_TOKENS = 2  # of a finished answer, that are left out of its features


class Task(NamedTuple):
    number: int  # seeds its answer, and names its file
    row: Row
    subject: str
    turn: int = 0  # picks its temperature


class StateRecorder:
    """Keeps the aux states of the tokens that an engine commits."""

    def __init__(self, aux_layer_ids: tuple[int, ...]) -> None:
        self.aux_layer_ids = aux_layer_ids
        # By request id, each [rows, aux layers * hidden_size]. An answer's last token has none.
        self.states: dict[int, list[Tensor]] = {}

    def on_commit(self, sequence: Sequence, start: int, aux: Tensor) -> None:
        if start == 0:  # also when a sequence is recomputed
            self.states[sequence.id] = []
        self.states[sequence.id].append(aux)

    def on_end(self, sequence: Sequence) -> None:
        """Its states stay until they are taken."""


class _Running(NamedTuple):
    task: Task
    prompt: Prompt
    answer: list[int]  # so far


def _has_room(running: Collection[_Running]) -> bool:
    videos = {p.image for each in running for p in each.prompt.images if p.image.is_video}
    waiting_bytes = sum(tile.nbytes for video in videos for tile in video.tiles)
    return len(running) < _BATCH and waiting_bytes < _MOST_WAITING_VIDEO_BYTES


def _count_common(first: list[int], second: list[int]) -> int:
    """The length of their common prefix."""
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def private_engine(target: Target, observer: CommitObserver | None = None) -> Engine:
    """Without a prefix cache, since a reused prefix would have no hidden states."""
    context, (free_bytes, _) = target.spec.max_positions, target.decoder.memory()
    tokens = default_cache_tokens(
        min(context, _MOST_CACHE_TOKENS), target.decoder.slot_bytes, free_bytes // 2
    )
    limits = Limits(tokens, context, prefix_caching=False)
    if target.backend.is_async:
        graphs = default_graph_sizes(_BATCH)
        limits = replace(limits, max_prefill_tokens=GPU_PREFILL_TOKENS, cuda_graphs=graphs)
    return Engine(target, None, limits, observer=observer)


class Capturer:
    def __init__(self, target: Target, settings: CaptureSettings, skips: Skips) -> None:
        self._target = target
        self._settings = settings
        self._skips = skips
        self._aux_layer_ids = settings.aux_layer_ids(target.spec)
        self._recorder = StateRecorder((*self._aux_layer_ids, len(target.spec.layers)))
        self._engine = private_engine(target, self._recorder if settings.keep_states else None)

    def capture(
        self, tasks: Iterable[Task], deadline: Deadline = NEVER
    ) -> Iterator[tuple[Task, Features]]:
        """Yields each task as it ends. At the deadline, answers under way are cut short."""
        waiting = iter(tasks)
        running: dict[int, _Running] = {}
        is_closed = False
        while True:
            while _has_room(running.values()) and not is_closed and (task := next(waiting, None)):
                try:
                    if self._target.input_processor.takes_images and task.row.lacks_its_image:
                        detail = "it has an <image> mark, but no `image` or `images`"
                        self._skips.note(task.row.location, "with a missing image", detail)
                    elif self._settings.keeps_answer(task.row):
                        yield task, self._given(task)
                    else:
                        request = self._request(task)
                        running[self._engine.add(request)] = _Running(task, request.prompt, [])
                except RequestError as error:
                    self._skips.note(task.row.location, "refused by the target", error)
                is_closed = deadline.has_passed
            if not running:
                return
            for output in self._engine.step():
                running[output.request_id].answer.extend(token.id for token in output.tokens)
                if output.completion:
                    yield from self._finish(output.request_id, running, output.completion.error)
            begun = [i for i, each in running.items() if len(each.answer) > _UNRUN_TOKENS]
            if deadline.has_passed and begun:
                for request_id in running:
                    self._engine.abort(request_id)
                for request_id in begun:
                    yield from self._finish(request_id, running, error=None)
                return

    def _finish(
        self, request_id: int, running: dict[int, _Running], error: str | None
    ) -> Iterator[tuple[Task, Features]]:
        task, prompt, answer = running.pop(request_id)
        states = self._recorder.states.pop(request_id, [])
        rows = len(prompt.tokens) + len(answer) - _UNRUN_TOKENS
        if not error and self._settings.keep_states and sum(map(len, states)) < rows:
            error = "its states need more GPU memory than is free"
        if error:
            self._skips.note(task.row.location, "refused by the target", error)
        elif len(answer) <= _UNRUN_TOKENS:
            self._skips.counts["with too short an answer"] += 1
        else:
            yield task, self._written(task, prompt, answer[:-_UNRUN_TOKENS], states)

    def _prepared(self, messages: list[Message[Source]]) -> list[Message[ImageItem]]:
        def prepare(source: Source) -> ImageItem:
            if isinstance(source, VideoSource):
                return self._target.input_processor.prepare_video(source.read(), source.label)
            label = "an image" if isinstance(source.content, bytes) else str(source.content)
            return self._target.input_processor.prepare_image(source.read(), label)

        return [
            Message(m.role, [p if isinstance(p, str) else prepare(p) for p in m.parts])
            for m in messages
        ]

    def _request(self, task: Task) -> Request:
        temperature = _TEMPERATURES[task.turn % len(_TEMPERATURES)]
        sampling = SamplingParams(seed=task.number, temperature=temperature or 1.0)
        prompt = self._target.input_processor.encode_chat(self._prepared(task.row.question))
        return Request(prompt, self._settings.max_new_tokens, sampling)

    def _written(
        self, task: Task, prompt: Prompt, answer: list[int], states: list[Tensor]
    ) -> Features:
        text = replace(prompt, tokens=prompt.tokens + answer)
        positions = list(range(len(prompt.tokens), len(text.tokens)))
        features = Features.without_states(self._target, text, positions, task.subject)
        if not self._settings.keep_states:
            return features
        rows, width = torch.cat(states)[: len(text.tokens)], self._target.spec.hidden_size
        return features.with_states(self._target, rows[:, :-width], rows[:, -width:])

    def _given(self, task: Task) -> Features:
        """An answer lies between what the template makes of the chat without it and with it."""
        target, messages = self._target, self._prepared(task.row.messages)
        text = target.input_processor.encode_chat(messages, open_answer=False)
        if len(text.tokens) > target.spec.max_positions:
            raise RequestError(
                f"its {len(text.tokens)} tokens exceed the context of {target.spec.max_positions}"
            )

        def tokens_in(count: int, open_answer: bool) -> int:
            start = target.input_processor.encode_chat(messages[:count], open_answer)
            return _count_common(start.tokens, text.tokens)

        def answer_at(index: int) -> range:
            if found := range(max(1, tokens_in(index, True)), tokens_in(index + 1, False)):
                return found
            # Qwen3's template writes an answer otherwise once a turn follows it.
            blanked = list(messages)
            blanked[index] = Message("assistant", [""])
            rest = target.input_processor.encode_chat(blanked, open_answer=False).tokens
            start = max(1, _count_common(rest, text.tokens))
            stop = len(text.tokens) - _count_common(rest[start:][::-1], text.tokens[::-1])
            if start >= stop:
                return range(0)
            return range(start, min(stop + 1, len(text.tokens)))  # with the token that ends it

        answers = [
            position
            for index, message in enumerate(messages)
            if index and message.role == "assistant"
            for position in answer_at(index)
        ]
        if not answers:
            raise RequestError("the chat template leaves its answers out")
        features = Features.without_states(target, text, answers, task.subject)
        if not self._settings.keep_states:
            return features
        ((hidden, aux),) = hidden_states(target, [text], self._aux_layer_ids)
        return features.with_states(target, aux, hidden)
