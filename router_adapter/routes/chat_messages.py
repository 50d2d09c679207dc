"""OpenAI's chat messages, and what a chat template is given for them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from router_adapter.jobs import ChatMessage, ContentPart, ImageUrl, VideoUrl
from router_adapter.messages import to_json
from router_adapter.routes.bodies import Body, Items, Json, count_characters

_OTHER_VIDEO_TYPES = ("video", "input_video")
# Other servers read these beside a video's URL. Here, as in vLLM, the request has fields for them.
_VIDEO_SETTINGS: dict[str, tuple[object, ...]] = dict.fromkeys(
    ("fps", "num_frames", "nframes", "max_frames", "min_pixels", "max_pixels", "total_pixels"), ()
)


class TextPart(Body):
    type: Literal["text"]
    text: str

    def for_template(self) -> ContentPart:
        return self.text


class ImageSource(Body):
    url: str


class VideoSource(Body):
    unsupported: ClassVar = _VIDEO_SETTINGS

    url: str


def _as_source(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: Annotated[ImageSource, BeforeValidator(_as_source)]

    def for_template(self) -> ContentPart:
        return ImageUrl(self.image_url.url)


class VideoPart(Body):
    unsupported: ClassVar = _VIDEO_SETTINGS

    type: Literal["video_url"]
    video_url: Annotated[VideoSource, BeforeValidator(_as_source)]

    def for_template(self) -> ContentPart:
        return VideoUrl(self.video_url.url)


class CalledFunction(Body):
    name: str
    arguments: str | Json

    def for_template(self) -> Json:
        """Templates expect the arguments as an object. A call that was cut off stays text."""
        arguments = self.arguments
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        return {"name": self.name, "arguments": arguments}


class ToolCall(Body):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


def _as_parts(content: Any) -> Any:
    parts = content if isinstance(content, list) else []
    if any(isinstance(part, dict) and part.get("type") in _OTHER_VIDEO_TYPES for part in parts):
        raise ValueError('a video must be {"type": "video_url", "video_url": {"url": ...}}')
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(Body):
    unsupported: ClassVar = {"audio": (), "function_call": (), "images": (), "videos": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        Items[Annotated[TextPart | ImagePart | VideoPart, Field(discriminator="type")]],
        BeforeValidator(_as_parts),
    ] = Field(default_factory=list)
    name: str | None = None
    tool_calls: Items[ToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if not self.content and self.role != "assistant":
            raise ValueError("a message needs `content`")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant's message can have `tool_calls`")
        return self

    @property
    def text(self) -> list[str]:
        return [part.text for part in self.content if isinstance(part, TextPart)]

    @property
    def characters(self) -> int:
        """All that a template may write of it."""
        labels = [self.name, self.tool_call_id, self.reasoning_content]
        return count_characters([self.text, self.tool_calls, labels])

    @property
    def is_begun_answer(self) -> bool:
        return self.role == "assistant" and not self.tool_calls and any(self.text)

    def for_template(self) -> ChatMessage:
        parts = [part.for_template() for part in self.content]
        calls = [
            {"id": call.id, "type": call.type, "function": call.function.for_template()}
            for call in self.tool_calls
        ]
        extra = {
            "name": self.name,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content,
        }
        role = "system" if self.role == "developer" else self.role
        return ChatMessage(role, parts, {key: value for key, value in extra.items() if value})


def with_tools_as_text(messages: Sequence[ChatMessage], instruction: str) -> list[ChatMessage]:
    """For a template that knows only users and assistants, and may insist that they alternate."""
    turns: list[ChatMessage] = []
    previous_role = ""
    for message in messages:
        role, parts, extra = message.role, list(message.parts), dict(message.extra)
        parts += [to_json(call["function"]) for call in extra.pop("tool_calls", ())]
        if role == "tool":
            role, parts, extra = "user", ["The function returned: ", *parts], {}
        if role == "user" and instruction:
            parts, instruction = [instruction, *parts], ""
        if role == "user" and previous_role == "tool":
            turns[-1] = replace(turns[-1], parts=[*turns[-1].parts, "\n", *parts])
        else:
            turns.append(ChatMessage(role, parts, extra))
        previous_role = message.role
    return [*turns, ChatMessage("user", [instruction])] if instruction else turns
