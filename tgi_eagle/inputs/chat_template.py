"""Turns a chat into text and images, as transformers' processors do."""

import inspect
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from tgi_eagle.core.errors import RequestError, TemplateError, one_line
from tgi_eagle.inputs.chat import AnyImage, Message, join_system_text, merge_same_role

TEXT_ONLY = "this model takes text only, and the request has an image"

# transformers takes a template's variables as keywords, so these would steer transformers itself.
# It hands `documents` on unchanged.
_RESERVED_VARIABLES = {
    "messages",
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    *inspect.signature(render_jinja_template).parameters,
} - {"documents", "kwargs"}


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
        try:
            return self._render(join_system_text(messages), arguments)
        except TemplateError:
            merged = merge_same_role(messages)
            if len(merged) == len(messages):
                raise
            return self._render(join_system_text(merged), arguments)

    def _render(
        self, messages: list[Message[AnyImage]], arguments: dict[str, Any]
    ) -> list[str | AnyImage]:
        images = [part for m in messages for part in m.parts if not isinstance(part, str)]
        chat = [{**m.extra, "role": m.role, "content": self._content(m.parts)} for m in messages]
        if not images:
            return [self._apply(chat, arguments)]
        assert self._marker is not None

        # A marker that the user typed must not be mistaken for the template's.
        disguise = secrets.token_hex(16)
        hidden = json.dumps([chat, arguments]).replace(json.dumps(self._marker)[1:-1], disguise)
        texts = self._apply(*json.loads(hidden)).split(self._marker)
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

    def _apply(self, chat: list[dict[str, Any]], arguments: dict[str, Any]) -> str:
        if self._source is None:
            raise TemplateError("this model has no chat template")
        try:
            text: str = self._tokenizer.apply_chat_template(
                chat, chat_template=self._source, tokenize=False, **arguments
            )
        except Exception as error:  # templates are programs, and raise what they like
            # From these words on, transformers quotes the whole chat, which no log may hold.
            cause = one_line(error).partition("Final message to continue:")[0]
            raise TemplateError(f"the chat template failed: {cause}") from error
        return text
