"""What OpenAI's two completion routes share."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Annotated, Self

from fastapi import Response
from fastapi.responses import JSONResponse
from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from router_adapter.errors import RouterError
from router_adapter.jobs import Answer, Ending, Job, Update
from router_adapter.routes import bodies
from router_adapter.routes.bodies import Json
from router_adapter.routes.headers import compute_headers, timing_headers
from router_adapter.routes.streams import Dialect, EventStream
from router_adapter.service import Service

_FINGERPRINT = f"tgi-eagle-{version('tgi-eagle')}"


class StreamOptions(bodies.Body):
    include_usage: bool = False


class OpenAIBody(bodies.Body):
    model: str = ""
    user: str = ""  # a label for the caller's own records
    n: bodies.Count = 1
    max_tokens: bodies.Count | None = None
    stop: Annotated[bodies.StopSequences, BeforeValidator(bodies.as_list)] = Field(
        default_factory=list
    )
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: float = Field(1.0, ge=0)
    top_p: bodies.Share = 1.0
    frequency_penalty: bodies.Penalty = 0.0
    presence_penalty: bodies.Penalty = 0.0
    repetition_penalty: PositiveFloat = 1.0  # TGI's
    stream: bool = False
    stream_options: StreamOptions | None = None
    speculate: bodies.CountOrZero | None = None

    @model_validator(mode="after")
    def _check_stream_options(self) -> Self:
        if self.stream_options and not self.stream:
            raise ValueError("`stream_options` needs `stream`")
        return self

    def sampling_job(self) -> Job:
        """A job that still lacks its prompt."""
        job = Job(
            choices=self.n,
            max_new_tokens=self.max_tokens,
            stop=self.stop,
            seed=None if self.seed is None else self.seed % 2**64,
            repetition_penalty=self.repetition_penalty,
            answer_count_penalty=self.frequency_penalty,
            answer_presence_penalty=self.presence_penalty,
            speculate=self.speculate,
        )
        if self.temperature == 0:  # the likeliest token is in every nucleus
            return job
        return replace(job, do_sample=True, temperature=self.temperature, top_p=self.top_p)


class Reply(ABC):
    """A whole reply is the same as a stream in which each choice has one update."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, service: Service, body: OpenAIBody, jobs: list[Job]) -> None:
        self._service = service
        self._options = body
        # As in TGI, any name means the one model. Beside adapters, a typo must not.
        is_base = not service.model.adapters or body.model in ("", "tgi", service.model.model_id)
        self._jobs = jobs if is_base else [replace(job, adapter=body.model) for job in jobs]
        self._endings: dict[int, Ending] = {}
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": service.model.model_id if is_base else body.model,
            "system_fingerprint": _FINGERPRINT,
        }

    @abstractmethod
    def choice(self, update: Update) -> Json:
        """What an update adds to its choice."""

    def keep(self, answers: list[Answer]) -> Sequence[Answer]:
        """The answers that a whole reply shows."""
        return answers

    async def response(self) -> Response:
        service, jobs = self._service, self._jobs
        parts = [p for job in jobs for m in job.messages for p in m.parts]
        parts += [p for job in jobs for p in job.prompt]
        characters = sum(len(part) for part in parts if isinstance(part, str))
        if self._options.stream:
            dialect = Dialect(self._chunks, RouterError.openai_body, "data: [DONE]\n\n")
            stream = await EventStream.open(service, jobs, dialect)
            stream.headers.update(compute_headers(service, characters))
            return stream
        answers = await service.answers(*jobs)
        self._endings = {index: answer.ending for index, answer in enumerate(answers)}
        choices = [self.choice(Update(i, *answer)) for i, answer in enumerate(self.keep(answers))]
        reply = {"object": self.whole_object, "choices": choices, "usage": self._usage()}
        return JSONResponse(
            {**self._header, **reply, "speculation": self._speculation()},
            headers=timing_headers(service, characters, answers),
        )

    def _chunks(self, update: Update) -> list[Json]:
        header = {**self._header, "object": self.chunk_object}
        chunks: list[Json] = [{**header, "choices": [self.choice(update)]}]
        if update.ending:
            self._endings[update.choice] = update.ending
            if len(self._endings) == sum(job.choices for job in self._jobs):
                chunks[0]["speculation"] = self._speculation()
                if self._options.stream_options and self._options.stream_options.include_usage:
                    chunks.append({**header, "choices": [], "usage": self._usage()})
        return chunks

    def _usage(self) -> Json:
        """Each prompt counts once, however many choices it has."""
        first_choices = range(0, len(self._endings), self._jobs[0].choices)
        prompt = sum(self._endings[index].prompt_tokens for index in first_choices)
        answer = sum(ending.generated_tokens for ending in self._endings.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
        }

    def _speculation(self) -> Json:
        counts = [ending.speculation for ending in self._endings.values()]
        return {k: sum(getattr(c, k) for c in counts) for k in ("steps", "drafted", "accepted")}


def update_text(update: Update) -> str:
    text = "".join(token.text for token in update.tokens if not token.special)
    return text + (update.ending.unsent if update.ending else "")


def finish_reason(update: Update) -> str | None:
    if update.ending is None:
        return None
    return "length" if update.ending.reason == "length" else "stop"
