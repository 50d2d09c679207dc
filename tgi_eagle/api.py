"""The public Python API. Every other module is internal."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, inference_mode, tensor

from tgi_eagle.core.errors import RequestError, SetupError
from tgi_eagle.core.files import read_file
from tgi_eagle.core.options import MAX_SPECULATE, ModelOptions, default_aux_layer_ids
from tgi_eagle.core.shipped import with_default_model
from tgi_eagle.engine.builder import load_engine
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.request import Request, SamplingParams
from tgi_eagle.engine.states import hidden_states
from tgi_eagle.inputs import chat
from tgi_eagle.inputs.prompt import Prompt

__all__ = ["Answer", "Capture", "Chat", "Model", "RequestError", "SetupError", "Turn", "load"]

Part = str | bytes | Path  # text, an image file's content, or its path


@dataclass(frozen=True)
class Turn:
    role: Literal["system", "user", "assistant"]
    content: Part | Sequence[Part]

    def __post_init__(self) -> None:
        if self.role not in ("system", "user", "assistant"):
            raise RequestError(f"`role` must be system, user or assistant, not {self.role!r}")


Chat = Part | Turn | Sequence[Part] | Sequence[Turn]  # parts stand for one turn of the user


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: list[int]
    logprobs: list[float]
    finish_reason: str  # length, eos_token or stop_sequence
    tokens_per_step: float


@dataclass(frozen=True)
class Capture:
    tokens: Tensor  # [rows]
    positions: Tensor  # [3, rows], rotary: time, height and width
    boundaries: tuple[int, ...]  # boundary b is the residual stream that enters layer b
    aux: Tensor  # [rows, aux layers, hidden_size]
    logits: Tensor  # [rows, vocab_size], for the token after each row


class Model:
    """A target and its draft, in this process. Get one from `load`, and use it from one thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def generate(
        self,
        chat: Chat,
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        speculate: int | None = None,
        continue_final_message: bool | None = None,
    ) -> Answer:
        """Greedy at a temperature of 0. `speculate` changes the speed, and never the answer.

        A final turn of the assistant is continued, unless `continue_final_message` is false.
        """
        turns = _turns(chat)
        if continue_final_message is None:
            continue_final_message = turns[-1].role == "assistant"
        seed = secrets.randbits(64) if seed is None else seed
        sampling = SamplingParams(True, seed, temperature or 1.0, top_p=top_p)
        request = Request(
            self._prompt(turns, open_answer=True, continue_final_message=continue_final_message),
            max_new_tokens,
            sampling if temperature else SamplingParams(),
            stop_sequences=(stop,) if isinstance(stop, str) else tuple(stop),
            speculate=speculate,
        )
        (completion,) = self._engine.generate([request])
        if completion.error:
            raise RequestError(completion.error)
        return Answer(
            completion.text,
            [token.id for token in completion.tokens],
            [token.logprob for token in completion.tokens],
            completion.finish_reason.value,
            1 + completion.stats.accepted / max(1, completion.stats.steps),
        )

    @inference_mode()
    def capture(
        self, chats: Sequence[Chat], boundaries: Sequence[int] | None = None
    ) -> list[Capture]:
        """Runs the chats in one pass. One that ends with an answer is not asked for another."""
        target = self._engine.target
        layers, context = len(target.spec.layers), target.spec.max_positions
        taps = default_aux_layer_ids(layers) if boundaries is None else tuple(boundaries)
        if isinstance(chats, str):
            raise RequestError("`chats` must be a list of chats")
        if not all(0 <= boundary <= layers for boundary in taps):
            raise RequestError(f"`boundaries` must be from 0 to {layers}, not {list(taps)}")
        texts = [self._prompt(turns, turns[-1].role != "assistant") for turns in map(_turns, chats)]
        if any(len(text.tokens) > context for text in texts):
            raise RequestError(f"a chat exceeds the model's context of {context} tokens")
        states = hidden_states(target, texts, taps) if texts else []
        return [
            Capture(
                tensor(text.tokens),
                tensor([text.rotary(position) for position in range(len(text.tokens))]).T,
                taps,
                aux.view(len(aux), len(taps), target.spec.hidden_size),
                target.decoder.logits(hidden),
            )
            for text, (hidden, aux) in zip(texts, states, strict=True)
        ]

    def _prompt(
        self, turns: list[Turn], open_answer: bool, continue_final_message: bool = False
    ) -> Prompt:
        messages = [chat.Message(turn.role, _parts(turn.content)) for turn in turns]
        return self._engine.target.input_processor.encode_chat(
            messages, open_answer, continue_final_message
        )


def load(
    model_id: str | PathLike[str] | None = None,
    *,
    draft: str | PathLike[str] | None = None,
    speculate: int | Literal["auto"] = "auto",
    draft_override: str | Sequence[str] = (),
    revision: str | None = None,
    dtype: str | None = None,
    backend: str | None = None,
    max_image_edge: int | None = None,
) -> Model:
    """The arguments are the flags of the same names, and have their defaults."""
    if speculate != "auto" and speculate not in range(MAX_SPECULATE + 1):
        raise SetupError(f"`speculate` must be auto or 0 to {MAX_SPECULATE}, not {speculate!r}")
    options = ModelOptions(
        model_id="" if model_id is None else str(model_id),
        revision=revision,
        dtype=dtype,
        backend=backend,
        max_image_edge=max_image_edge,
        draft=None if draft is None else str(draft),
        speculate=None if speculate == "auto" else speculate,
        draft_override=[draft_override] if isinstance(draft_override, str) else draft_override,
    )
    return Model(load_engine(with_default_model(options)))


def _turns(given: Chat) -> list[Turn]:
    items = _listed(given)
    if items and all(isinstance(item, Turn) for item in items):
        return items
    return [Turn("user", items)]


def _parts(content: Part | Sequence[Part]) -> list[str | bytes]:
    parts = _listed(content)
    if odd := [part for part in parts if not isinstance(part, Part)]:
        raise RequestError(f"a part must be text, bytes or a Path, not {type(odd[0]).__name__}")
    return [read_file(part) if isinstance(part, Path) else part for part in parts]


def _listed(given: object) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]
