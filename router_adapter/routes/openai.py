"""What OpenAI's two completion routes share."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.metadata import version

from fastapi import Response

from router_adapter.errors import RouterError
from router_adapter.jobs import Answer, Job, Speculation, Update
from router_adapter.routes import bodies
from router_adapter.routes.bodies import Json
from router_adapter.routes.endpoints import json_response
from router_adapter.routes.formats import OutputFormat
from router_adapter.routes.headers import compute_headers, timing_headers
from router_adapter.routes.sampling import SamplingBody
from router_adapter.routes.streams import EventFormat, event_stream
from router_adapter.service import Service
from router_adapter.ticket import Ticket

_FINGERPRINT = f"tgi-eagle-{version('tgi-eagle')}"


class StreamOptions(bodies.Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False  # with `include_usage`


class OpenAIBody(SamplingBody):
    n: bodies.Count = 1
    max_tokens: bodies.CountOrZero | None = None
    response_format: OutputFormat | None = None
    stream_options: StreamOptions = StreamOptions()

    def sampling_job(self) -> Job:
        return replace(
            super().sampling_job(),
            choices=self.n,
            max_new_tokens=self.max_tokens,
            grammar=self.response_format.grammar() if self.response_format else None,
        )


class Reply(ABC):
    """A whole reply is the same as a stream in which each choice has one update."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, service: Service, ticket: Ticket, body: OpenAIBody, jobs: list[Job]) -> None:
        self._service = service
        self._ticket = ticket
        self._options = body
        adapter = service.adapter_named(body.model)
        self._jobs = [replace(job, adapter=adapter) for job in jobs]
        self._streamed_tokens: Counter[int] = Counter()  # by choice
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": service.reply_name(body.model),
            "system_fingerprint": _FINGERPRINT,
        }

    @abstractmethod
    def choice(self, update: Update) -> Json:
        """What an update adds to its choice."""

    def keep(self, answers: list[Answer]) -> Sequence[Answer]:
        """The answers that a whole reply shows."""
        return answers

    async def response(self) -> Response:
        service, ticket, jobs = self._service, self._ticket, self._jobs
        characters = sum(job.characters for job in jobs)
        if self._options.stream:
            event_format = EventFormat(
                self._chunks, RouterError.openai_body, last_line="data: [DONE]\n\n"
            )
            stream = await event_stream(service, ticket, jobs, event_format)
            stream.headers.update(compute_headers(service, characters))
            return stream
        answers = await service.answers(ticket, *jobs)
        headers = timing_headers(service, characters, answers)
        return await json_response(lambda: self._whole(answers), headers)

    def _whole(self, answers: list[Answer]) -> Json:
        kept = enumerate(self.keep(answers))
        return {
            **self._header,
            "object": self.whole_object,
            "choices": [self.choice(answer.as_update(index)) for index, answer in kept],
            "usage": _usage(self._ticket.prompt_tokens, self._ticket.generated_tokens),
            "speculation": speculation(self._ticket),
        }

    def _chunks(self, update: Update) -> list[Json]:
        options, ticket = self._options.stream_options, self._ticket
        header = {**self._header, "object": self.chunk_object}
        chunks: list[Json] = [{**header, "choices": [self.choice(update)]}]
        self._streamed_tokens[update.choice] += len(update.tokens)
        if options.include_usage and options.continuous_usage_stats:  # of that choice, as in vLLM
            chunks[0]["usage"] = _usage(update.prompt_tokens, self._streamed_tokens[update.choice])
        if len(ticket.endings) == sum(job.choices for job in self._jobs):
            chunks[0]["speculation"] = speculation(ticket)
            if options.include_usage:
                usage = _usage(ticket.prompt_tokens, ticket.generated_tokens)
                chunks.append({**header, "choices": [], "usage": usage})
        return chunks


def _usage(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def speculation(ticket: Ticket) -> Json:
    return asdict(Speculation.total(ending.speculation for ending in ticket.endings))


def finish_reason(update: Update) -> str | None:
    if update.ending is None:
        return None
    return "length" if update.ending.reason == "length" else "stop"
