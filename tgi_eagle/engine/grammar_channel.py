"""Messages between the shard and a grammar worker, over a Unix socket."""

import socket
import struct
from enum import IntEnum
from multiprocessing.connection import wait
from typing import NamedTuple

_HEADER = struct.Struct("=BI")  # the kind, and the length of the body


class Kind(IntEnum):
    # From the shard. A body is a JSON list: the seconds allowed, then the arguments.
    LOAD = 0  # a tokenizer
    COMPILE = 1
    ADVANCE = 2
    FORK = 3  # comes with the socket that the new process is to serve
    # From a worker.
    READY = 4  # for a grammar, with its bytes of memory as text, and before its first mask
    MASK = 5  # a bit for each token
    REFUSAL = 6  # with its cause
    SIZE = 7  # its private bytes of memory as text, before a mask, if they may have grown


class Message(NamedTuple):
    kind: Kind
    body: bytearray
    fds: list[int]


class Channel:
    """Raises OSError if the other end has gone, or if it outlasts the socket's timeout."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end

    def send(self, kind: Kind, body: bytes = b"") -> None:
        self.socket.sendall(_HEADER.pack(kind, len(body)) + body)

    def send_fork(self, end: socket.socket) -> None:
        """One system call, so that threads need no lock."""
        socket.send_fds(self.socket, [_HEADER.pack(Kind.FORK, 0)], [end.fileno()])

    def receive(self) -> Message:
        start, fds, _, _ = socket.recv_fds(self.socket, _HEADER.size, maxfds=1)
        kind, length = _HEADER.unpack(start + self._read(_HEADER.size - len(start)))
        return Message(Kind(kind), self._read(length), fds)

    def is_readable(self, within_seconds: float = 0) -> bool:
        return bool(wait([self.socket], timeout=within_seconds))

    def _read(self, length: int) -> bytearray:
        content = bytearray()
        while len(content) < length:
            if not (chunk := self.socket.recv(min(length - len(content), 1 << 18))):
                raise ConnectionResetError
            content += chunk
        return content
