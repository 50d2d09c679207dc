"""Offline inference: a model that runs in the calling process."""

import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from itertools import repeat
from os import PathLike
from typing import Literal, Unpack

import torch

from tgi_eagle.api.chats import Chat, read_chat, role_of
from tgi_eagle.api.client import USUAL_BATCH_SIZE, EngineClient
from tgi_eagle.api.options import Options, check_options
from tgi_eagle.api.outputs import Answer, Capture, Piece
from tgi_eagle.api.requests import RequestBuilder
from tgi_eagle.core.errors import RequestError, SetupError
from tgi_eagle.core.options import MAX_SPECULATE, ModelOptions, default_aux_layer_ids
from tgi_eagle.core.shipped import with_default_model
from tgi_eagle.engine.builder import load_engine
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.states import hidden_states
from tgi_eagle.inputs.prompt import Prompt
from tgi_eagle.inputs.video_files import MAX_FPS, is_rate

Location = str | PathLike[str]  # a folder or a Hub id


class Model:
    """A target and its draft, in this process. Get one from `load`, and use it from one thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._client = EngineClient(engine)
        self._requests = RequestBuilder(engine.target)

    def generate(self, chat: Chat, **options: Unpack[Options]) -> Answer:
        """Greedy at a temperature of 0. `speculate` changes the speed, and never the answer.

        A final turn of the assistant is continued, unless `continue_final_message` is false.
        """
        with closing(self.stream(chat, **options)) as pieces:
            return next(piece.answer for piece in pieces if piece.answer)

    def stream(self, chat: Chat, **options: Unpack[Options]) -> Generator[Piece, None, None]:
        """Yields `generate`'s text as it comes. Closing or dropping it ends the request."""
        request = self._requests.build(chat, check_options(options))
        self._engine.limits.check(request)  # now, and not at the first piece
        return self._client.stream(request)

    def generate_batch(
        self,
        chats: Iterable[Chat],
        *,
        per_chat: Sequence[Options] | None = None,
        **options: Unpack[Options],
    ) -> list[Answer]:
        """What `generate` gives for each chat, in order. Where that would raise, `error` is set.

        `per_chat` holds options for each chat, which override the shared ones.
        """
        _check_is_batch(chats)
        shared = check_options(options)
        if per_chat is None:
            self._engine.limits.check(self._requests.without_prompt(shared))
            pairs = zip(chats, repeat(shared))
        else:
            chats = list(chats)
            if len(per_chat) != len(chats) or not all(isinstance(o, Mapping) for o in per_chat):
                raise RequestError(f"`per_chat` must be a list of {len(chats)} dicts, one a chat")
            merged = [check_options(shared | own) for own in per_chat]
            pairs = zip(chats, merged, strict=True)
        return list(self._client.run_batch(pairs, lambda pair: self._requests.build(*pair)))

    @torch.no_grad()  # not `inference_mode`, whose tensors cannot be trained on
    def capture(
        self, chats: Sequence[Chat], boundaries: Sequence[int] | None = None
    ) -> list[Capture]:
        """Runs the chats in one pass. One that ends with an answer is not asked for another."""
        target = self._engine.target
        layers, context = len(target.spec.layers), target.spec.max_positions
        layer_ids = default_aux_layer_ids(layers) if boundaries is None else tuple(boundaries)
        if isinstance(chats, str):
            raise RequestError("`chats` must be a list of chats")
        if not all(0 <= layer_id <= layers for layer_id in layer_ids):
            raise RequestError(f"`boundaries` must be from 0 to {layers}, not {list(layer_ids)}")
        prompts = [self._prompt_to_capture(chat) for chat in chats]
        if any(len(prompt.tokens) > context for prompt in prompts):
            raise RequestError(f"a chat exceeds the model's context of {context} tokens")
        states = hidden_states(target, prompts, layer_ids) if prompts else []
        return [
            Capture(
                tokens=torch.tensor(prompt.tokens),
                positions=torch.tensor([prompt.rotary(row) for row in range(len(aux))]).T,
                boundaries=layer_ids,
                aux=aux.view(len(aux), len(layer_ids), target.spec.hidden_size),
                logits=target.decoder.logits(hidden),
            )
            for prompt, (hidden, aux) in zip(prompts, states, strict=True)
        ]

    def _prompt_to_capture(self, chat: Chat) -> Prompt:
        messages = read_chat(chat)
        return self._engine.target.input_processor.encode_chat(
            messages, open_answer=messages[-1].role != "assistant"
        )


