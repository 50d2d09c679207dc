"""Decodes base64 data URIs, in slices that each hold the GIL briefly."""

import base64
import io

MAX_LISTED_FRAMES = 4096  # the most that a shard takes, whatever its flags

_SLICE_CHARACTERS = 1 << 18


class DataUriError(Exception):
    """Says what is wrong with one, as the end of a sentence about it."""


def decode_data_uri(url: str) -> bytes:
    """Its media type is not trusted, so not read."""
    return _decode(url, _payload_start(url), len(url))


def decode_frame_list(url: str) -> tuple[bytes, ...]:
    """Of `data:video/jpeg;base64,FRAME,FRAME`."""
    frames: list[bytes] = []
    start = _payload_start(url)
    while (comma := url.find(",", start)) >= 0:
        frames.append(_decode(url, start, comma))
        start = comma + 1
        if len(frames) == MAX_LISTED_FRAMES:
            raise DataUriError(f"exceeds the limit of {MAX_LISTED_FRAMES:,} listed frames")
    return (*frames, _decode(url, start, len(url)))


def _payload_start(url: str) -> int:
    """Not at the first comma: a browser's recordings have a type such as `codecs=vp8,opus`."""
    header, mark, _ = url[:_SLICE_CHARACTERS].lower().partition(";base64,")
    if not mark:
        raise DataUriError("is a data URI, but not in base64")
    return len(header) + len(mark)


def _decode(url: str, start: int, stop: int) -> bytes:
    content, digits = io.BytesIO(), ""
    try:
        for first in range(start, stop, _SLICE_CHARACTERS):
            digits += "".join(url[first : min(first + _SLICE_CHARACTERS, stop)].split())
            whole = len(digits.partition("=")[0]) // 4 * 4  # padding waits for the end
            content.write(base64.b64decode(digits[:whole], validate=True))
            digits = digits[whole:]
            if len(digits) > 4:
                raise ValueError("there is more after the padding")
        content.write(base64.b64decode(digits, validate=True))
    except ValueError as error:
        raise DataUriError("is not valid base64") from error
    return content.getvalue()
