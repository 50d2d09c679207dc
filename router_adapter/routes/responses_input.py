"""The body of OpenAI's responses route, and the chat that it stands for."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from router_adapter.routes import bodies
from router_adapter.routes.bodies import Body, Items, Json
from router_adapter.routes.chat_jobs import MAX_MESSAGES, ChatOptions
from router_adapter.routes.chat_messages import Message, VideoPart
from router_adapter.routes.formats import OutputFormat
from router_adapter.routes.tools import Tool, ToolChoice


class InputText(Body):
    type: Literal["input_text", "output_text", "text"]
    text: str

    def as_chat_part(self) -> Json:
        return {"type": "text", "text": self.text}


class InputImage(Body):
    unsupported: ClassVar = {"file_id": ()}

    type: Literal["input_image"]
    image_url: str

    def as_chat_part(self) -> Json:
        return {"type": "image_url", "image_url": self.image_url}


class InputVideo(VideoPart):
    unsupported: ClassVar = {**VideoPart.unsupported, "file_id": ()}

    type: Literal["input_video", "video_url"]  # type: ignore[assignment]

    def as_chat_part(self) -> Json:
        return {"type": "video_url", "video_url": self.video_url.url}


def _as_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


Content = Annotated[
    Items[Annotated[InputText | InputImage | InputVideo, Field(discriminator="type")]],
    BeforeValidator(_as_parts),
]


class InputMessage(Body):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = Field(min_length=1)
    status: str | None = None


class FunctionCall(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class FunctionCallOutput(Body):
    type: Literal["function_call_output"]
    call_id: str
    output: Content = Field(min_length=1)


InputItem = Annotated[InputMessage | FunctionCall | FunctionCallOutput, Field(discriminator="type")]


def _as_items(value: Any) -> Any:
    items = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(items, list):
        return items
    return [
        item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item
        for item in items
    ]


def _nested(value: Any, key: str) -> Any:
    """This route writes beside `type` what the chat route writes under `key`."""
    if not isinstance(value, dict) or value.get("type") != key or key in value:
        return value
    return {"type": key, key: {name: each for name, each in value.items() if name != "type"}}


def _as_function(value: Any) -> Any:
    return _nested(value, "function")


def _as_json_schema(value: Any) -> Any:
    return _nested(value, "json_schema")


class TextOptions(Body):
    unsupported: ClassVar = {"verbosity": ("medium",)}

    format: Annotated[OutputFormat, BeforeValidator(_as_json_schema)] = OutputFormat(type="text")


class Reasoning(Body):
    effort: str | None = None


class ResponsesBody(ChatOptions):
    input: Annotated[
        Items[InputItem], Field(min_length=1, max_length=MAX_MESSAGES), BeforeValidator(_as_items)
    ]
    instructions: str | None = None
    max_output_tokens: bodies.CountOrZero | None = None
    text: TextOptions = TextOptions()
    tools: Items[Annotated[Tool, BeforeValidator(_as_function)]] = Field(default_factory=list)
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_function)] = "auto"
    reasoning: Reasoning = Reasoning()
    include: Items[str] = Field(default_factory=list)
    metadata: Json = Field(default_factory=dict)  # comes back in the reply

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, names: list[str]) -> list[str]:
        if "message.output_text.logprobs" in names:
            raise ValueError("log-probabilities are not supported here; use /v1/chat/completions")
        return names

    def messages(self) -> list[Message]:
        turns: list[Json] = []
        if self.instructions:
            turns.append({"role": "system", "content": self.instructions})
        for item in self.input:
            if isinstance(item, InputMessage):
                turns.append({"role": item.role, "content": _chat_parts(item.content)})
            elif isinstance(item, FunctionCallOutput):
                content = _chat_parts(item.output)
                turns.append({"role": "tool", "content": content, "tool_call_id": item.call_id})
            else:
                if not turns or turns[-1]["role"] != "assistant":
                    turns.append({"role": "assistant"})
                function = {"name": item.name, "arguments": item.arguments}
                calls = turns[-1].setdefault("tool_calls", [])
                calls.append({"id": item.call_id, "function": function})
        return [Message.model_validate(turn) for turn in turns]

    @property
    def ends_completed(self) -> bool:
        """Whether the last item is an earlier answer that had come to its end."""
        last = self.input[-1]
        return isinstance(last, InputMessage) and last.status == "completed"


def _chat_parts(content: list[InputText | InputImage | InputVideo]) -> list[Json]:
    return [part.as_chat_part() for part in content]
