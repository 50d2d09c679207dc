"""OpenAI's chat route, with OpenAI's meanings."""

import time
import uuid
from dataclasses import asdict
from itertools import count
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BeforeValidator, Field, model_validator

from router_adapter.batcher import Batcher
from router_adapter.errors import RouterError
from router_adapter.jobs import ChatMessage, Ending, Job, Token, Update
from router_adapter.routes import bodies
from router_adapter.routes.replies import EventStream, Json, whole_answer
from router_adapter.routes.stops import StopFilter


class TextPart(bodies.Body):
    type: Literal["text"]
    text: str


class ImageUrl(bodies.Body):
    url: str
    detail: Literal["auto"] = "auto"


class ImagePart(bodies.Body):
    type: Literal["image_url"]
    image_url: ImageUrl


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_list(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


class Message(bodies.Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[Annotated[TextPart | ImagePart, Field(discriminator="type")]],
        Field(min_length=1),
        BeforeValidator(_as_parts),
    ]


class StreamOptions(bodies.Body):
    include_usage: bool = False


class ChatBody(bodies.Body):
    messages: list[Message] = Field(min_length=1)
    model: str = ""  # as in TGI, any name means the one model
    max_tokens: bodies.Count | None = None
    max_completion_tokens: bodies.Count | None = None
    stop: Annotated[bodies.StopSequences, BeforeValidator(_as_list)] = Field(default_factory=list)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: float = Field(1.0, ge=0)
    top_p: bodies.Share = 1.0
    frequency_penalty: bodies.Penalty = 0.0
    presence_penalty: bodies.Penalty = 0.0
    logprobs: bool = False
    top_logprobs: bodies.TopTokens = 0
    n: Literal[1] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    speculate: bodies.Speculate | None = None

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs`")
        if self.stream_options and not self.stream:
            raise ValueError("`stream_options` needs `stream`")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("`max_tokens` and `max_completion_tokens` disagree")
        return self


def routes(batcher: Batcher, model_id: str) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = await bodies.read_body(request, ChatBody)
        reply, updates = _Reply(body, model_id), batcher.generate(_job(body))
        if body.stream:
            return await EventStream.open(updates, reply.chunks, _error_event, "data: [DONE]\n\n")
        return JSONResponse(reply.whole(*await whole_answer(request, updates)))

    return router


def _job(body: ChatBody) -> Job:
    numbers = count(1)
    messages = [
        ChatMessage(
            "system" if message.role == "developer" else message.role,
            [
                part.text
                if isinstance(part, TextPart)
                else bodies.read_image(part.image_url.url, next(numbers))
                for part in message.content
            ],
        )
        for message in body.messages
    ]
    samples = body.temperature > 0
    return Job(
        messages=messages,
        max_new_tokens=body.max_completion_tokens or body.max_tokens,
        stop=body.stop,
        do_sample=samples,
        seed=None if body.seed is None else body.seed % 2**64,
        temperature=body.temperature if samples else 1.0,
        top_p=body.top_p if samples else 1.0,  # the likeliest token is in every nucleus
        answer_count_penalty=body.frequency_penalty,
        answer_presence_penalty=body.presence_penalty,
        top_n_tokens=body.top_logprobs,
        speculate=body.speculate,
    )


class _Reply:
    def __init__(self, body: ChatBody, model_id: str) -> None:
        self._body = body
        self._header = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_id,
        }
        self._stops = StopFilter(body.stop)
        self._role = {"role": "assistant"}  # a stream names it once

    def whole(self, tokens: list[Token], ending: Ending) -> Json:
        return {
            **self._header,
            "object": "chat.completion",
            "choices": [self._choice("message", Update(tokens, ending))],
            "usage": _usage(ending),
            "speculation": asdict(ending.speculation),
        }

    def chunks(self, update: Update) -> list[Json]:
        header = {**self._header, "object": "chat.completion.chunk"}
        chunks: list[Json] = [{**header, "choices": [self._choice("delta", update)]}]
        if ending := update.ending:
            chunks[0]["speculation"] = asdict(ending.speculation)
            if self._body.stream_options and self._body.stream_options.include_usage:
                chunks.append({**header, "choices": [], "usage": _usage(ending)})
        return chunks

    def _choice(self, key: str, update: Update) -> Json:
        tokens, ending = [token for token in update.tokens if not token.special], update.ending
        text = "".join(token.text for token in tokens) + (ending.unsent if ending else "")
        text = self._stops.push(text, last=bool(ending))
        role, self._role = self._role, {}
        logprobs = [{**_logprob(t), "top_logprobs": [*map(_logprob, t.top)]} for t in tokens]
        return {
            "index": 0,
            key: {**role, "content": text},
            "logprobs": {"content": logprobs} if self._body.logprobs else None,
            "finish_reason": ending and ("length" if ending.reason == "length" else "stop"),
        }


def _logprob(token: Token) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}


def _usage(ending: Ending) -> Json:
    return {
        "prompt_tokens": ending.prompt_tokens,
        "completion_tokens": ending.generated_tokens,
        "total_tokens": ending.prompt_tokens + ending.generated_tokens,
    }


def _error_event(error: RouterError) -> Json:
    return {"error": {"message": str(error), "http_status_code": error.status}}
