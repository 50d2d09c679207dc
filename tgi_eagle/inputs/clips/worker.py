"""The process in which PyAV decodes one video. It imports nothing of ours.

On the socket that is its standard input, it gets the file and answers with a header. Then it gets
the indices of frames, and answers each with its stride and its pixels. Any answer may be a refusal.
"""

import importlib
import json
import pkgutil
import resource
import signal
import struct
import sys
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import av
import psutil

MAX_FRAME_PIXELS = 36_000_000  # 8K
MAX_FRAMES = 1_000_000
MAX_DECODED_PIXELS = 40_000_000_000  # every frame of ten minutes at 1080p and 30 fps
MAX_MEMORY_BYTES = 4 << 30

_DECODERS = "h264,hevc,vp8,vp9,libdav1d,mpeg4,mjpeg,prores,gif,png"
_CONTAINER_OPTIONS = {  # playlists and the like, which name other files, are not among these
    "format_whitelist": "mov,matroska,gif",
    "protocol_whitelist": "none",
    "codec_whitelist": _DECODERS,
}
_PICTURE_BRANDS = ("heic", "heix", "mif1", "avif")  # these files are laid out as MP4 is
_CUT_SHORT = ("File ended prematurely", "partial file")  # FFmpeg logs these, and carries on
_JITTER_SECONDS = 0.1  # a frame this near to its place at the mean rate keeps its index
_THREADS = 2
# EXIF's numbers, by the signs of a display matrix's a, b, c and d.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


class RefusalError(Exception):
    pass


class Entry(NamedTuple):
    """A packet that is shown."""

    pts: int
    duration: int
    needs: range  # the packets to decode for it, from a keyframe to itself


class VideoFile:
    def __init__(self, data: bytes) -> None:
        self._data = data
        with av.logging.Capture() as logs, self._open() as container:
            stream = _video_stream(container)
            self._tick = float(stream.time_base or 0)
            self._entries = _index(container, stream)
            is_cut = any(text in line for *_, line in logs for text in _CUT_SHORT)
            if is_cut and container.duration:  # a live recording states none, and ends anywhere
                raise RefusalError("it is damaged: the file is cut short")
            self.fps = self._mean_rate(float(stream.average_rate or 0))
        first = next(self._decode(self._entries[:1]))
        self.frames, self.width, self.height = len(self._entries), first.width, first.height
        self.orientation = _orientation(first)

    def read(self, indices: list[int]) -> Iterator[av.VideoFrame]:
        for frame in self._decode([self._shown_at(index) for index in indices]):
            yield frame.reformat(self.width, self.height, "rgb24")

    def _open(self) -> av.container.InputContainer:
        try:
            return av.open(
                BytesIO(self._data),
                "r",
                options={"max_pixels": str(MAX_FRAME_PIXELS)},
                container_options=_CONTAINER_OPTIONS,
                metadata_errors="replace",
            )
        except av.FFmpegError as error:
            raise RefusalError("it is not MP4, MOV, WebM, MKV or GIF, or it is damaged") from error

    def _mean_rate(self, stated: float) -> float:
        """The file's own figure, as transformers takes it, unless the frames' times belie it."""
        first, last, count = self._entries[0], self._entries[-1], len(self._entries)
        span = (last.pts - first.pts) * self._tick
        seconds = span + (last.duration * self._tick or span / max(count - 1, 1))
        if stated > 0 and abs(count / stated - seconds) <= _JITTER_SECONDS:
            return stated
        return count / seconds if seconds > 0 else stated or 1.0

    def _shown_at(self, index: int) -> Entry:
        """Processors take frame i to be at `i / fps`, which a variable rate makes untrue."""
        pts = self._entries[0].pts + index / self.fps / self._tick
        if abs(self._entries[index].pts - pts) * self._tick <= _JITTER_SECONDS:
            return self._entries[index]
        return self._entries[bisect_right(self._entries, pts + 0.5, key=lambda e: e.pts) - 1]

    def _decode(self, wanted: list[Entry]) -> Iterator[av.VideoFrame]:
        done = 0
        for entry, frame in zip(wanted, self._decode_needed(wanted), strict=False):
            if frame.pts != entry.pts:
                break
            done += 1
            yield frame
        # With gradual refresh, as in live streams, a keyframe's first followers are not shown.
        rest = [entry._replace(needs=range(entry.needs.stop)) for entry in wanted[done:]]
        for frame in self._decode_needed(rest) if rest else ():
            done += 1
            yield frame
        if done < len(wanted):
            raise RefusalError("it is damaged: some of its frames are missing")

    def _decode_needed(self, wanted: list[Entry]) -> Iterator[av.VideoFrame]:
        """For each entry, the first frame that is no earlier."""
        ends: dict[int, int] = {}  # by keyframe
        for entry in wanted:
            ends[entry.needs.start] = max(ends.get(entry.needs.start, 0), entry.needs.stop)
        needed = {number for start, stop in ends.items() for number in range(start, stop)}
        done = 0
        with self._open() as container:
            stream = _video_stream(container)
            if len(needed) * stream.width * stream.height > MAX_DECODED_PIXELS:
                raise RefusalError(
                    f"its chosen frames need {len(needed):,} to be decoded, which is more than "
                    f"the limit of {MAX_DECODED_PIXELS:,} pixels"
                )
            for frame in _decode_packets(container, stream, needed):
                while frame.pts is not None and frame.pts >= wanted[done].pts:
                    yield frame
                    if (done := done + 1) == len(wanted):
                        return


