"""OpenAI's chat route."""

from collections import defaultdict
from dataclasses import replace
from typing import Self

from fastapi import APIRouter, Response
from pydantic import Field, model_validator

from router_adapter.jobs import Job, Token, Update
from router_adapter.routes import bodies, tools
from router_adapter.routes.bodies import Json
from router_adapter.routes.call_formats import call_format
from router_adapter.routes.chat_jobs import MAX_MESSAGES, ChatOptions, with_chat
from router_adapter.routes.chat_messages import Message
from router_adapter.routes.endpoints import post
from router_adapter.routes.openai import OpenAIBody, Reply, finish_reason
from router_adapter.routes.stops import StopFilter
from router_adapter.routes.tools import CallReader, Tool, ToolChoice
from router_adapter.service import Service
from router_adapter.ticket import Ticket
from router_adapter.workers import in_worker


class ChatBody(OpenAIBody, ChatOptions):
    messages: bodies.Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: bodies.CountOrZero | None = None
    logprobs: bool = False
    top_logprobs: bodies.CountOrZero = 0
    tools: bodies.Items[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    reasoning_effort: str | None = None  # for the chat template

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs`")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("`max_tokens` and `max_completion_tokens` disagree")
        return self


def routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])

    @post(router, service, "/v1/chat/completions", ChatBody)
    async def chat(body: ChatBody, ticket: Ticket) -> Response:
        """The next turn of a chat"""
        job = await in_worker(_job, service, body.with_defaults(service.sampling_defaults))
        return await _ChatReply(service, ticket, body, job).response()

    return router


def _job(service: Service, body: ChatBody) -> Job:
    service.check_characters(bodies.count_characters(body.response_format))
    job = body.sampling_job()
    job = replace(
        job,
        max_new_tokens=body.max_completion_tokens if body.max_tokens is None else body.max_tokens,
        top_n_tokens=body.top_logprobs,
        chat_ending=body.chat_ending(
            body.messages[-1].is_begun_answer, has_format=bool(job.grammar)
        ),
        template_variables=body.template_variables(body.reasoning_effort),
    )
    offered = tools.offered(body.tools, body.tool_choice)
    return body.with_video_sampling(
        with_chat(job, service, body.messages, offered, body.tool_choice)
    )


class _ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, ticket: Ticket, body: ChatBody, job: Job) -> None:
        super().__init__(service, ticket, body, [job])
        self._body = body
        self._may_call = bool(body.tools) and body.tool_choice != "none"
        self._stops: dict[int, StopFilter] = defaultdict(lambda: StopFilter(body.stop))
        form = call_format(service.model.control_tokens)
        self._calls: dict[int, CallReader] = defaultdict(lambda: CallReader(form))

    def choice(self, update: Update) -> Json:
        index, ending, stream = update.choice, update.ending, self._body.stream
        message: Json = {} if index in self._stops else {"role": "assistant"}
        text = self._stops[index].push(update)
        call = None
        if self._may_call:
            text, call = self._calls[index].push(text, ending)
        reason = finish_reason(update)
        if call is None:
            message["content"] = text
        else:
            message |= {
                "content": text or None,
                "tool_calls": [{"index": 0, **call} if stream else call],
            }
            if ending and ending.reason == "eos_token":
                reason = "tool_calls"
        return {
            "index": index,
            "delta" if stream else "message": message,
            "logprobs": _logprobs(update) if self._body.logprobs else None,
            "finish_reason": reason,
        }


def _logprobs(update: Update) -> Json:
    return {
        "content": [
            {
                **_logprob(token),
                "top_logprobs": [*map(_logprob, token.top)],
                "drafted": token.drafted,
            }
            for token in update.tokens
            if not token.special
        ]
    }


def _logprob(token: Token) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}
