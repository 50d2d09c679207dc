"""Turns chats, text and images into the prompts that transformers would build."""

import re
import secrets
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from tgi_eagle.core.chat import AnyImage, Message
from tgi_eagle.core.errors import RequestError, one_line
from tgi_eagle.layers.spec import DecoderSpec
from tgi_eagle.shims.base import Vision
from tgi_eagle.shims.images import decode_image
from tgi_eagle.shims.prompt import PlacedImage, Prompt, PromptImage

# Checked first: a small request could otherwise ask for gigabytes of pixels.
MAX_IMAGES = 64
MAX_CHARACTERS = 2_000_000


class Prompter:
    def __init__(
        self, spec: DecoderSpec, tokenizer: Any, chat_template: str | None, vision: Vision | None
    ) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        self._chat_template = chat_template
        self._vision = vision

    @property
    def takes_images(self) -> bool:
        return self._vision is not None

    def render_chat(self, messages: Sequence[Message[AnyImage]]) -> list[str | AnyImage]:
        """Applies the chat template. Encode the result without adding special tokens."""
        if self._chat_template is None:
            raise RequestError("this model has no chat template")
        images = [part for m in messages for part in m.parts if not isinstance(part, str)]
        if not images:
            return [self._apply_template(messages, {})]

        # A marker that the user typed must not be mistaken for the template's.
        marker, disguise = self._require_vision().marker, secrets.token_hex(16)
        texts = self._apply_template(messages, {marker: disguise}).split(marker)
        if len(texts) != len(images) + 1:
            raise RequestError(
                f"the model's chat template placed {len(texts) - 1} of the {len(images)} images"
            )
        first, *rest = (text.replace(disguise, marker) for text in texts)
        return [first, *(part for pair in zip(images, rest, strict=True) for part in pair)]

    def prepare_image(self, data: bytes, label: str) -> PromptImage:
        vision = self._require_vision()
        try:
            return vision.prepare(decode_image(data))
        except (RequestError, ValueError) as error:
            raise RequestError(f"{label} cannot be used: {one_line(error)}") from error

    def encode(
        self,
        parts: Sequence[str | bytes | PromptImage],
        add_special_tokens: bool,
        truncate: int | None = None,
    ) -> Prompt:
        """Builds a prompt. `truncate` keeps the last tokens, and a leading BOS."""
        if sum(not isinstance(part, str) for part in parts) > MAX_IMAGES:
            raise RequestError(f"the request exceeds the limit of {MAX_IMAGES} images")
        if sum(len(part) for part in parts if isinstance(part, str)) > MAX_CHARACTERS:
            raise RequestError(f"the prompt exceeds the limit of {MAX_CHARACTERS:,} characters")
        images: list[PromptImage] = []
        pieces = [""]  # tokenized apart from each other
        for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
            if is_text:
                first, *rest = self._split_typed_placeholders("".join(map(str, run)))
                pieces[-1] += first
                pieces += rest
                continue
            for part in run:
                assert not isinstance(part, str)
                images.append(self._next_image(part, images))
                pieces[-1] += images[-1].text

        tokens: list[int] = []
        for index, piece in enumerate(pieces):
            special = add_special_tokens and index == 0
            tokens += self._tokenizer.encode(piece, add_special_tokens=special, verbose=False)
        if not tokens:
            raise RequestError("the prompt is empty")
        if max(tokens) >= self._spec.vocab_size:
            unknown = self._tokenizer.convert_ids_to_tokens(max(tokens))
            raise RequestError(f"the model has no embedding for the token {unknown}")
        if truncate is not None and len(tokens) > truncate:
            keep_bos = truncate > 1 and tokens[0] == self._tokenizer.bos_token_id
            tokens = tokens[:keep_bos] + tokens[len(tokens) - truncate + keep_bos :]
        return self._place(tokens, images) if images else Prompt(tokens)

    def _next_image(self, image: bytes | PromptImage, earlier: list[PromptImage]) -> PromptImage:
        if isinstance(image, bytes):
            image = self.prepare_image(image, f"image {len(earlier) + 1}")
        placeholder, context = self._require_vision().placeholder, self._spec.max_positions
        if sum(each.text.count(placeholder) for each in (*earlier, image)) > context:
            raise RequestError(f"the images alone exceed the model's context of {context} tokens")
        return image

    def _require_vision(self) -> Vision:
        if self._vision is None:
            raise RequestError("this model takes text only, and the request has an image")
        return self._vision

    def _apply_template(self, messages: Sequence[Message[Any]], swaps: dict[str, str]) -> str:
        def content(parts: list[Any]) -> Any:
            if self._vision is None:
                return "".join(parts)
            return [
                {"type": "text", "text": swapped(part)}
                if isinstance(part, str)
                else {"type": "image"}
                for part in parts
            ]

        def swapped(text: str) -> str:
            for old, new in swaps.items():
                text = text.replace(old, new)
            return text

        try:
            text: str = self._tokenizer.apply_chat_template(
                [{"role": message.role, "content": content(message.parts)} for message in messages],
                chat_template=self._chat_template,
                add_generation_prompt=True,
                tokenize=False,
            )
        except Exception as error:  # templates are programs, and raise what they like
            raise RequestError(f"the chat template failed: {one_line(error)}") from error
        return text

    def _split_typed_placeholders(self, text: str) -> list[str]:
        """Cuts through each placeholder that a user typed, so that it is read as plain text."""
        if self._vision is None:
            return [text]
        head, tail = self._vision.placeholder[0], self._vision.placeholder[1:]
        return re.split(f"(?<={re.escape(head)})(?={re.escape(tail)})", text)

    def _place(self, tokens: list[int], images: list[PromptImage]) -> Prompt:
        vision = self._require_vision()
        free = [i for i, token in enumerate(tokens) if token == vision.placeholder_id]
        placed: list[PlacedImage] = []
        for number, image in reversed(list(enumerate(images, 1))):  # truncation cuts the front
            count = image.text.count(vision.placeholder)
            if 0 < len(free) < count:
                raise RequestError(f"`truncate` would cut through image {number}")
            if free:
                placed.insert(0, PlacedImage(image, free[-count:]))
                del free[-count:]
        spans = [run for image in placed for run in _runs(image.positions) if vision.bidirectional]
        return Prompt(tokens, placed, vision.rotary_layout(placed), spans)


def _runs(positions: list[int]) -> list[range]:
    groups = (list(run) for _, run in groupby(enumerate(positions), lambda p: p[1] - p[0]))
    return [range(group[0][1], group[-1][1] + 1) for group in groups]
