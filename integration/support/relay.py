"""A port that leads to a server, until a test pulls the plug."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Relay:
    def __init__(self, url):
        self._server = ("127.0.0.1", urlsplit(url).port)
        self._port = 0
        self.connect()
        self.url = f"http://127.0.0.1:{self._port}"

    def connect(self):
        listener = socket.create_server(("127.0.0.1", self._port))
        self._port, self._sockets = listener.getsockname()[1], [listener]
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def close(self):
        """To a client, this is the server's death: connections drop, and new ones are refused."""
        for each in self._sockets:
            with each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._sockets = []

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                ends = [listener.accept()[0], socket.create_connection(self._server)]
                self._sockets += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=_copy, args=pair, daemon=True).start()


def _copy(source, sink):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
