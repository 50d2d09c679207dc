"""Chat messages, whatever form their images and videos are in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Generic, TypeVar

from tgi_eagle.inputs.video import Video

AnyImage = TypeVar("AnyImage")


@dataclass(frozen=True)
class Message(Generic[AnyImage]):
    role: str
    parts: list[str | AnyImage]
    extra: Mapping[str, Any] = field(default_factory=dict)  # such as `name` and `tool_calls`


def is_video(part: object) -> bool:
    """A `Video`, or whatever stands for one and says so."""
    return isinstance(part, Video) or bool(getattr(part, "is_video", False))


def join_system_text(messages: Sequence[Message[AnyImage]]) -> list[Message[AnyImage]]:
    """Some templates, such as Gemma 3's, read only the first part of a system message."""
    return [replace(m, parts=_join_text(m.parts)) if m.role == "system" else m for m in messages]


def merge_same_role(messages: Sequence[Message[AnyImage]]) -> list[Message[AnyImage]]:
    """For templates whose roles must alternate. Tool results stay apart: each answers a call."""
    merged: list[Message[AnyImage]] = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        merged += run if role == "tool" or len(run) == 1 else [_merge(run)]
    return merged


def _merge(run: list[Message[AnyImage]]) -> Message[AnyImage]:
    parts: list[str | AnyImage] = []
    for message in run:
        if parts and any(message.parts):
            parts.append("\n\n")
        parts += [part for part in message.parts if part]
    extra = {name: value for message in run for name, value in message.extra.items()}
    if calls := [call for message in run for call in message.extra.get("tool_calls") or []]:
        extra["tool_calls"] = calls
    return Message(run[0].role, _join_text(parts) or [""], extra)


def _join_text(parts: list[str | AnyImage]) -> list[str | AnyImage]:
    joined: list[str | AnyImage] = []
    for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        joined += ["".join(map(str, run))] if is_text else run
    return joined
