"""Tells video files from pictures, and checks what users give. A GIF counts as a picture here."""

from pathlib import Path

from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.files import read_file
from tgi_eagle.inputs.video import MAX_VIDEO_BYTES

MAX_FPS = 1000.0  # above any camera's usual rate, so it also stands for "every frame"

_SUFFIXES = (".3gp", ".avi", ".m4v", ".mkv", ".mov", ".mp4", ".webm")
_MATROSKA = b"\x1aE\xdf\xa3"
_QUICKTIME_ATOMS = (b"moov", b"mdat", b"wide", b"free")  # old files begin without `ftyp`
# By their start. HEIC, AVIF and some cameras' raw pictures are in MP4's container too.
_VIDEO_BRANDS = (b"iso", b"mp4", b"avc", b"qt", b"M4V", b"3g", b"dash", b"MSNV", b"XAVC")


def has_video_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def has_video_header(content: bytes) -> bool:
    if content[4:8] == b"ftyp":
        return content.startswith(_VIDEO_BRANDS, 8)
    is_avi = content.startswith(b"RIFF") and content[8:12] == b"AVI "  # refused by the decoder
    return is_avi or content.startswith(_MATROSKA) or content[4:8] in _QUICKTIME_ATOMS


def is_rate(fps: object) -> bool:
    return isinstance(fps, int | float) and not isinstance(fps, bool) and 0 < fps <= MAX_FPS


def is_count(frames: object) -> bool:
    """pandas writes 8 as 8.0 in a column that has blanks."""
    if isinstance(frames, bool) or not isinstance(frames, int | float):
        return False
    return 0 < frames < 2**31 and frames % 1 == 0


def check_video_size(path: Path) -> None:
    """So that a film is refused before it fills the memory."""
    if path.is_file() and path.stat().st_size > MAX_VIDEO_BYTES:
        raise ValueError(f"{path} exceeds the limit of {MAX_VIDEO_BYTES:,} bytes for a video")


def read_video_file(path: Path) -> bytes:
    try:
        check_video_size(path)
    except ValueError as error:
        raise SetupError(str(error)) from error
    return read_file(path)