def load(
    model_id: Location | None = None,
    *,
    draft: Location | None = None,
    speculate: int | Literal["auto"] = "auto",
    draft_override: str | Sequence[str] = (),
    revision: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    backend: str | None = None,
    max_image_edge: int | None = None,
    video_fps: float | None = None,
    video_max_frames: int | None = None,
    lora_adapters: Location | Sequence[Location] | Mapping[str, Location] = (),
    max_batch_total_tokens: int | None = None,
    max_batch_size: int | None = None,
    cuda_graphs: Sequence[int] | None = None,
) -> Model:
    """The arguments are the flags of the same names, and have their defaults."""
    if speculate != "auto" and speculate not in range(MAX_SPECULATE + 1):
        raise SetupError(f"`speculate` must be auto or 0 to {MAX_SPECULATE}, not {speculate!r}")
    options = ModelOptions(
        model_id="" if model_id is None else str(model_id),
        revision=revision,
        dtype=dtype,
        quantize=quantize,
        backend=backend,
        max_image_edge=max_image_edge,
        video_fps=_checked_rate(video_fps),
        video_max_frames=_checked_size("video_max_frames", video_max_frames),
        draft=None if draft is None else str(draft),
        speculate=None if speculate == "auto" else speculate,
        draft_override=[draft_override] if isinstance(draft_override, str) else draft_override,
        lora_adapters=_adapters_flag(lora_adapters or ()),
        max_batch_total_tokens=_checked_size("max_batch_total_tokens", max_batch_total_tokens),
        max_batch_size=_checked_size("max_batch_size", max_batch_size),
        max_concurrent_requests=USUAL_BATCH_SIZE,
        cuda_graphs=_checked_graph_sizes(cuda_graphs),
    )
    return Model(load_engine(with_default_model(options)))


def _adapters_flag(adapters: Location | Sequence[Location] | Mapping[str, Location]) -> str:
    if isinstance(adapters, str | PathLike):
        return os.fspath(adapters)
    if isinstance(adapters, Mapping):
        return ",".join(f"{name}={location}" for name, location in adapters.items())
    return ",".join(map(str, adapters))


def _checked_size(name: str, size: int | None) -> int | None:
    if size is not None and not (isinstance(size, int) and size > 0):
        raise SetupError(f"`{name}` must be a whole number above 0, not {size!r}")
    return size


def _checked_rate(fps: float | None) -> float | None:
    if fps is not None and not is_rate(fps):
        raise SetupError(f"`video_fps` must be above 0 and at most {MAX_FPS:g}, not {fps!r}")
    return fps and float(fps)


def _checked_graph_sizes(sizes: Sequence[int] | None) -> Sequence[int] | None:
    is_list = isinstance(sizes, Sequence) and all(isinstance(n, int) and n >= 0 for n in sizes)
    if sizes is not None and not is_list:
        raise SetupError(f"`cuda_graphs` must be a list of batch sizes, not {sizes!r}")
    return sizes


def _check_is_batch(chats: object) -> None:
    if isinstance(chats, str | bytes | Mapping) or not isinstance(chats, Iterable):
        raise RequestError(f"`chats` must be a list of chats, not {type(chats).__name__}")
    if isinstance(chats, Sequence) and any(role_of(chat) not in (None, "user") for chat in chats):
        raise RequestError("`chats` holds the messages of one chat; put that chat in a list")
