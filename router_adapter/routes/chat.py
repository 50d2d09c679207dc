"""OpenAI's chat route."""

from collections import defaultdict
from dataclasses import replace
from typing import Self

from fastapi import APIRouter, Response
from pydantic import Field, model_validator

from router_adapter.errors import ToolError
from router_adapter.jobs import Job, Token, Update
from router_adapter.routes import bodies, tools
from router_adapter.routes.bodies import Json
from router_adapter.routes.chat_messages import Message, with_tools_as_text
from router_adapter.routes.endpoints import post
from router_adapter.routes.formats import OutputFormat
from router_adapter.routes.openai import OpenAIBody, Reply, finish_reason, update_text
from router_adapter.routes.stops import StopFilter
from router_adapter.routes.tools import CallReader, Tool, ToolChoice
from router_adapter.service import Service


class ChatBody(OpenAIBody):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: bodies.Count | None = None
    logprobs: bool = False
    top_logprobs: bodies.CountOrZero = 0
    response_format: OutputFormat | None = None
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True  # a permission: a reply has one call at most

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
    async def chat(body: ChatBody) -> Response:
        """The next turn of a chat"""
        offered = tools.offered(body.tools, body.tool_choice)
        job = _job(body, offered, service.model.template_takes_tools)
        return await _ChatReply(service, body, job, may_call=bool(offered)).response()

    return router


def _job(body: ChatBody, offered: list[Tool], template_takes_tools: bool) -> Job:
    job = replace(
        body.sampling_job(),
        messages=[message.for_template() for message in body.messages],
        max_new_tokens=body.max_completion_tokens or body.max_tokens,
        top_n_tokens=body.top_logprobs,
        grammar=body.response_format.grammar() if body.response_format else None,
    )
    optional = body.tool_choice == "auto"
    if offered:
        if job.grammar:
            raise ToolError("`tools` and `response_format` cannot be used together")
        job = replace(job, grammar=tools.call_grammar(offered, optional))
    if template_takes_tools:
        return replace(job, tools=[tool.model_dump(exclude_none=True) for tool in offered])
    instruction = tools.instruction(offered, optional) if offered else ""
    return replace(job, messages=with_tools_as_text(job.messages, instruction))


class _ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody, job: Job, may_call: bool) -> None:
        super().__init__(service, body, [job])
        self._body = body
        self._may_call = may_call
        self._stops: dict[int, StopFilter] = defaultdict(lambda: StopFilter(body.stop))
        self._calls: dict[int, CallReader] = defaultdict(CallReader)

    def choice(self, update: Update) -> Json:
        index, ending, stream = update.choice, update.ending, self._body.stream
        message: Json = {} if index in self._stops else {"role": "assistant"}
        text = self._stops[index].push(update_text(update), last=bool(ending))
        text, call = self._calls[index].push(text, ending) if self._may_call else (text, None)
        reason = finish_reason(update)
        if call is None:
            message["content"] = text
        else:
            message |= {"content": None, "tool_calls": [{"index": 0, **call} if stream else call]}
            reason = "tool_calls" if ending and ending.reason == "eos_token" else reason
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
