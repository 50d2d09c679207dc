"""TGI's routes."""

import re
from dataclasses import asdict
from itertools import count
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field, PositiveFloat

from router_adapter.batcher import Batcher
from router_adapter.errors import InvalidRequestError, RouterError
from router_adapter.jobs import Ending, Job, Part, Token, Update
from router_adapter.routes import bodies
from router_adapter.routes.replies import EventStream, Json, whole_answer

_IMAGE = re.compile(r"!\[\]\(([^()]*)\)")


class Parameters(bodies.Body):
    max_new_tokens: bodies.Count | None = None
    stop: bodies.StopSequences = Field(default_factory=list)
    truncate: bodies.Count | None = None
    do_sample: bool = False
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    temperature: PositiveFloat = 1.0
    top_k: bodies.Count | None = None
    top_p: bodies.Share = 1.0
    typical_p: bodies.Share = 1.0
    repetition_penalty: PositiveFloat = 1.0
    frequency_penalty: bodies.Penalty = 0.0
    top_n_tokens: bodies.TopTokens = 0
    speculate: bodies.Speculate | None = None
    details: bool = False
    return_full_text: bool = False
    # Clients send these even when they are off, which is the only way that we support them.
    best_of: Literal[1] = 1
    watermark: Literal[False] = False
    decoder_input_details: Literal[False] = False


class GenerateBody(bodies.Body):
    inputs: str
    parameters: Parameters = Parameters(do_sample=True)  # as in TGI
    stream: bool = False  # TGI's clients send it to both routes


def routes(batcher: Batcher, takes_images: bool) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    async def health() -> Response:
        await batcher.shard.health()
        return Response()

    @router.post("/generate")
    async def generate(request: Request) -> Response:
        body = await bodies.read_body(request, GenerateBody)
        if body.stream:
            raise InvalidRequestError("`stream` is not supported here; use /generate_stream")
        tokens, ending = await whole_answer(request, batcher.generate(_job(body, takes_images)))
        reply: Json = {"generated_text": _text(body, ending)}
        if body.parameters.details:
            reply["details"] = {**_details(ending), "prefill": [], "tokens": [*map(_token, tokens)]}
            if body.parameters.top_n_tokens:
                reply["details"]["top_tokens"] = [[*map(_token, token.top)] for token in tokens]
        return JSONResponse(reply)

    @router.post("/generate_stream")
    async def generate_stream(request: Request) -> Response:
        body = await bodies.read_body(request, GenerateBody)
        indices = count(1)

        def events_of(update: Update) -> list[Json]:
            events: list[Json] = [
                {"index": next(indices), "token": _token(token)}
                | ({"top_tokens": [*map(_token, token.top)]} if token.top else {})
                | {"generated_text": None, "details": None}
                for token in update.tokens
            ]
            if ending := update.ending:
                events[-1]["generated_text"] = _text(body, ending)
                if body.parameters.details:
                    events[-1]["details"] = {
                        **_details(ending),
                        "input_length": ending.prompt_tokens,
                    }
            return events

        updates = batcher.generate(_job(body, takes_images))
        return await EventStream.open(updates, events_of, error_body)

    return router


def error_body(error: RouterError) -> Json:
    return {"error": str(error), "error_type": error.error_type}


def _job(body: GenerateBody, takes_images: bool) -> Job:
    pieces = _IMAGE.split(body.inputs) if takes_images else [body.inputs]
    prompt: list[Part] = [
        bodies.read_image(piece, index // 2 + 1) if index % 2 else piece
        for index, piece in enumerate(pieces)
    ]
    given = body.parameters
    return Job(
        prompt=prompt,
        max_new_tokens=given.max_new_tokens,
        stop=given.stop,
        truncate=given.truncate,
        do_sample=given.do_sample,
        seed=given.seed,
        temperature=given.temperature,
        top_k=given.top_k or 0,
        top_p=given.top_p,
        typical_p=given.typical_p,
        repetition_penalty=given.repetition_penalty,
        frequency_penalty=given.frequency_penalty,
        top_n_tokens=given.top_n_tokens,
        speculate=given.speculate,
    )


def _text(body: GenerateBody, ending: Ending) -> str:
    return body.inputs + ending.text if body.parameters.return_full_text else ending.text


def _details(ending: Ending) -> Json:
    return {
        "finish_reason": ending.reason,
        "generated_tokens": ending.generated_tokens,
        "seed": ending.seed,
        "speculation": asdict(ending.speculation),
    }


def _token(token: Token) -> Json:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
