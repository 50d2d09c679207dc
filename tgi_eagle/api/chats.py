"""Chat messages as callers write them: parts, turns, or OpenAI's dicts."""

import inspect
import os.path
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import ExifTags, Image

from tgi_eagle.core.errors import RequestError, one_line
from tgi_eagle.core.files import read_file
from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.dataset.image_source import find_image
from tgi_eagle.inputs.dataset.video_source import VideoSource, find_video, read_sampling, video_of
from tgi_eagle.inputs.image_files import has_image_suffix
from tgi_eagle.inputs.video import Video
from tgi_eagle.inputs.video_files import has_video_header, has_video_suffix, read_video_file

Part = str | bytes | Path | Image.Image  # text; an image's or video's file; an image
Content = Part | Mapping[str, Any] | Sequence[Part | Mapping[str, Any]]

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_MESSAGE_KEYS = ("role", "content", "name")


@dataclass(frozen=True)
class Turn:
    role: Literal["system", "user", "assistant"]
    content: Content

    def __post_init__(self) -> None:
        if self.role not in ("system", "user", "assistant"):
            raise RequestError(f"`role` must be system, user or assistant, not {self.role!r}")


Chat = Content | Turn | Sequence[Turn | Mapping[str, Any]]  # content is one turn of the user


def read_chat(chat: Chat) -> list[Message[bytes | Video]]:
    items = _listed(chat)
    if not any(map(role_of, items)):
        return [Message("user", _read_content(items))]
    if not all(map(role_of, items)):
        raise RequestError("a chat must be all messages, each with a `role`, or all parts of one")
    return [_read_message(item) for item in items]


def role_of(item: object) -> object:
    """None for all but a single message."""
    if isinstance(item, Turn):
        return item.role
    return item.get("role") if isinstance(item, Mapping) else None


def _read_message(message: Turn | Mapping[str, Any]) -> Message[bytes | Video]:
    if isinstance(message, Turn):
        return Message(message.role, _read_content(message.content))
    # OpenAI's client fills the fields that a message does not use with None or [].
    for key, value in message.items():
        if key not in _MESSAGE_KEYS and value:
            raise RequestError(f"a message's `{key}` is not supported")
    if message.get("content") is None:
        raise RequestError("a message needs `content`")
    role: Any = "system" if message["role"] == "developer" else message["role"]
    turn = Turn(role, message["content"])
    extra = {"name": str(message["name"])} if message.get("name") else {}
    return Message(turn.role, _read_content(turn.content), extra)


def _read_content(content: Content) -> list[str | bytes | Video]:
    return [_read_part(part) for part in _listed(content)]


def _read_part(part: object) -> str | bytes | Video:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return _checked_text(text)
        case Path() if has_video_suffix(part.name):
            return Video(read_video_file(part))
        case bytes() | Path() | Image.Image():
            content = _read_image(part)
            return Video(content) if has_video_header(content) else content
        case Mapping() if part.get("type") in ("video", "video_url"):
            return _read_video(part)
        case Video():  # as a data file's row gives it
            return part
        case (
            {"type": "image_url", "image_url": image}  # OpenAI's
            | {"type": "image_pil", "image_pil": image}  # vLLM's
            | {"type": "image", "image": image}  # and transformers' three
            | {"type": "image", "path": image}
            | {"type": "image", "url": image}
        ):
            return _read_image(image)
        case Mapping():
            raise RequestError(
                'a dict must be a message with a "role", {"type": "text", "text": ...}, '
                '{"type": "image_url", "image_url": ...} or {"type": "video", "video": ...}; '
                f"this one has the keys {list(part)}"
            )
    raise RequestError(
        f"a part must be text, bytes, a Path, a PIL image or a dict, not {type(part).__name__}"
    )


def _checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeError as error:
        raise RequestError("the text is not valid Unicode: it has a lone surrogate") from error
    medium = "video" if has_video_suffix(text) else "picture" if has_image_suffix(text) else None
    # Unlike `Path.is_file`, this does not raise for a text that is too long to be a name.
    if medium and os.path.isfile(text):  # noqa: PTH113
        warnings.warn(
            f"{text!r} is sent as text; to send that {medium}, give Path({text!r})",
            stacklevel=_caller_stacklevel(),
        )
    return text


def _caller_stacklevel() -> int:
    """That of the nearest frame outside this package."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    return level


def _read_image(image: object) -> bytes:
    if isinstance(image, bytes):
        return image
    try:
        if isinstance(image, Path):
            return read_file(image)
        if isinstance(image, Image.Image):
            return _as_png(image)
        return find_image(image, Path()).read()
    except (OSError, ValueError) as error:
        raise RequestError(one_line(error)) from error


def _read_video(part: Mapping[Any, Any]) -> Video:
    given = video_of(part)
    content: bytes | tuple[bytes, ...]
    try:
        if isinstance(given, Path):
            content = read_video_file(given)
        elif isinstance(given, list | tuple):
            content = tuple(map(_read_image, given))
        else:
            content = VideoSource(find_video(given, Path())).read().content
        return Video(content, read_sampling(part, lists_frames=isinstance(content, tuple)))
    except (OSError, ValueError) as error:
        raise RequestError(one_line(error)) from error


def _as_png(image: Image.Image) -> bytes:
    """Keeps depth, transparency and orientation, so that it decodes as the image's file would."""
    try:
        image.load()  # first, since a TIFF turns itself upright as it loads
        exif = _orientation_only(image)
        if image.mode.startswith("I;16"):  # in any byte order
            image = Image.fromarray(np.asarray(image).astype(np.uint16))
        elif image.mode not in _PNG_MODES:
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        file = BytesIO()
        image.save(file, "PNG", compress_level=0, exif=exif, icc_profile=None)
    except Exception as error:  # Pillow raises many kinds for damaged and closed images
        raise RequestError(f"a PIL image is damaged or closed: {one_line(error)}") from error
    return file.getvalue()


def _orientation_only(image: Image.Image) -> Image.Exif:
    exif = Image.Exif()
    with suppress(Exception):  # damaged metadata leaves the pixels sound
        orientation = image.getexif()[ExifTags.Base.Orientation]
        if orientation in range(1, 9):
            exif[ExifTags.Base.Orientation] = int(orientation)
    return exif


def _listed(given: object) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]
