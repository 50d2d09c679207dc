"""OpenAI's responses route. No response can be recalled, so a request carries all its turns."""

import time
import uuid
from dataclasses import replace
from itertools import count

from fastapi import APIRouter, Response

from router_adapter.errors import RouterError
from router_adapter.jobs import Ending, Job, Update
from router_adapter.messages import to_json
from router_adapter.routes import tools
from router_adapter.routes.bodies import Json, count_characters
from router_adapter.routes.call_formats import call_format
from router_adapter.routes.chat_jobs import with_chat
from router_adapter.routes.endpoints import json_response, post
from router_adapter.routes.headers import compute_headers, timing_headers
from router_adapter.routes.openai import speculation
from router_adapter.routes.responses_input import ResponsesBody
from router_adapter.routes.stops import StopFilter
from router_adapter.routes.streams import EventFormat, event_stream
from router_adapter.routes.tools import CallReader
from router_adapter.service import Service
from router_adapter.ticket import Ticket
from router_adapter.workers import in_worker


def routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])

    @post(router, service, "/v1/responses", ResponsesBody)
    async def responses(body: ResponsesBody, ticket: Ticket) -> Response:
        """The next turn of a conversation, which the request must carry whole"""
        body = body.with_defaults(service.sampling_defaults)
        job = await in_worker(_job, service, body)
        reply = await in_worker(_Reply, service, ticket, body)
        if body.stream:
            event_format = EventFormat(
                reply.events, reply.failure, reply.opening(), names_events=True
            )
            stream = await event_stream(service, ticket, [job], event_format)
            stream.headers.update(compute_headers(service, job.characters))
            return stream
        (answer,) = await service.answers(ticket, job)
        headers = timing_headers(service, job.characters, [answer])
        return await json_response(
            lambda: reply.events(answer.as_update(0))[-1]["response"], headers
        )

    return router


def _job(service: Service, body: ResponsesBody) -> Job:
    service.check_characters(count_characters([body.text, body.tools, body.metadata]))
    messages, grammar = body.messages(), body.text.format.grammar()
    is_begun = messages[-1].is_begun_answer and not body.ends_completed
    job = replace(
        body.sampling_job(),
        max_new_tokens=body.max_output_tokens,
        grammar=grammar,
        adapter=service.adapter_named(body.model),
        chat_ending=body.chat_ending(is_begun, has_format=bool(grammar)),
        template_variables=body.template_variables(body.reasoning.effort),
    )
    offered = tools.offered(body.tools, body.tool_choice)
    return body.with_video_sampling(with_chat(job, service, messages, offered, body.tool_choice))


class _Reply:
    """The events of a response: a message, a call, or both in turn. The last holds all."""

    def __init__(self, service: Service, ticket: Ticket, body: ResponsesBody) -> None:
        self._ticket = ticket
        self._stops = StopFilter(body.stop)
        form = call_format(service.model.control_tokens)
        self._calls = CallReader(form) if body.tools and body.tool_choice != "none" else None
        self._numbers = count()
        self._output: list[Json] = []  # the items that have ended
        self._item: Json = {}  # the current one, as it began
        self._text = ""  # the message's, or the call's arguments
        self._response = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.reply_name(body.model),
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": body.store and service.learns,
            **_echoed_settings(body),
        }

    def opening(self) -> list[Json]:
        return [self._event(kind, response=self._response) for kind in ("created", "in_progress")]

    def failure(self, error: RouterError) -> Json:
        """The error is there twice: OpenAI's client raises only for the nested one."""
        event = {"type": "error", "code": error.error_type, "message": str(error), "param": None}
        return {**event, "sequence_number": next(self._numbers), **error.openai_body()}

    def events(self, update: Update) -> list[Json]:
        text, call = self._stops.push(update), None
        if self._calls is not None:
            text, call = self._calls.push(text, update.ending)
        events = []
        if not self._item and (text or (update.ending and not call)):
            events += self._begin_message()
        if text:
            self._text += text
            events.append(self._text_event("output_text.delta", delta=text, logprobs=[]))
        if call and "id" in call:
            events += self._end_item("completed") if self._item else []
            events += self._begin_call(call)
        if call and (arguments := call["function"]["arguments"]):
            self._text += arguments
            events.append(self._item_event("function_call_arguments.delta", delta=arguments))
        return events + self._end(update.ending) if update.ending else events

    def _begin_message(self) -> list[Json]:
        self._item = {"type": "message", "id": f"msg_{uuid.uuid4().hex}", "role": "assistant"}
        item = {**self._item, "status": "in_progress", "content": []}
        return [
            self._event("output_item.added", output_index=len(self._output), item=item),
            self._text_event("content_part.added", part=_text_part("")),
        ]

    def _begin_call(self, call: Json) -> list[Json]:
        self._item = {"type": "function_call", "id": f"fc_{uuid.uuid4().hex}"}
        self._item |= {"call_id": call["id"], "name": call["function"]["name"]}
        item = {**self._item, "status": "in_progress", "arguments": ""}
        return [self._event("output_item.added", output_index=len(self._output), item=item)]

    def _end(self, ending: Ending) -> list[Json]:
        is_cut_off = ending.reason == "length"
        status = "incomplete" if is_cut_off else "completed"
        events = self._end_item(status)
        response = self._response | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": self._output,
            "usage": _usage(ending),
            "speculation": speculation(self._ticket),
        }
        return [*events, self._event(status, response=response)]

    def _end_item(self, status: str) -> list[Json]:
        text, self._text = self._text, ""
        if self._item["type"] == "message":
            item = {**self._item, "status": status, "content": [_text_part(text)]}
            events = [
                self._text_event("output_text.done", text=text, logprobs=[]),
                self._text_event("content_part.done", part=_text_part(text)),
            ]
        else:
            item = {**self._item, "status": status, "arguments": text}
            done = {"name": item["name"], "arguments": text}
            events = [self._item_event("function_call_arguments.done", **done)]
        events.append(self._event("output_item.done", output_index=len(self._output), item=item))
        self._output.append(item)
        return events

    def _text_event(self, kind: str, **fields: object) -> Json:
        return self._item_event(kind, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: object) -> Json:
        return self._event(kind, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _echoed_settings(body: ResponsesBody) -> Json:
    choice = body.tool_choice
    settings = {
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "tool_choice": (
            choice
            if isinstance(choice, str)
            else {"type": "function", "name": choice.function.name}
        ),
        "tools": [{"type": "function", **vars(tool.function)} for tool in body.tools],
    }
    to_json(settings)  # what cannot be written back is refused before any work
    return settings


def _text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


def _usage(ending: Ending) -> Json:
    return {
        "input_tokens": ending.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": ending.cached_tokens,
            "cache_write_tokens": 0,  # OpenAI's count of what it bills for storing
        },
        "output_tokens": ending.generated_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": ending.prompt_tokens + ending.generated_tokens,
    }
