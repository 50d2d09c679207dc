"""Reads one record as a chat, with its pictures and videos in their places."""

import re
from pathlib import Path
from typing import Any

from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.dataset.image_source import ImageSource, find_image
from tgi_eagle.inputs.dataset.turns import AudioError, find_turns, names_unread
from tgi_eagle.inputs.dataset.video_source import (
    MissingVideoError,
    VideoSource,
    find_video,
    read_sampling,
    video_of,
)

IMAGE_MARK = "<image>"
_VIDEO_MARK = "<video>"
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model"), "assistant"),
}

Source = ImageSource | VideoSource


class RowReader:
    def __init__(self, record: Any, folder: Path) -> None:
        if isinstance(record, ValueError):
            raise record
        self._turns = find_turns(record)
        self._folder = folder
        # Listed beside the turns, to be placed at the marks in them.
        self._images = [find_image(image, folder) for image in _listed(record, "image")]
        self._videos = [VideoSource(find_video(v, folder)) for v in _listed(record, "video")]
        if not self._videos and names_unread(record, self._turns, "video"):
            raise MissingVideoError("it has a <video> mark, but no `video` or `videos`")
        self._media = {IMAGE_MARK: "image"} if self._images else {}  # by their marks
        if self._videos:
            # LLaVA's video sets keep the mark of its pictures.
            is_borrowed = not self._images and _VIDEO_MARK not in str(self._turns)
            self._media[IMAGE_MARK if is_borrowed else _VIDEO_MARK] = "video"

    def messages(self) -> list[Message[Source]]:
        messages = [self._message(turn) for turn in self._turns]
        if messages[-1].role == "assistant" and not any(messages[-1].parts):
            messages.pop()  # an answer that was left blank
        if not (first := next((m for m in messages if m.role == "user"), None)):
            raise ValueError("no message has the role user")
        first.parts[:0] = [*self._images, *self._videos]
        return messages

    def _message(self, turn: Any) -> Message[Source]:
        match turn:
            case {"tool_calls": [_, *_]}:
                raise ValueError("tool calls are not supported")
            case {"role": str(name), "content": content} | {"from": str(name), "value": content}:
                if not (role := _ROLES.get(name.strip().lower())):
                    raise ValueError(f"the role {name[:50]!r} is not one of {', '.join(_ROLES)}")
                if content is not None or role == "assistant":
                    given = content if isinstance(content, list) else [content or ""]
                    return Message(role, [p for part in given for p in self._parts(part)])
        raise ValueError('a message needs "role" and "content", or "from" and "value"')

    def _parts(self, part: Any) -> list[str | Source]:
        match part:
            case str(text) | {"type": "text", "text": str(text)}:
                return self._text(text)
            case {"type": "image_url", "image_url": image}:
                return [find_image(image, self._folder)]
            case {"type": "image"}:
                image = part.get("image") or part.get("path") or part.get("url")
                return [find_image(image, self._folder) if image else self._next_image()]
            case {"type": "video" | "video_url"}:
                return [self._video(part)]
            case {"type": "text" | "image_url" as kind}:
                raise ValueError(f'a content part of the type {kind} needs a "{kind}"')
            case {"type": str(kind)} if "audio" in kind:
                raise AudioError
        raise ValueError(
            'a content part must be a "text", an "image_url", an "image", '
            'a "video_url" or a "video"'
        )

    def _video(self, part: dict[str, Any]) -> VideoSource:
        given = video_of(part)
        content = find_video(given, self._folder) if given else self._next_video().content
        return VideoSource(content, read_sampling(part, lists_frames=isinstance(content, tuple)))

    def _text(self, text: str) -> list[str | Source]:
        try:
            text.encode()
        except UnicodeError as error:
            raise ValueError("the text is not UTF-8, or has a lone surrogate") from error
        if not any(mark in text for mark in self._media):
            return [text]
        first, *rest = re.split(f"({'|'.join(self._media)})\n?", text)
        parts: list[str | Source] = [first]
        for mark, piece in zip(rest[::2], rest[1::2], strict=True):
            is_image = self._media[mark] == "image"
            parts += [self._next_image() if is_image else self._next_video(), piece]
        return [part for part in parts if part]

    def _next_image(self) -> ImageSource:
        if not self._images:
            raise ValueError("it has more places for images than images")
        return self._images.pop(0)

    def _next_video(self) -> VideoSource:
        if not self._videos:
            raise ValueError("it has more places for videos than videos")
        return self._videos.pop(0)


def _listed(record: dict[str, Any], key: str) -> list[Any]:
    given = record.get(f"{key}s") or record.get(key) or []
    return [each for each in (given if isinstance(given, list) else [given]) if each is not None]
