"""The shard's side of decoding a video file.

FFmpeg runs in a process of its own for each file, which can be killed and whose crash is not ours.
"""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from PIL import Image

from tgi_eagle.core.cancellation import raise_if_cancelled
from tgi_eagle.core.deadline import Deadline
from tgi_eagle.core.errors import RequestError
from tgi_eagle.core.semaphore import WeightedSemaphore
from tgi_eagle.inputs.clips import clip
from tgi_eagle.inputs.images import UPRIGHT

MAX_DECODERS = 4

# Run as a script, since this package's imports would double its start-up time.
_WORKER = Path(__file__).with_name("worker.py")
_POLL_SECONDS = 0.05
_decoders = WeightedSemaphore(MAX_DECODERS, exempt=0)


@contextmanager
def decoded_clip(data: bytes) -> Iterator[clip.Clip]:
    with _decoders.hold(1):
        deadline = Deadline.after(clip.MAX_DECODING_SECONDS)
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", str(_WORKER), str(clip.MAX_DECODING_SECONDS)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
            )
        with ours, process:
            try:
                yield _DecodedClip(ours, deadline, data)
            finally:
                process.kill()


class _DecodedClip(clip.Clip):
    is_sampled = False

    def __init__(self, connection: Connection, deadline: Deadline, data: bytes) -> None:
        self._connection = connection
        self._deadline = deadline
        self._send(data)
        header = self._receive_reply()
        self.frames, self.fps = header["frames"], header["fps"]
        self._stored_size: tuple[int, int] = header["width"], header["height"]
        self._transpose = UPRIGHT.get(header["orientation"])
        is_on_its_side = header["orientation"] > 4
        self.width, self.height = self._stored_size[:: -1 if is_on_its_side else 1]

    def read(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        self._send(json.dumps([int(index) for index in indices]).encode())
        for _ in indices:
            stride = self._receive_reply()["stride"]
            frame = Image.frombytes("RGB", self._stored_size, self._receive(), "raw", "RGB", stride)
            yield frame if self._transpose is None else frame.transpose(self._transpose)

    def _send(self, message: bytes) -> None:
        with suppress(OSError):  # if the worker has ended, the next read says so
            self._connection.send_bytes(message)

    def _receive_reply(self) -> dict[str, Any]:
        reply: dict[str, Any] = json.loads(self._receive())
        if "refusal" in reply:
            raise RequestError(reply["refusal"])
        return reply

    def _receive(self) -> bytes:
        with suppress(EOFError, OSError):
            while not self._deadline.has_passed:
                raise_if_cancelled()
                if self._connection.poll(_POLL_SECONDS):
                    return self._connection.recv_bytes()
        if self._deadline.has_passed:
            raise clip.too_slow()
        raise RequestError("its decoder crashed, so it is probably damaged")
