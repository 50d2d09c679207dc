"""The input processor: turns text, images and videos into the prompts that transformers builds."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from tgi_eagle.core.cancellation import RequestCancelledError
from tgi_eagle.core.errors import RequestError, one_line
from tgi_eagle.inputs.chat import Message, is_video
from tgi_eagle.inputs.chat_template import NO_VIDEO, TEXT_ONLY, ChatTemplate
from tgi_eagle.inputs.image_cache import ImageCache
from tgi_eagle.inputs.images import decode_image
from tgi_eagle.inputs.prompt import ImageItem, PlacedImage, Prompt
from tgi_eagle.inputs.text_encoder import MAX_CHARACTERS, TextEncoder
from tgi_eagle.inputs.video import Video
from tgi_eagle.inputs.video_preparer import VideoPreparer, video_digest
from tgi_eagle.inputs.vision import ImageProcessor
from tgi_eagle.layers.spec import DecoderSpec

# Checked first: a small request could otherwise ask for gigabytes of pixels.
MAX_IMAGES = 64
MAX_VIDEOS = 8


class InputProcessor:
    def __init__(
        self,
        spec: DecoderSpec,
        tokenizer: Any,
        chat_template: str | None,
        vision: ImageProcessor | None,
        image_cache: ImageCache,
        videos: VideoPreparer | None = None,
    ) -> None:
        video = videos.processor if videos else None
        self.template = ChatTemplate(
            tokenizer, chat_template, vision.marker if vision else None, video
        )
        self.videos = videos
        self.image_cache = image_cache
        self._spec = spec
        self._text = TextEncoder(tokenizer, spec.vocab_size)
        self._vision = vision
        # By token id. In some families, images and videos share one.
        self._placeholders = {
            each.placeholder_id: (kind, each.placeholder)
            for kind, each in (("video", video), ("image", vision))
            if each is not None
        }

    @property
    def takes_images(self) -> bool:
        return self._vision is not None

    @property
    def takes_videos(self) -> bool:
        return self.videos is not None

    def prepare_image(self, data: bytes, label: str) -> ImageItem:
        vision = self._require_vision()
        with _blaming(label):
            return self.image_cache.get(
                data, lambda: vision.prepare(decode_image(data, vision.resize))
            )

    def prepare_video(self, video: Video, label: str, max_tokens: int | None = None) -> ImageItem:
        """It is refused before any frame is decoded if it would exceed `max_tokens`."""
        videos = self._require_videos()
        room = self._spec.max_positions if max_tokens is None else max_tokens
        with _blaming(label):
            video = videos.resolve(video)
            return self.image_cache.get_by_digest(
                video_digest(video), lambda: videos.prepare(video, room)
            )

    def encode(
        self,
        parts: Sequence[str | bytes | Video | ImageItem],
        add_special_tokens: bool,
        truncate: int | None = None,
        max_tokens: int | None = None,
    ) -> Prompt:
        """Builds a prompt. `truncate` keeps the last tokens, and a leading BOS.

        A long text far beyond `max_tokens` is refused early. The exact check is the caller's.
        """
        videos = sum(map(is_video, parts))
        if videos > MAX_VIDEOS:
            raise RequestError(f"the request exceeds the limit of {MAX_VIDEOS} videos")
        if sum(not isinstance(part, str) for part in parts) - videos > MAX_IMAGES:
            raise RequestError(f"the request exceeds the limit of {MAX_IMAGES} images")
        if sum(len(part) for part in parts if isinstance(part, str)) > MAX_CHARACTERS:
            raise RequestError(f"the prompt exceeds the limit of {MAX_CHARACTERS:,} characters")
        room = self._spec.max_positions
        if max_tokens is not None and truncate is None:
            room = min(room, max_tokens)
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
                images.append(self._next_image(part, images, room))
                pieces[-1] += images[-1].text

        tokens = self._text.encode(pieces, add_special_tokens, truncate, max_tokens)
        return self._place(tokens, images) if images else Prompt(tokens)

    def encode_chat(
        self,
        messages: Sequence[Message[Any]],
        open_answer: bool = True,
        continue_final_message: bool = False,
    ) -> Prompt:
        """The messages' images are bytes and their videos `Video`, or they have been prepared."""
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
        for token, (kind, placeholder) in self._placeholders.items():
            if token in tokens:
                raise RequestError(
                    f"token id {token} is the {kind} placeholder {placeholder}, "
                    f"and a prompt of token ids carries no {kind}"
                )
        return Prompt(tokens)

    def bidirectional_spans(self, positions: list[int]) -> list[range]:
        """The runs of these placeholders whose rows all see each other."""
        return _runs(positions) if self._vision and self._vision.bidirectional else []

    def _next_image(
        self, part: bytes | Video | ImageItem, earlier: list[ImageItem], room: int
    ) -> ImageItem:
        """`room` is for the placeholders of all the images and videos."""
        taken, context = sum(map(self._count_placeholders, earlier)), self._spec.max_positions
        if isinstance(part, bytes):
            part = self.prepare_image(part, _label(part, earlier))
        elif isinstance(part, Video):
            part = self.prepare_video(part, _label(part, earlier), max(0, room - taken))
        if taken + self._count_placeholders(part) > context:
            what = "images and videos" if any(map(is_video, (*earlier, part))) else "images"
            raise RequestError(f"the {what} alone exceed the model's context of {context} tokens")
        if sum(each.times[-1] for each in (*earlier, part) if each.times) > context:
            raise RequestError(f"the videos last beyond the model's {context} positions in time")
        return part

    def _count_placeholders(self, image: ImageItem) -> int:
        family = self._require_videos().processor if image.is_video else self._require_vision()
        return image.text.count(family.placeholder)

    def _require_videos(self) -> VideoPreparer:
        if self.videos is None:
            raise RequestError(NO_VIDEO)
        return self.videos

    def _require_vision(self) -> ImageProcessor:
        if self._vision is None:
            raise RequestError(TEXT_ONLY)
        return self._vision

    def _split_typed_placeholders(self, text: str) -> list[str]:
        """Cuts through each placeholder that a user typed, so that it is read as plain text."""
        if self._vision is None:
            return [text]
        cuts = (
            f"(?<={re.escape(placeholder[0])})(?={re.escape(placeholder[1:])})"
            for _, placeholder in self._placeholders.values()
        )
        return re.split("|".join(cuts), text)

    def _place(self, tokens: list[int], images: list[ImageItem]) -> Prompt:
        vision = self._require_vision()
        free = [i for i, token in enumerate(tokens) if token in self._placeholders]
        placed: list[PlacedImage] = []
        for index, image in reversed(list(enumerate(images))):  # truncation cuts the front
            count = self._count_placeholders(image)
            if 0 < len(free) < count:
                raise RequestError(f"`truncate` would cut through {_label(image, images[:index])}")
            if free:
                placed.insert(0, PlacedImage(image, free[-count:]))
                del free[-count:]
        spans = [run for image in placed for run in self.bidirectional_spans(image.positions)]
        return Prompt(tokens, placed, vision.rotary_layout(placed), spans)


@contextmanager
def _blaming(label: str) -> Iterator[None]:
    try:
        yield
    except RequestCancelledError:
        raise
    except MemoryError as error:
        raise RequestError(f"{label} cannot be used: it does not fit in memory") from error
    except (RequestError, ValueError, ArithmeticError) as error:
        raise RequestError(f"{label} cannot be used: {one_line(error)}") from error


def _label(part: object, earlier: list[ImageItem]) -> str:
    """Images and videos are counted apart."""
    number = 1 + sum(each.is_video == is_video(part) for each in earlier)
    return f"{'video' if is_video(part) else 'image'} {number}"


def _runs(positions: list[int]) -> list[range]:
    groups = (list(run) for _, run in groupby(enumerate(positions), lambda p: p[1] - p[0]))
    return [range(group[0][1], group[-1][1] + 1) for group in groups]
