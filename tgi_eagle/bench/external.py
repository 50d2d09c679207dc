"""An external contender: a running OpenAI-style server, whose caches we cannot empty."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from io import BytesIO
from secrets import token_hex
from typing import Any

import httpx
from PIL import Image

from tgi_eagle.bench.chat_client import ChatClient, StatusError, http_client, media_type
from tgi_eagle.bench.results import BenchRequest, Result
from tgi_eagle.bench.server_address import ServerAddress
from tgi_eagle.bench.settings import BenchSettings
from tgi_eagle.core.errors import SetupError
from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.video import Video

_CHECK_SECONDS = 300
_NOISE_EDGE = 256
# Other servers have other defaults. vLLM and llama-server each have their name for the penalty.
_NO_PENALTY = {"repetition_penalty": 1.0, "repeat_penalty": 1.0}
_WHOLE_VOCABULARY = {"top_k": -1, "top_p": 1.0, "min_p": 0.0}


@dataclass(frozen=True)
class ExternalContender:
    name: str
    url: str
    model: str
    client: ChatClient
    refused_fields: list[str]

    async def measure(self, requests: Sequence[BenchRequest], result: Result, cached: bool) -> None:
        if cached:
            await self.client.fill_caches(requests)
        else:
            requests = await self.uncached(requests)
        result.groups.append(await asyncio.gather(*map(self.client.ask, requests)))

    async def uncached(self, requests: Sequence[BenchRequest]) -> Sequence[BenchRequest]:
        """The same pixels in files that it has not seen, which a cache of files' hashes misses."""
        salt = token_hex(8).encode()

        def salted(part: str | bytes | Video) -> str | bytes | Video:
            if isinstance(part, bytes) and media_type(part) in ("image/jpeg", "image/png"):
                return part + salt  # decoders stop at these formats' end markers
            return part

        return [
            request._replace(
                messages=[Message(m.role, [*map(salted, m.parts)]) for m in request.messages]
            )
            for request in requests
        ]


def made_up_request(like: BenchRequest, has_picture: bool) -> BenchRequest:
    """One to warm up on, which leaves nothing of a measured request in the caches."""
    parts: list[str | bytes | Video] = [f"{token_hex(4)}: what might this be?"]
    if has_picture:
        noise = Image.frombytes("L", (_NOISE_EDGE, _NOISE_EDGE), os.urandom(_NOISE_EDGE**2))
        noise.convert("RGB").save(file := BytesIO(), "PNG")
        parts.insert(0, file.getvalue())
    return like._replace(location="a trial request", messages=[Message("user", parts)])


@asynccontextmanager
async def connect(
    address: ServerAddress, model_id: str, settings: BenchSettings, requests: list[BenchRequest]
) -> AsyncIterator[ExternalContender]:
    """Fails unless the server streams an answer to a request of the kind that will be measured."""
    wanted = {"cache_prompt": settings.cached, **_NO_PENALTY}
    if settings.temperature:
        wanted |= _WHOLE_VOCABULARY
    short = requests[0]._replace(max_new_tokens=2)
    async with http_client(address.url, address.api_key()) as http:
        try:
            async with asyncio.timeout(_CHECK_SECONDS):
                model = await _model_name(http, model_id)
                client = ChatClient(address.name, http, {"model": model})
                await client.ask(made_up_request(short, any(r.has_picture for r in requests)))
                text = made_up_request(short, has_picture=False)
                taken = {k: v for k, v in wanted.items() if await _takes(client, {k: v}, text)}
        except TimeoutError:
            raise SetupError(f"{address.name} gave no answer in {_CHECK_SECONDS} s") from None
        except StatusError as error:
            if error.status in (401, 403):
                raise SetupError(f"{error}. Put its key in {address.key_variable}") from error
            raise
        client = replace(client, fields=client.fields | taken)
        refused = [name for name in wanted if name not in taken]
        yield ExternalContender(address.name, address.url, model, client, refused)


async def _model_name(http: httpx.AsyncClient, model_id: str) -> str:
    """Ours if the server lists it or lists nothing, and otherwise its first."""
    try:
        response = await http.get("models")
        names = [str(model["id"]) for model in response.raise_for_status().json()["data"]]
    except (httpx.HTTPError, ValueError, LookupError, TypeError):
        return model_id  # if the server is at fault, the trial request says how
    return names[0] if names and model_id not in names else model_id


async def _takes(client: ChatClient, fields: dict[str, Any], request: BenchRequest) -> bool:
    try:
        await replace(client, fields=client.fields | fields).ask(request)
    except StatusError as error:
        if error.status in (400, 422):
            return False
        raise
    return True
