"""TGI's generation routes."""

import json
import re
from collections.abc import AsyncGenerator, Sequence
from dataclasses import asdict, replace
from itertools import count
from typing import Annotated, Self

from fastapi import APIRouter, Response
from pydantic import Field, PositiveFloat, model_validator

from router_adapter.errors import InvalidRequestError, RouterError
from router_adapter.jobs import Answer, Ending, ImageUrl, Job, Sampling, Token, Update, VideoUrl
from router_adapter.routes import bodies
from router_adapter.routes.bodies import Json
from router_adapter.routes.endpoints import json_response, post
from router_adapter.routes.formats import OutputFormat
from router_adapter.routes.headers import compute_headers, timing_headers
from router_adapter.routes.streams import EventFormat, Stream, event_stream
from router_adapter.routes.unsupported import ANSWER_CHANGING_FIELDS
from router_adapter.service import Service
from router_adapter.ticket import Ticket
from router_adapter.workers import in_worker
from tgi_eagle.wire.eagle_pb2 import TokenizeResponse

_IMAGE = re.compile(r"!\[\]\(([^()]*)\)")
_VIDEO_URI = "data:video/"
_TOKENS_A_PIECE = 4096
_UNSUPPORTED = ANSWER_CHANGING_FIELDS | {"add_special_tokens": (True,)}  # they always are here


class Parameters(bodies.Body):
    unsupported = _UNSUPPORTED

    max_new_tokens: bodies.Count | None = None
    stop: bodies.StopSequences = Field(default_factory=list)
    ignore_eos_token: bool = False
    truncate: bodies.Count | None = None
    do_sample: bool = False
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    temperature: PositiveFloat = 1.0
    top_k: bodies.CountOrZero = 0
    top_p: bodies.Share = 1.0
    typical_p: bodies.Share = 1.0
    repetition_penalty: PositiveFloat = 1.0
    frequency_penalty: bodies.Penalty = 0.0
    watermark: bool = False
    grammar: OutputFormat | None = None
    best_of: bodies.Count = 1
    speculate: bodies.CountOrZero | None = None
    store: bodies.Store = True
    adapter_id: str | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: bodies.CountOrZero = 0
    return_full_text: bool = False

    @model_validator(mode="after")
    def _check_best_of(self) -> Self:
        shaping = (self.temperature, self.top_k, self.top_p, self.typical_p)
        if self.best_of > 1 and not self.do_sample and shaping == (1, 0, 1, 1):
            raise ValueError("`best_of` above 1 needs sampling")
        return self

    def sampling(self) -> Sampling:
        return replace(
            Sampling.from_body(self),
            frequency_penalty=0.0,
            tgi_frequency_penalty=self.frequency_penalty,
        )


class GenerateBody(bodies.Body):
    unsupported = _UNSUPPORTED

    inputs: str
    parameters: Parameters = Parameters(do_sample=True)  # as in TGI
    stream: bool = False  # TGI's clients send it to every route
    store: bodies.Store = True  # here or in `parameters`, so that no opt-out is overlooked


def routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["TGI"])

    @post(router, service, "/", GenerateBody)
    async def generate_or_stream(body: GenerateBody, ticket: Ticket) -> Response:
        """An answer in a list of one, or a stream"""
        if body.stream:
            return await _stream(service, ticket, body)
        answers, headers = await _answers(service, ticket, body)
        return await json_response(lambda: [_whole(body, answers)], headers)

    @post(router, service, "/generate", GenerateBody)
    async def generate(body: GenerateBody, ticket: Ticket) -> Response:
        """An answer"""
        if body.stream:
            raise InvalidRequestError("`stream` is not supported here; use /generate_stream")
        answers, headers = await _answers(service, ticket, body)
        return await json_response(lambda: _whole(body, answers), headers)

    @post(router, service, "/generate_stream", GenerateBody)
    async def generate_stream(body: GenerateBody, ticket: Ticket) -> Response:
        """An answer, as one server-sent event a token"""
        return await _stream(service, ticket, body)

    @post(router, service, "/tokenize", GenerateBody)
    async def tokenize(body: GenerateBody, ticket: Ticket) -> Response:
        """The tokens of a prompt"""
        tokens = await service.tokenize(ticket, await in_worker(_job, service, body))
        return Stream(ticket, _token_list(tokens, body.inputs.encode()), "application/json")

    return router


