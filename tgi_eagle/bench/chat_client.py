"""Streams answers from an OpenAI-style server, and notes when each chunk arrives."""

import base64
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from io import BytesIO
from typing import Any, NamedTuple

import httpx
from PIL import Image
from pydantic import BaseModel, ValidationError

from tgi_eagle.bench.results import BenchRequest, Timed
from tgi_eagle.core.errors import SetupError, one_line
from tgi_eagle.inputs.video import Video

_QUOTED_CHARACTERS = 300


class StatusError(SetupError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _Delta(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(BaseModel):
    delta: _Delta = _Delta()
    finish_reason: str | None = None


class _PromptDetails(BaseModel):
    cached_tokens: int | None = None


class _Usage(BaseModel):
    completion_tokens: int
    prompt_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Speculation(BaseModel):
    steps: int = 0
    accepted: int = 0


class _Event(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    speculation: _Speculation | None = None
    error: Any = None


class Chunk(NamedTuple):
    arrived: float
    event: _Event

    @property
    def text(self) -> str:
        deltas = [choice.delta for choice in self.event.choices or []]
        return "".join(d.content or d.reasoning_content or d.reasoning or "" for d in deltas)

    @property
    def is_final(self) -> bool:
        return any(choice.finish_reason for choice in self.event.choices or [])


def http_client(base_url: str, api_key: str = "") -> httpx.AsyncClient:
    """Every request has a connection of its own, and none goes through a proxy."""
    return httpx.AsyncClient(
        base_url=base_url,
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        timeout=httpx.Timeout(None, connect=10),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        trust_env=False,
    )


@dataclass(frozen=True)
class ChatClient:
    name: str
    http: httpx.AsyncClient  # its base URL ends in /v1
    fields: dict[str, Any] = field(default_factory=dict)  # added to every body

    async def ask(self, request: BenchRequest) -> Timed:
        stream = self.stream(request)
        asked = time.monotonic()
        chunks = [chunk async for chunk in stream]
        written = [chunk for chunk in chunks if chunk.text or chunk.is_final]
        usages = [chunk.event.usage for chunk in chunks if chunk.event.usage]
        if not any(chunk.is_final for chunk in chunks):
            raise SetupError(self._problem(request, "ended its stream before the answer's end"))
        if not usages:
            problem = "reports no usage, so its tokens cannot be counted"
            raise SetupError(self._problem(request, problem, "it must honour include_usage"))
        usage = usages[-1]
        counts = next((c.event.speculation for c in chunks if c.event.speculation), _Speculation())
        return Timed(
            text="".join(chunk.text for chunk in written),
            tokens=usage.completion_tokens,
            asked=asked,
            first=written[0].arrived,
            last=written[-1].arrived,
            steps=counts.steps,
            accepted=counts.accepted,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=(usage.prompt_tokens_details or _PromptDetails()).cached_tokens,
        )

    async def fill_caches(self, requests: Sequence[BenchRequest]) -> None:
        """Has the server read each prompt once."""
        for request in requests:
            await self.ask(request._replace(max_new_tokens=1))

    def stream(self, request: BenchRequest) -> AsyncGenerator[Chunk]:
        """The body is made at once, and sent when the first chunk is awaited."""
        body = {
            "messages": [
                {"role": m.role, "content": [*map(_part, m.parts)]} for m in request.messages
            ],
            "max_tokens": request.max_new_tokens,
            "temperature": request.temperature,
            "seed": request.seed,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self.fields,
        }
        if request.ignore_eos:
            body["ignore_eos"] = True
        return self._chunks(request, self.http.build_request("POST", "chat/completions", json=body))

    async def _chunks(self, request: BenchRequest, post: httpx.Request) -> AsyncGenerator[Chunk]:
        try:
            async with aclosing(await self.http.send(post, stream=True)) as response:
                await self._check(request, response)
                async for arrived, data in _data_lines(response):
                    yield Chunk(arrived, self._event(request, data))
        except httpx.HTTPError as error:
            problem = f"does not answer at {post.url}"
            raise SetupError(self._problem(request, problem, one_line(error))) from error

    async def _check(self, request: BenchRequest, response: httpx.Response) -> None:
        if not response.is_success:
            await response.aread()
            problem = f"answers HTTP {response.status_code} at {response.url}"
            raise StatusError(self._problem(request, problem, response.text), response.status_code)
        kind = response.headers.get("content-type", "no content type")
        if not kind.startswith("text/event-stream"):
            raise SetupError(self._problem(request, "does not stream", f"it sent {kind}"))

    def _event(self, request: BenchRequest, data: bytes) -> _Event:
        try:
            event = _Event.model_validate_json(data)
        except ValidationError:
            problem = "streams something other than chat chunks"
        else:
            if not event.error:
                return event
            problem = "failed"
        raise SetupError(self._problem(request, problem, data.decode(errors="replace")))

    def _problem(self, request: BenchRequest, problem: str, detail: str = "") -> str:
        if key := self.http.headers.get("Authorization", "").removeprefix("Bearer "):
            detail = detail.replace(key, "[the key]")  # some servers quote a key that they refuse
        message = f"{request.location}: {self.name} {problem}"
        return f"{message}: {detail[:_QUOTED_CHARACTERS]}" if detail else message


async def _data_lines(response: httpx.Response) -> AsyncIterator[tuple[float, bytes]]:
    # Not `aiter_lines`, which also splits at characters that JSON leaves unescaped, such as U+2028.
    unfinished = b""
    async for received in response.aiter_bytes():
        arrived = time.monotonic()
        *lines, unfinished = (unfinished + received).split(b"\n")
        for line in lines:
            name, _, data = line.partition(b":")
            if name == b"data" and data.strip() not in (b"", b"[DONE]"):
                yield arrived, data.strip()


def media_type(picture: bytes) -> str:
    if picture.startswith(b"\xff\xd8\xff"):  # Pillow gives some cameras' JPEGs another type
        return "image/jpeg"
    with suppress(OSError, Image.DecompressionBombError), Image.open(BytesIO(picture)) as opened:
        return f"image/{opened.format}".lower()
    return "image/unknown"  # the server may know it, or else says what is wrong with it


def _part(part: str | bytes | Video) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Video):  # servers go by the content, except to know a list of frames
        content = part.content
        kind, files = ("mp4", (content,)) if isinstance(content, bytes) else ("jpeg", content)
        url = f"data:video/{kind};base64,{b','.join(map(base64.b64encode, files)).decode()}"
        return {"type": "video_url", "video_url": {"url": url}}
    url = f"data:{media_type(part)};base64,{base64.b64encode(part).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
