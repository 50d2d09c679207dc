"""Chat messages, whatever form their images and videos are in."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Generic, TypeVar

from tgi_eagle.inputs.video import Video

AnyImage = TypeVar("AnyImage")

_SHORT_ID_LENGTH = 9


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


def shorten_call_ids(messages: Sequence[Message[AnyImage]]) -> list[Message[AnyImage]]:
    """Mistral's templates refuse a tool call's id unless it has nine characters."""
    shortened = []
    for message in messages:
        extra = dict(message.extra)
        if calls := extra.get("tool_calls"):
            extra["tool_calls"] = [{**call, "id": _short_id(call.get("id"))} for call in calls]
        if "tool_call_id" in extra:
            extra["tool_call_id"] = _short_id(extra["tool_call_id"])
        shortened.append(replace(message, extra=extra))
    return shortened


def _short_id(call_id: object) -> object:
    if not isinstance(call_id, str) or len(call_id) == _SHORT_ID_LENGTH:
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:_SHORT_ID_LENGTH]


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