async def _token_list(tokens: TokenizeResponse, text: bytes) -> AsyncGenerator[str]:
    """One JSON array, in pieces: whole, that of the longest prompt would take a gigabyte."""

    def items(part: slice) -> str:
        rows = zip(tokens.ids[part], tokens.starts[part], tokens.stops[part], strict=True)
        listed = [
            {"id": token, "text": text[start:stop].decode(), "start": start, "stop": stop}
            for token, start, stop in rows
        ]
        return json.dumps(listed, ensure_ascii=False, separators=(",", ":"))[1:-1]

    yield "["
    for first in range(0, len(tokens.ids), _TOKENS_A_PIECE):
        yield ("," if first else "") + await in_worker(items, slice(first, first + _TOKENS_A_PIECE))
    yield "]"


async def _answers(
    service: Service, ticket: Ticket, body: GenerateBody
) -> tuple[list[Answer], dict[str, str]]:
    """The best first, and the headers that describe it."""
    answers = await service.answers(ticket, await in_worker(_job, service, body))
    answers.sort(key=lambda answer: -answer.mean_logprob)
    return answers, timing_headers(service, len(body.inputs), answers[:1])


def _whole(body: GenerateBody, answers: list[Answer]) -> Json:
    best, *others = answers
    reply: Json = {"generated_text": _text(body, best.ending)}
    if body.parameters.details or body.parameters.decoder_input_details:
        reply["details"] = _details(best)
        if others:
            reply["details"]["best_of_sequences"] = [
                {"generated_text": _text(body, other.ending), **_details(other)} for other in others
            ]
    return reply


async def _stream(service: Service, ticket: Ticket, body: GenerateBody) -> Response:
    given = body.parameters
    if given.best_of > 1:
        raise InvalidRequestError("`best_of` is not supported in a stream")
    if given.decoder_input_details:
        raise InvalidRequestError("`decoder_input_details` is not supported in a stream")
    indices = count(1)

    def events_of(update: Update) -> list[Json]:
        events: list[Json] = []
        for token in update.tokens:
            event: Json = {"index": next(indices), "token": _token(token)}
            if token.top:
                event["top_tokens"] = _tokens(token.top)
            events.append(event | {"generated_text": None, "details": None})
        if ending := update.ending:
            events[-1]["generated_text"] = _text(body, ending)
            if given.details:
                events[-1]["details"] = {**_summary(ending), "input_length": ending.prompt_tokens}
        return events

    event_format = EventFormat(events_of, RouterError.tgi_body)
    job = await in_worker(_job, service, body)
    stream = await event_stream(service, ticket, [job], event_format)
    stream.headers.update(compute_headers(service, len(body.inputs)))
    return stream


def _job(service: Service, body: GenerateBody) -> Job:
    model, given = service.model, body.parameters
    service.check_characters(bodies.count_characters(given.grammar))
    pieces = [body.inputs]  # text and image URLs in turn
    if model.takes_images:
        most = model.max_images + (model.max_videos if model.takes_videos else 0)
        pieces = _IMAGE.split(body.inputs, maxsplit=most + 1)  # enough for a refusal
    return Job(
        prompt=[_linked(piece) if index % 2 else piece for index, piece in enumerate(pieces)],
        choices=given.best_of,
        max_new_tokens=given.max_new_tokens,
        stop=given.stop,
        ignore_eos=given.ignore_eos_token,
        truncate=given.truncate,
        sampling=given.sampling(),
        grammar=given.grammar.grammar(may_relax=False) if given.grammar else None,
        top_n_tokens=given.top_n_tokens,
        prompt_logprobs=given.decoder_input_details,
        adapter=given.adapter_id,
        speculate=given.speculate,
        store=body.store and given.store,
    )


def _linked(url: str) -> ImageUrl | VideoUrl:
    """Markdown has one form for both, and only a data URI says which it holds."""
    return VideoUrl(url) if url[: len(_VIDEO_URI)].lower() == _VIDEO_URI else ImageUrl(url)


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
        "prefill": [
            {"id": t.id, "text": t.text, "logprob": t.logprob} for t in answer.prompt or ()
        ],
        "tokens": _tokens(answer.tokens),
        **({"top_tokens": tops} if tops else {}),
    }


def _tokens(tokens: Sequence[Token]) -> list[Json]:
    return [_token(token) for token in tokens]


def _token(token: Token) -> Json:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
