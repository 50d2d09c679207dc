"""OpenAI's text completion route."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Annotated, Any, Self

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from router_adapter.jobs import Answer, Job, Token, Update
from router_adapter.routes import bodies
from router_adapter.routes.bodies import Json
from router_adapter.routes.endpoints import post
from router_adapter.routes.openai import OpenAIBody, Reply, finish_reason
from router_adapter.routes.stops import StopFilter
from router_adapter.service import Service
from router_adapter.ticket import Ticket
from router_adapter.workers import in_worker

TokenIds = Annotated[bodies.Items[bodies.CountOrZero], Field(min_length=1)]
Prompt = Annotated[
    Annotated[str, Tag("text")] | Annotated[TokenIds, Tag("ids")],
    Discriminator(lambda prompt: "ids" if isinstance(prompt, list) else "text"),
]


def _as_prompts(value: Any) -> Any:
    is_ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_ids or isinstance(value, str) else value


def _false_as_none(value: Any) -> Any:
    return None if value is False else value


class CompletionBody(OpenAIBody):
    prompt: Annotated[bodies.Items[Prompt], Field(min_length=1), BeforeValidator(_as_prompts)]
    max_tokens: bodies.CountOrZero | None = 16
    best_of: bodies.Count | None = None
    logprobs: Annotated[bodies.CountOrZero | None, BeforeValidator(_false_as_none)] = None
    echo: bool = False
    add_special_tokens: bool = True  # to a text

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.best_of is not None and self.best_of < self.n:
            raise ValueError("`best_of` must be at least `n`")
        if self.stream and (self.best_of or self.n) > self.n:
            raise ValueError("`best_of` is not supported in a stream")
        return self


def routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])

    @post(router, service, "/v1/completions", CompletionBody)
    async def completions(body: CompletionBody, ticket: Ticket) -> Response:
        """Continuations of one or several texts, or lists of token ids"""
        jobs = await in_worker(_jobs, service, body.with_defaults(service.sampling_defaults))
        return await _CompletionReply(service, ticket, body, jobs).response()

    return router


def _jobs(service: Service, body: CompletionBody) -> list[Job]:
    service.check_limit(len(body.prompt), "max_client_batch_size", "prompts")
    service.check_characters(bodies.count_characters(body.response_format))
    job = replace(
        body.sampling_job(),
        choices=body.best_of or body.n,
        add_special_tokens=body.add_special_tokens,
        top_n_tokens=body.logprobs or 0,
        prompt_logprobs=body.echo and body.logprobs is not None,
        prompt_top_tokens=body.echo and bool(body.logprobs),
    )
    return [
        replace(job, prompt=[each]) if isinstance(each, str) else replace(job, token_ids=each)
        for each in body.prompt
    ]


class _CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, service: Service, ticket: Ticket, body: CompletionBody, jobs: list[Job]
    ) -> None:
        super().__init__(service, ticket, body, jobs)
        self._body = body
        self._stops: dict[int, StopFilter] = defaultdict(lambda: StopFilter(body.stop))
        self._characters: Counter[int] = Counter()  # of each choice's tokens so far

    def keep(self, answers: list[Answer]) -> Sequence[Answer]:
        made, wanted = self._body.best_of or self._body.n, self._body.n
        if made == wanted:
            return answers
        groups = (answers[first : first + made] for first in range(0, len(answers), made))
        ranked = (sorted(group, key=lambda answer: -answer.mean_logprob) for group in groups)
        return [answer for group in ranked for answer in group[:wanted]]

    def choice(self, update: Update) -> Json:
        index, body = update.choice, self._body
        given = body.prompt[index // body.n]
        prompt = given if isinstance(given, str) else update.prompt_text
        echo = prompt if body.echo and index not in self._stops else ""
        # Harnesses find a continuation by counting tokens, so none may be missing.
        is_scoring = body.echo and bool(body.logprobs or not isinstance(given, str))
        wants_logprobs = body.logprobs is not None
        return {
            "index": index,
            "text": echo + self._stops[index].push(update),
            "logprobs": self._logprobs(update, prompt, is_scoring) if wants_logprobs else None,
            "finish_reason": finish_reason(update),
        }

    def _logprobs(self, update: Update, prompt: str, is_scoring: bool) -> Json:
        echoed = [token for token in update.prompt or () if is_scoring or not token.special]
        new = [token for token in update.tokens if is_scoring or not token.special]
        lengths = (0 if token.special else len(token.text) for token in new)
        *offsets, end = accumulate(lengths, initial=self._characters[update.choice])
        self._characters[update.choice] = end
        return {
            "tokens": [token.text for token in echoed + new],
            "token_logprobs": [token.logprob for token in echoed + new],
            "top_logprobs": [_top_logprobs(token, is_scoring) for token in echoed + new],
            "text_offset": _prompt_offsets(echoed, prompt) + [len(prompt) + at for at in offsets],
        }


def _top_logprobs(token: Token, with_chosen: bool) -> dict[str, float | None] | None:
    if with_chosen and token.logprob is None:
        return None
    top: dict[str, float | None] = {}
    for each in [*token.top, token] if with_chosen else token.top:
        top.setdefault(each.text, each.logprob)  # of tokens that decode alike, the likeliest
    return top


def _prompt_offsets(tokens: Sequence[Token], prompt: str) -> list[int]:
    offsets, offset = [], 0
    for token in tokens:
        offsets.append(offset)
        if not token.special or prompt.startswith(token.text, offset):  # an added BOS is not there
            offset += len(token.text)
    return offsets
