"""Makes a job of a chat, for OpenAI's chat and responses routes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from pydantic import Field, model_validator

from router_adapter.errors import ToolError
from router_adapter.jobs import ChatEnding, Job
from router_adapter.routes import tools
from router_adapter.routes.bodies import Json, count_characters
from router_adapter.routes.call_formats import call_format
from router_adapter.routes.chat_messages import Message, with_tools_as_text
from router_adapter.routes.tools import Tool, ToolChoice
from router_adapter.routes.video_options import VideoOptions
from router_adapter.service import Service

MAX_MESSAGES = 10_000


class ChatOptions(VideoOptions):
    parallel_tool_calls: bool = True  # a permission: a reply has one call at most
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_ending(self) -> Self:
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("`continue_final_message` and `add_generation_prompt` disagree")
        return self

    def chat_ending(self, is_begun: bool, has_format: bool) -> ChatEnding:
        """As in TGI, an answer that `is_begun` goes on unless the request says otherwise.

        A format describes a whole answer, so with one a new turn is the default.
        """
        continues = self.continue_final_message
        if continues is None:
            continues = is_begun and not has_format and self.add_generation_prompt is None
        if continues:
            return "open"
        return "closed" if self.add_generation_prompt is False else "new_turn"

    def template_variables(self, reasoning_effort: str | None) -> Json:
        effort = {"reasoning_effort": reasoning_effort} if reasoning_effort else {}
        return self.chat_template_kwargs | effort


def with_chat(
    job: Job, service: Service, messages: Sequence[Message], offered: list[Tool], choice: ToolChoice
) -> Job:
    """Adds the messages, and the tools that are offered."""
    characters = count_characters([offered, job.template_variables])
    service.check_characters(characters + sum(message.characters for message in messages))
    job = replace(job, messages=[message.for_template() for message in messages])
    optional = choice == "auto"
    if offered:
        if job.grammar:
            raise ToolError("`tools` and `response_format` cannot be used together")
        form = call_format(service.model.control_tokens)
        job = replace(job, grammar=tools.call_grammar(offered, optional, form))
    if service.model.template_takes_tools:
        return replace(job, tools=[tool.model_dump(exclude_none=True) for tool in offered])
    instruction = tools.instruction(offered, optional) if offered else ""
    return replace(job, messages=with_tools_as_text(job.messages, instruction))
