"""Turns a chat into text, images and videos, as transformers' processors do."""

import inspect
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from tgi_eagle.core.errors import RequestError, TemplateError, one_line
from tgi_eagle.inputs.chat import (
    AnyImage,
    Message,
    is_video,
    join_system_text,
    merge_same_role,
    shorten_call_ids,
)
from tgi_eagle.inputs.video_processor import VideoProcessor

TEXT_ONLY = "this model takes text only, and the request has an image"
NO_VIDEO = "this model takes no video, and the request has one"

_CONTROL_TOKENS = ("<tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "[ARGS]")

# transformers takes a template's variables as keywords, so these would steer transformers itself.
# It hands `documents` on unchanged.
_RESERVED_VARIABLES = {
    "messages",
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    *inspect.signature(render_jinja_template).parameters,
} - {"documents", "kwargs"}


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Any,
        source: str | None,
        image_marker: str | None,
        video: VideoProcessor | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._marker = image_marker  # what the template writes for an image; None: text only
        self._video = video

    @property
    def source(self) -> str:
        return self._source or ""

    @property
    def takes_tools(self) -> bool:
        return re.search(r"\btools\b", self.source) is not None

    @cached_property
    def control_tokens(self) -> dict[str, int]:
        """Those that it teaches the model. A grammar must name them by their ids."""
        added = self._tokenizer.get_added_vocab() if self.takes_tools else {}
        return {
            name: added[name] for name in _CONTROL_TOKENS if name in added and name in self.source
        }

    def render(
        self,
        messages: Sequence[Message[AnyImage]],
        tools: list[Any] | None = None,
        open_answer: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> list[str | AnyImage]:
        """Encode the result without adding special tokens.

        `continue_final_message` leaves the last message open, and then no new answer is opened.
        `variables` are a request's `chat_template_kwargs`.
        """
        if reserved := sorted(_RESERVED_VARIABLES.intersection(variables or {})):
            raise RequestError(
                f"`chat_template_kwargs` cannot set `{reserved[0]}`, which is no template variable"
            )
        if continue_final_message and messages and not messages[-1].parts:
            messages = [*messages[:-1], replace(messages[-1], parts=[""])]
        arguments = {
            **(variables or {}),
            "tools": tools,
            "add_generation_prompt": open_answer and not continue_final_message,
            "continue_final_message": continue_final_message,
        }
        remedies = iter((merge_same_role, shorten_call_ids))
        chat = list(messages)
        while True:
            try:
                return self._render(join_system_text(chat), arguments)
            except TemplateError:
                changed = next((new for remedy in remedies if (new := remedy(chat)) != chat), None)
                if changed is None:
                    raise
                chat = changed

    def _render(
        self, messages: list[Message[AnyImage]], arguments: dict[str, Any]
    ) -> list[str | AnyImage]:
        media = [part for m in messages for part in m.parts if not isinstance(part, str)]
        expected = [self._marker_for(part) for part in media]
        chat = [{**m.extra, "role": m.role, "content": self._content(m.parts)} for m in messages]
        if not media:
            return [self._apply(self._source, chat, arguments)]
        source = self._source
        if self._video is not None and any(map(is_video, media)):
            source = self._video.chat_template or source

        # A marker that the user typed must not be mistaken for the template's.
        disguises = {marker: secrets.token_hex(16) for marker in expected}
        hidden = json.dumps([chat, arguments])
        for marker, disguise in disguises.items():
            hidden = hidden.replace(json.dumps(marker)[1:-1], disguise)
        rendered = self._apply(source, *json.loads(hidden))
        pieces = re.split(f"({'|'.join(map(re.escape, disguises))})", rendered)
        texts, placed = pieces[::2], pieces[1::2]
        if placed != expected:
            raise TemplateError(self._misplaced(placed, expected))
        for marker, disguise in disguises.items():
            texts = [text.replace(disguise, marker) for text in texts]
        return [texts[0], *(part for pair in zip(media, texts[1:], strict=True) for part in pair)]

    def _marker_for(self, part: object) -> str:
        if is_video(part):
            if self._video is None:
                raise RequestError(NO_VIDEO)
            return self._video.marker
        if self._marker is None:
            raise RequestError(TEXT_ONLY)
        return self._marker

    def _misplaced(self, placed: list[str], expected: list[str]) -> str:
        for marker in dict.fromkeys(expected):
            if placed.count(marker) != expected.count(marker):
                kind = "images" if marker == self._marker else "videos"
                counts = f"{placed.count(marker)} of the {expected.count(marker)}"
                return f"the model's chat template placed {counts} {kind}"
        return "the model's chat template changed the order of the images and videos"

    def _content(self, parts: list[Any]) -> str | list[dict[str, str]]:
        if self._marker is None:
            return "".join(parts)
        return [template_part(part) for part in parts]

    def _apply(
        self, source: str | None, chat: list[dict[str, Any]], arguments: dict[str, Any]
    ) -> str:
        if source is None:
            raise TemplateError("this model has no chat template")
        try:
            text: str = self._tokenizer.apply_chat_template(
                chat, chat_template=source, tokenize=False, **arguments
            )
        except Exception as error:  # templates are programs, and raise what they like
            # From these words on, transformers quotes the whole chat, which no log may hold.
            cause = one_line(error).partition("Final message to continue:")[0]
            raise TemplateError(f"the chat template failed: {cause}") from error
        return text


def template_part(part: object) -> dict[str, str]:
    """A part of a message, as a vision model's template expects it."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "video" if is_video(part) else "image"}
