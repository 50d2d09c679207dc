"""TGI's generation routes."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from itertools import count
from typing import Annotated, Self

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from pydantic import Field, PositiveFloat, model_validator

from router_adapter.errors import InvalidRequestError, RouterError
from router_adapter.jobs import Answer, Ending, ImageUrl, Job, Token, Update
from router_adapter.routes import bodies
from router_adapter.routes.bodies import Json
from router_adapter.routes.endpoints import post
from router_adapter.routes.formats import OutputFormat
from router_adapter.routes.headers import compute_headers, timing_headers
from router_adapter.routes.streams import Dialect, EventStream
from router_adapter.service import Service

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
    watermark: bool = False
    grammar: OutputFormat | None = None
    best_of: bodies.Count = 1
    speculate: bodies.CountOrZero | None = None
    adapter_id: str | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: bodies.CountOrZero = 0
    return_full_text: bool = False

    @model_validator(mode="after")
    def _check_best_of(self) -> Self:
        shaping = (self.temperature, self.top_k, self.top_p, self.typical_p)
        if self.best_of > 1 and not self.do_sample and shaping == (1, None, 1, 1):
            raise ValueError("`best_of` above 1 needs sampling")
        return self


class GenerateBody(bodies.Body):
    inputs: str
    parameters: Parameters = Parameters(do_sample=True)  # as in TGI
    stream: bool = False  # TGI's clients send it to every route


def routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["TGI"])

    @post(router, service, "/", GenerateBody)
    async def generate_or_stream(body: GenerateBody) -> Response:
        """An answer in a list of one, or a stream"""
        if body.stream:
            return await _stream(service, body)
        reply, headers = await _whole(service, body)
        return JSONResponse([reply], headers=headers)

    @post(router, service, "/generate", GenerateBody)
    async def generate(body: GenerateBody) -> Response:
        """An answer"""
        if body.stream:
            raise InvalidRequestError("`stream` is not supported here; use /generate_stream")
        reply, headers = await _whole(service, body)
        return JSONResponse(reply, headers=headers)

    @post(router, service, "/generate_stream", GenerateBody)
    async def generate_stream(body: GenerateBody) -> Response:
        """An answer, as one server-sent event a token"""
        return await _stream(service, body)

    @post(router, service, "/tokenize", GenerateBody)
    async def tokenize(body: GenerateBody) -> Response:
        """The tokens of a prompt"""
        tokens = await service.tokenize(_job(service, body))
        text = body.inputs.encode()
        return JSONResponse(
            [
                {"id": i, "text": text[start:stop].decode(), "start": start, "stop": stop}
                for i, start, stop in zip(tokens.ids, tokens.starts, tokens.stops, strict=True)
            ]
        )

    return router


async def _whole(service: Service, body: GenerateBody) -> tuple[Json, dict[str, str]]:
    answers = await service.answers(_job(service, body))
    best, *others = sorted(answers, key=lambda answer: -answer.mean_logprob)
    reply: Json = {"generated_text": _text(body, best.ending)}
    if body.parameters.details or body.parameters.decoder_input_details:
        reply["details"] = _details(best)
        if others:
            reply["details"]["best_of_sequences"] = [
                {"generated_text": _text(body, other.ending), **_details(other)} for other in others
            ]
    return reply, timing_headers(service, len(body.inputs), [best])


async def _stream(service: Service, body: GenerateBody) -> Response:
    given = body.parameters
    for name, asked in (
        ("best_of", given.best_of > 1),
        ("decoder_input_details", given.decoder_input_details),
    ):
        if asked:
            raise InvalidRequestError(f"`{name}` is not supported in a stream")
    indices = count(1)

    def events_of(update: Update) -> list[Json]:
        events: list[Json] = [
            {"index": next(indices), "token": _token(token)}
            | ({"top_tokens": _tokens(token.top)} if token.top else {})
            | {"generated_text": None, "details": None}
            for token in update.tokens
        ]
        if ending := update.ending:
            events[-1]["generated_text"] = _text(body, ending)
            if given.details:
                events[-1]["details"] = {**_summary(ending), "input_length": ending.prompt_tokens}
        return events

    dialect = Dialect(events_of, RouterError.tgi_body)
    stream = await EventStream.open(service, [_job(service, body)], dialect)
    stream.headers.update(compute_headers(service, len(body.inputs)))
    return stream


def _job(service: Service, body: GenerateBody) -> Job:
    pieces = _IMAGE.split(body.inputs) if service.model.takes_images else [body.inputs]
    given = body.parameters
    return Job(
        prompt=[ImageUrl(piece) if index % 2 else piece for index, piece in enumerate(pieces)],
        choices=given.best_of,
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
        watermark=given.watermark,
        grammar=given.grammar.grammar(may_relax=False) if given.grammar else None,
        top_n_tokens=given.top_n_tokens,
        prompt_logprobs=given.decoder_input_details,
        adapter=given.adapter_id,
        speculate=given.speculate,
    )


def _text(body: GenerateBody, ending: Ending) -> str:
    return body.inputs + ending.text if body.parameters.return_full_text else ending.text


def _summary(ending: Ending) -> Json:
    return {
        "finish_reason": ending.reason,
        "generated_tokens": ending.generated_tokens,
        "seed": ending.seed,
        "speculation": asdict(ending.speculation),
    }


def _details(answer: Answer) -> Json:
    tops = [_tokens(token.top) for token in answer.tokens if token.top]
    return {
        **_summary(answer.ending),
        "prefill": [{"id": t.id, "text": t.text, "logprob": t.logprob} for t in answer.prompt],
        "tokens": _tokens(answer.tokens),
        **({"top_tokens": tops} if tops else {}),
    }


def _tokens(tokens: Sequence[Token]) -> list[Json]:
    return [_token(token) for token in tokens]


def _token(token: Token) -> Json:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
