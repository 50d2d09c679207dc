"""The input processor: turns text and images into the prompts that transformers would build."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from tgi_eagle.core.cancellation import RequestCancelledError
from tgi_eagle.core.errors import RequestError, one_line
from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.chat_template import TEXT_ONLY, ChatTemplate
from tgi_eagle.inputs.image_cache import ImageCache
from tgi_eagle.inputs.images import decode_image
from tgi_eagle.inputs.prompt import ImageItem, PlacedImage, Prompt
from tgi_eagle.inputs.text_encoder import MAX_CHARACTERS, TextEncoder
from tgi_eagle.inputs.vision import ImageProcessor
from tgi_eagle.layers.spec import DecoderSpec

# Checked first: a small request could otherwise ask for gigabytes of pixels.
MAX_IMAGES = 64


class InputProcessor:
    def __init__(
        self,
        spec: DecoderSpec,
        tokenizer: Any,
        chat_template: str | None,
        vision: ImageProcessor | None,
        image_cache: ImageCache,
    ) -> None:
        self.template = ChatTemplate(tokenizer, chat_template, vision.marker if vision else None)
        self.image_cache = image_cache
        self._spec = spec
        self._text = TextEncoder(tokenizer, spec.vocab_size)
        self._vision = vision

    @property
    def takes_images(self) -> bool:
        return self._vision is not None

    def prepare_image(self, data: bytes, label: str) -> ImageItem:
        vision = self._require_vision()
        try:
            return self.image_cache.get(
                data, lambda: vision.prepare(decode_image(data, vision.resize))
            )
        except RequestCancelledError:
            raise
        except MemoryError as error:
            raise RequestError(f"{label} cannot be used: it does not fit in memory") from error
        except (RequestError, ValueError, ArithmeticError) as error:
            raise RequestError(f"{label} cannot be used: {one_line(error)}") from error

    def encode(
        self,
        parts: Sequence[str | bytes | ImageItem],
        add_special_tokens: bool,
        truncate: int | None = None,
        max_tokens: int | None = None,
    ) -> Prompt:
        """Builds a prompt. `truncate` keeps the last tokens, and a leading BOS.

        A long text far beyond `max_tokens` is refused early. The exact check is the caller's.
        """
        if sum(not isinstance(part, str) for part in parts) > MAX_IMAGES:
            raise RequestError(f"the request exceeds the limit of {MAX_IMAGES} images")
        if sum(len(part) for part in parts if isinstance(part, str)) > MAX_CHARACTERS:
            raise RequestError(f"the prompt exceeds the limit of {MAX_CHARACTERS:,} characters")
        images: list[ImageItem] = []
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

        tokens = self._text.encode(pieces, add_special_tokens, truncate, max_tokens)
        return self._place(tokens, images) if images else Prompt(tokens)

    def encode_chat(
        self,
        messages: Sequence[Message[Any]],
        open_answer: bool = True,
        continue_final_message: bool = False,
    ) -> Prompt:
        """The messages' images are bytes, or have been prepared."""
        parts = self.template.render(
            messages, open_answer=open_answer, continue_final_message=continue_final_message
        )
        return self.encode(parts, add_special_tokens=False)

    def from_token_ids(self, ids: Sequence[int]) -> Prompt:
        """A prompt of exactly these tokens: no BOS is added."""
        tokens, vocab_size = list(ids), self._spec.vocab_size
        if not tokens:
            raise RequestError("the prompt is empty")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < vocab_size:
                raise RequestError(
                    f"token id {token} is outside the model's vocabulary, 0 to {vocab_size - 1}"
                )
        if self._vision is not None and self._vision.placeholder_id in tokens:
            raise RequestError(
                f"token id {self._vision.placeholder_id} is the image placeholder "
                f"{self._vision.placeholder}, and a prompt of token ids carries no image"
            )
        return Prompt(tokens)

    def bidirectional_spans(self, positions: list[int]) -> list[range]:
        """The runs of these placeholders whose rows all see each other."""
        return _runs(positions) if self._vision and self._vision.bidirectional else []

    def _next_image(self, image: bytes | ImageItem, earlier: list[ImageItem]) -> ImageItem:
        if isinstance(image, bytes):
            image = self.prepare_image(image, f"image {len(earlier) + 1}")
        placeholder, context = self._require_vision().placeholder, self._spec.max_positions
        if sum(each.text.count(placeholder) for each in (*earlier, image)) > context:
            raise RequestError(f"the images alone exceed the model's context of {context} tokens")
        return image

    def _require_vision(self) -> ImageProcessor:
        if self._vision is None:
            raise RequestError(TEXT_ONLY)
        return self._vision

    def _split_typed_placeholders(self, text: str) -> list[str]:
        """Cuts through each placeholder that a user typed, so that it is read as plain text."""
        if self._vision is None:
            return [text]
        head, tail = self._vision.placeholder[0], self._vision.placeholder[1:]
        return re.split(f"(?<={re.escape(head)})(?={re.escape(tail)})", text)

    def _place(self, tokens: list[int], images: list[ImageItem]) -> Prompt:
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
        spans = [run for image in placed for run in self.bidirectional_spans(image.positions)]
        return Prompt(tokens, placed, vision.rotary_layout(placed), spans)


def _runs(positions: list[int]) -> list[range]:
    groups = (list(run) for _, run in groupby(enumerate(positions), lambda p: p[1] - p[0]))
    return [range(group[0][1], group[-1][1] + 1) for group in groups]
