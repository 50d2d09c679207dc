"""OpenAI's text completion route."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Annotated, Self

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, Field, model_validator

from router_adapter.jobs import Answer, Token, Update
from router_adapter.routes import bodies
from router_adapter.routes.bodies import Json
from router_adapter.routes.endpoints import post
from router_adapter.routes.openai import OpenAIBody, Reply, finish_reason, update_text
from router_adapter.routes.stops import StopFilter
from router_adapter.service import Service


class CompletionBody(OpenAIBody):
    prompt: Annotated[list[str], Field(min_length=1), BeforeValidator(bodies.as_list)]
    max_tokens: bodies.Count | None = 16
    best_of: bodies.Count | None = None
    logprobs: bodies.CountOrZero | None = None
    echo: bool = False

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.best_of is not None and self.best_of < self.n:
            raise ValueError("`best_of` must be at least `n`")
        if self.stream and (self.best_of or self.n) > self.n:
            raise ValueError("`best_of` is not supported in a stream")
        if self.echo and self.logprobs:
            raise ValueError("with `echo`, `logprobs` must be 0: a prompt has no top tokens")
        return self


def routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])

    @post(router, service, "/v1/completions", CompletionBody)
    async def completions(body: CompletionBody) -> Response:
        """Continuations of one or several texts"""
        return await _CompletionReply(service, body).response()

    return router


class _CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, body: CompletionBody) -> None:
        job = replace(
            body.sampling_job(),
            choices=body.best_of or body.n,
            top_n_tokens=body.logprobs or 0,
            prompt_logprobs=body.echo and body.logprobs is not None,
        )
        super().__init__(service, body, [replace(job, prompt=[text]) for text in body.prompt])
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
        prompt = body.prompt[index // body.n]
        echo = prompt if body.echo and index not in self._stops else ""
        text = self._stops[index].push(update_text(update), last=bool(update.ending))
        return {
            "index": index,
            "text": echo + text,
            "logprobs": None if body.logprobs is None else self._logprobs(update, len(prompt)),
            "finish_reason": finish_reason(update),
        }

    def _logprobs(self, update: Update, prompt_characters: int) -> Json:
        echoed, new = _ordinary(update.prompt), _ordinary(update.tokens)
        *offsets, end = accumulate(
            (len(t.text) for t in new), initial=self._characters[update.choice]
        )
        self._characters[update.choice] = end
        return {
            "tokens": [token.text for token in echoed + new],
            "token_logprobs": [token.logprob for token in echoed + new],
            "top_logprobs": [{t.text: t.logprob for t in token.top} for token in echoed + new],
            "text_offset": [
                *list(accumulate((len(token.text) for token in echoed), initial=0))[:-1],
                *(prompt_characters + offset for offset in offsets),
            ],
        }


def _ordinary(tokens: Sequence[Token]) -> list[Token]:
    return [token for token in tokens if not token.special]