def _video_stream(container: av.container.InputContainer) -> av.VideoStream:
    if container.metadata.get("major_brand") in _PICTURE_BRANDS:
        raise RefusalError("it is a picture; give it as an image")
    cover = av.stream.Disposition.attached_pic
    streams = [stream for stream in container.streams.video if not stream.disposition & cover]
    if not streams:
        raise RefusalError("it has no video track, or it is damaged")
    stream = streams[0]
    if stream.codec_context is None or stream.codec_context.name not in _DECODERS.split(","):
        name = stream.codec_context.name if stream.codec_context else "unknown"
        raise RefusalError(f"its codec, {name}, is not supported; H.264, HEVC, VP9 and AV1 are")
    if not 0 < stream.width * stream.height <= MAX_FRAME_PIXELS:  # FFmpeg may blank such a size
        raise RefusalError(
            f"its frames exceed the limit of {MAX_FRAME_PIXELS:,} pixels, or it is damaged"
        )
    return stream


def _index(container: av.container.InputContainer, stream: av.VideoStream) -> list[Entry]:
    """In the order of showing. Headers' counts may be absent or wrong, so packets are counted."""
    entries: list[Entry] = []
    keyframes: list[tuple[int, int]] = []  # the last two: pts and number
    for number, packet in enumerate(container.demux(stream)):
        if number > MAX_FRAMES:
            raise RefusalError(f"it has more than the limit of {MAX_FRAMES:,} frames")
        if packet.is_corrupt:
            raise RefusalError("it is damaged: the file is cut short")
        if packet.pts is None or not packet.size:
            continue
        # A GIF's frames are drawn over each other, whatever their flags say.
        if not keyframes or (packet.is_keyframe and stream.codec_context.name != "gif"):
            keyframes = [*keyframes[-1:], (packet.pts, number)]
        # A frame that is shown before its keyframe also rests on the group before.
        starts = [start for pts, start in keyframes if pts <= packet.pts]
        if starts and not packet.is_discard:  # trimming hides frames, and leaves them in the file
            entries.append(Entry(packet.pts, packet.duration or 0, range(starts[-1], number + 1)))
    if not entries:
        raise RefusalError("it has no frames")
    return sorted(entries, key=lambda entry: entry.pts)


def _decode_packets(
    container: av.container.InputContainer, stream: av.VideoStream, needed: set[int]
) -> Iterator[av.VideoFrame]:
    """Each run of needed packets starts at a keyframe."""
    codec = stream.codec_context
    codec.thread_type, codec.thread_count = "AUTO", _THREADS
    codec.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
    for number, packet in enumerate(container.demux(stream)):
        if number in needed and packet.size:
            yield from codec.decode(packet)
            if number + 1 not in needed:
                yield from codec.decode(None)
                codec.flush_buffers()


def _orientation(frame: av.VideoFrame) -> int:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    a, b, _, c, d, *_ = struct.unpack("9i", bytes(matrix))
    a, b, c, d = ((value > 0) - (value < 0) for value in (a, b, c, d))
    return _ORIENTATIONS.get((a, b, c, d), 1)


def confine(seconds: float) -> None:
    for module in pkgutil.walk_packages(av.__path__, "av."):  # PyAV imports some on first use
        if module.name not in ("av.__main__", "av.datasets"):
            importlib.import_module(module.name)
    with suppress(OSError):  # if the machine runs out of memory, Linux ends us before the shard
        Path("/proc/self/oom_score_adj").write_text("1000")
    memory = psutil.Process().memory_info().vms + MAX_MEMORY_BYTES
    with suppress(ValueError):  # a lower limit is already in force
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))  # no file or socket can be opened
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, seconds)  # in case the shard is no longer there to kill us


def serve(connection: Connection) -> None:
    def reply(**fields: object) -> None:
        connection.send_bytes(json.dumps(fields).encode())

    try:
        video = VideoFile(connection.recv_bytes())
        reply(
            frames=video.frames,
            fps=video.fps,
            width=video.width,
            height=video.height,
            orientation=video.orientation,
        )
        for frame in video.read(json.loads(connection.recv_bytes())):
            reply(stride=frame.planes[0].line_size)
            connection.send_bytes(memoryview(frame.planes[0]))
    except RefusalError as error:
        reply(refusal=str(error))
    except MemoryError:
        reply(refusal=f"decoding it takes more than the limit of {MAX_MEMORY_BYTES >> 30} GiB")
    except av.FFmpegError as error:
        reply(refusal=f"it is damaged, or of a kind that is not supported: {error.strerror}")


if __name__ == "__main__":
    av.logging.set_level(av.logging.ERROR)
    confine(float(sys.argv[1]))
    with suppress(EOFError, ConnectionError):
        serve(Connection(0))
