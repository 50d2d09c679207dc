"""Turns a chat into text and images, as transformers' processors do."""

import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

from tgi_eagle.core.chat import AnyImage, Message
from tgi_eagle.core.errors import RequestError, TemplateError, one_line

TEXT_ONLY = "this model takes text only, and the request has an image"


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str | None, image_marker: str | None) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._marker = image_marker  # what the template writes for an image; None: text only

    @property
    def source(self) -> str:
        return self._source or ""

    @property
    def takes_tools(self) -> bool:
        return re.search(r"\btools\b", self.source) is not None

    def render(
        self,
        messages: Sequence[Message[AnyImage]],
        tools: list[Any] | None = None,
        open_answer: bool = True,
    ) -> list[str | AnyImage]:
        """Encode the result without adding special tokens."""
        images = [part for m in messages for part in m.parts if not isinstance(part, str)]
        chat = [{**m.extra, "role": m.role, "content": self._content(m.parts)} for m in messages]
        if not images:
            return [self._apply(open_answer, chat, tools)]
        assert self._marker is not None

        # A marker that the user typed must not be mistaken for the template's.
        disguise = secrets.token_hex(16)
        hidden = json.dumps([chat, tools]).replace(json.dumps(self._marker)[1:-1], disguise)
        texts = self._apply(open_answer, *json.loads(hidden)).split(self._marker)
        if len(texts) != len(images) + 1:
            raise TemplateError(
                f"the model's chat template placed {len(texts) - 1} of the {len(images)} images"
            )
        first, *rest = (text.replace(disguise, self._marker) for text in texts)
        return [first, *(part for pair in zip(images, rest, strict=True) for part in pair)]

    def _content(self, parts: list[Any]) -> str | list[dict[str, str]]:
        if self._marker is not None:
            return [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                for part in parts
            ]
        if not all(isinstance(part, str) for part in parts):
            raise RequestError(TEXT_ONLY)
        return "".join(parts)

    def _apply(self, open_answer: bool, chat: list[dict[str, Any]], tools: list[Any] | None) -> str:
        if self._source is None:
            raise TemplateError("this model has no chat template")
        try:
            text: str = self._tokenizer.apply_chat_template(
                chat,
                tools=tools,
                chat_template=self._source,
                add_generation_prompt=open_answer,
                tokenize=False,
            )
        except Exception as error:  # templates are programs, and raise what they like
            raise TemplateError(f"the chat template failed: {one_line(error)}") from error
        return text
