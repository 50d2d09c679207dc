"""Turns chats into features. Where a chat has no answer, the serving engine writes one."""

from collections.abc import Iterable, Iterator
from collections.abc import Sequence as Items
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tgi_eagle.core.deadline import NEVER, Deadline
from tgi_eagle.core.errors import RequestError
from tgi_eagle.core.tree import Tree
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.limits import Limits, default_cache_tokens
from tgi_eagle.engine.request import Request, SamplingParams
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.engine.states import hidden_states
from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.dataset.image_source import ImageSource
from tgi_eagle.inputs.dataset.rows import Row, Skips
from tgi_eagle.inputs.prompt import ImageItem
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.drafter import Committed, Drafter, SequenceData, TreeBudget
from tgi_eagle.train.features import Features
from tgi_eagle.train.settings import CaptureSettings

_BATCH = 40
_MOST_CACHE_TOKENS = 65_536
# Answers take these in turn, so the draft meets both greedy and sampled text. 0 is greedy.
_TEMPERATURES = (0.0, 0.7, 0.5, 0.9)
_UNRUN_TOKENS = 2  # of a finished answer, whose last step is not committed


class Task(NamedTuple):
    number: int  # seeds its answer, and names its file
    row: Row
    subject: str
    turn: int = 0  # picks its temperature


class StateRecorder:
    """A drafter that proposes nothing, and keeps the aux states that it is shown."""

    slot_bytes = 0

    def __init__(self, aux_layer_ids: tuple[int, ...]) -> None:
        self.aux_layer_ids = aux_layer_ids
        self._states: WeakKeyDictionary[SequenceData, list[Tensor]] = WeakKeyDictionary()

    def allocate(self, slots: int) -> None:
        pass

    def lookahead(self, nodes: int) -> int:
        return 0

    def extend(self, committed: Items[Committed]) -> None:
        for context, start, aux in committed:
            if start == 0:  # also when a sequence is recomputed
                self._states[context] = []
            self._states[context].append(aux)

    def propose(self, budgets: Items[TreeBudget]) -> list[Tree]:
        return [Tree(budget.sequence.tokens[-1]) for budget in budgets]

    def states(self, context: SequenceData) -> Tensor:
        """`[rows, aux layers * hidden_size]`, for all but a finished sequence's last step."""
        return torch.cat(self._states[context])


def private_engine(target: Target, drafter: Drafter | None = None) -> Engine:
    """Without a prefix cache, since a reused prefix would have no hidden states."""
    context, (free_bytes, _) = target.spec.max_positions, target.decoder.memory()
    tokens = default_cache_tokens(
        min(context, _MOST_CACHE_TOKENS), target.decoder.slot_bytes, free_bytes // 2
    )
    return Engine(target, drafter, Limits(tokens, context, prefix_caching=False))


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
        running: dict[Sequence, Task] = {}
        is_closed = False
        while True:
            while len(running) < _BATCH and not is_closed and (task := next(waiting, None)):
                try:
                    if self._target.input_processor.takes_images and task.row.lacks_its_image:
                        detail = "it has an <image> mark, but no `image` or `images`"
                        self._skips.note(task.row.location, "with a missing image", detail)
                    elif self._settings.keeps_answer(task.row):
                        yield task, self._given(task)
                    else:
                        running[self._admit(task)] = task
                except RequestError as error:
                    self._skips.note(task.row.location, "refused by the target", error)
                is_closed = deadline.has_passed
            if not running:
                return
            self._engine.step(running)
            is_late = deadline.has_passed
            is_late &= any(len(sequence.answer) > _UNRUN_TOKENS for sequence in running)
            for sequence in [each for each in running if each.finish_reason or is_late]:
                task = running.pop(sequence)
                if sequence.error:
                    self._skips.note(task.row.location, "refused by the target", sequence.error)
                elif len(sequence.answer) > _UNRUN_TOKENS:
                    yield task, self._written(task, sequence)
                elif not is_late:
                    self._skips.counts["with too short an answer"] += 1
            if is_late:
                return

    def _prepared(self, messages: list[Message[ImageSource]]) -> list[Message[ImageItem]]:
        def prepare(source: ImageSource) -> ImageItem:
            label = "an image" if isinstance(source.content, bytes) else str(source.content)
            return self._target.input_processor.prepare_image(source.read(), label)

        return [
            Message(m.role, [p if isinstance(p, str) else prepare(p) for p in m.parts])
            for m in messages
        ]

    def _admit(self, task: Task) -> Sequence:
        temperature = _TEMPERATURES[task.turn % len(_TEMPERATURES)]
        sampling = SamplingParams(seed=task.number, temperature=temperature or 1.0)
        prompt = self._target.input_processor.encode_chat(self._prepared(task.row.question))
        return self._engine.admit(Request(prompt, self._settings.max_new_tokens, sampling))

    def _written(self, task: Task, sequence: Sequence) -> Features:
        prompt, tokens = sequence.request.prompt, sequence.context.tokens[:-_UNRUN_TOKENS]
        answer = list(range(len(prompt.tokens), len(tokens)))
        features = Features.without_states(replace(prompt, tokens=tokens), answer, task.subject)
        if not self._settings.keep_states:
            return features
        self._engine.head.draft_extend([sequence.context])
        states = self._recorder.states(sequence.context)[: len(tokens)]
        width = self._target.spec.hidden_size
        return features.with_states(self._target, states[:, :-width], states[:, -width:])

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
            pairs = zip(start.tokens, text.tokens, strict=False)
            return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

        answers = [
            position
            for index, message in enumerate(messages)
            if index and message.role == "assistant"
            for position in range(max(1, tokens_in(index, True)), tokens_in(index + 1, False))
        ]
        if not answers:
            raise RequestError("the chat template leaves its answers out")
        features = Features.without_states(text, answers, task.subject)
        if not self._settings.keep_states:
            return features
        ((hidden, aux),) = hidden_states(target, [text], self._aux_layer_ids)
        return features.with_states(target, aux, hidden)
