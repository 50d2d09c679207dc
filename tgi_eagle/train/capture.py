"""Has the target answer requests through the serving engine, and keeps its hidden states."""

from collections.abc import Iterable, Iterator
from collections.abc import Sequence as Items
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tgi_eagle.core.errors import RequestError, SetupError
from tgi_eagle.core.tree import Tree
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.limits import Limits, default_cache_tokens
from tgi_eagle.engine.request import Request, SamplingOptions
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.shims.prompt import PromptImage
from tgi_eagle.shims.target import Target
from tgi_eagle.speculate.drafter import Committed, Context, TreeBudget
from tgi_eagle.train.data import ImageSource, Row
from tgi_eagle.train.features import Features

_BATCH = 40
# Requests take these in turn, so the draft meets both greedy and sampled text. 0 is greedy.
_TEMPERATURES = (0.0, 0.7, 0.5, 0.9)


class StateRecorder:
    """A drafter that proposes nothing, and keeps the aux states that it is shown."""

    slot_bytes = 0

    def __init__(self, boundaries: tuple[int, ...]) -> None:
        self.boundaries = boundaries
        self._states: WeakKeyDictionary[Context, list[Tensor]] = WeakKeyDictionary()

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
        return [Tree(budget.context.tokens[-1]) for budget in budgets]

    def states(self, context: Context) -> Tensor | None:
        """`[rows, boundaries * hidden_size]`, for all but a finished sequence's last step."""
        return torch.cat(self._states[context]) if context in self._states else None


class Capturer:
    def __init__(self, target: Target, boundaries: tuple[int, ...], max_new_tokens: int) -> None:
        spec = target.spec
        self._target = target
        self._max_new_tokens = max_new_tokens
        self._recorder = StateRecorder((*boundaries, len(spec.layers)))
        cache_tokens = default_cache_tokens(spec.max_positions, spec.cache_shape.slot_bytes)
        # A reused prefix would have no hidden states.
        limits = Limits(cache_tokens, spec.max_positions, prefix_caching=False)
        self._engine = Engine(target, self._recorder, limits)

    def answer(self, rows: Iterable[tuple[int, Row]]) -> Iterator[tuple[int, Features]]:
        """Yields each numbered row's features as its answer ends. The number seeds the answer."""
        waiting = iter(rows)
        running: dict[Sequence, tuple[int, Row]] = {}
        while True:
            while len(running) < _BATCH and (item := next(waiting, None)):
                running[self._admit(*item)] = item
            if not running:
                return
            self._engine.step(running)
            for sequence in [sequence for sequence in running if sequence.finish_reason]:
                number, row = running.pop(sequence)
                if sequence.error:
                    raise SetupError(f"{row.location}: {sequence.error}")
                yield number, self.features(sequence)

    def features(self, sequence: Sequence) -> Features:
        context, prompt = sequence.context, sequence.request.prompt
        hidden_size = self._target.spec.hidden_size
        states = self._recorder.states(context)
        if states is None:
            states = torch.empty(0, len(self._recorder.boundaries) * hidden_size)
        aux, last = states[:, :-hidden_size], states[len(prompt.tokens) :, -hidden_size:]
        final = self._target.backend.rms_norm(last.contiguous(), self._target.head.norm)
        images = [placed.image.features() for placed in prompt.images]
        positions = [prompt.rotary(position) for position in range(len(states))]
        return Features(
            tokens=torch.tensor(context.tokens[: len(states)], dtype=torch.int64),
            rotary_positions=torch.tensor(positions, dtype=torch.int64).view(-1, 3).T,
            aux=aux.bfloat16(),
            final=final.bfloat16(),
            image_positions=torch.tensor(
                [i for placed in prompt.images for i in placed.positions], dtype=torch.int64
            ),
            image_embeddings=torch.cat([torch.empty(0, hidden_size), *images]).bfloat16(),
        )

    def _read_image(self, source: ImageSource) -> PromptImage:
        label = "an image" if isinstance(source.content, bytes) else str(source.content)
        return self._target.prompter.prepare_image(source.read(), label)

    def _admit(self, number: int, row: Row) -> Sequence:
        prompter = self._target.prompter
        temperature = _TEMPERATURES[number % len(_TEMPERATURES)]
        sampling = SamplingOptions(seed=number, temperature=temperature or 1.0)
        try:
            parts = prompter.template.render(row.messages)
            prepared = [p if isinstance(p, str) else self._read_image(p) for p in parts]
            prompt = prompter.encode(prepared, add_special_tokens=False)
            return self._engine.admit(Request(prompt, self._max_new_tokens, sampling))
        except RequestError as error:
            raise SetupError(f"{row.location}: {error}") from error
