"""The processes in which llguidance runs. They import no torch.

The first holds the tokenizer and only forks. Each of its children compiles one grammar, and forks
again for each answer. A process ends when its socket closes, or when it passes a limit.
"""

import json
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import psutil
from llguidance import LLMatcher, LLTokenizer

from tgi_eagle.core.errors import RequestError, one_line
from tgi_eagle.core.memory import prefer_for_oom_kill
from tgi_eagle.engine.grammar_channel import Channel, Kind
from tgi_eagle.engine.grammar_matcher import build_matcher, check_matcher

_FAULTS_BETWEEN_SIZES = 256  # about a megabyte


class _Worker:
    _tokenizer: LLTokenizer
    _matcher: LLMatcher

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._faults_at_last_size = 0

    def serve(self) -> None:
        """Returns when the shard has closed the socket, or has been sent a refusal."""
        commands: dict[Kind, Callable[..., None]] = {
            Kind.LOAD: self._load,
            Kind.COMPILE: self._compile,
            Kind.ADVANCE: self._advance,
        }
        with suppress(OSError):
            try:
                while True:
                    kind, body, fds = self._channel.receive()
                    if kind != Kind.FORK:
                        commands[kind](*json.loads(body))
                    elif fds:
                        self._fork(Channel(socket.socket(fileno=fds[0])))
            except RequestError as error:
                self._channel.send(Kind.REFUSAL, str(error).encode(errors="replace"))

    def _load(self, seconds: float, tokenizer: str, vocab_size: int, eos_ids: list[int]) -> None:
        try:
            with _killed_after(seconds):
                self._tokenizer = LLTokenizer(tokenizer, n_vocab=vocab_size, eos_token=eos_ids)
        except ValueError as error:
            cause = one_line(error)
            raise RequestError(f"this model's tokenizer is not supported: {cause}") from error
        self._channel.send(Kind.READY)

    def _compile(self, seconds: float, most_bytes: int, notation: str, source: str) -> None:
        before = psutil.Process().memory_info().vms
        _confine(before + most_bytes)
        with _killed_after(seconds):
            self._matcher = build_matcher(self._tokenizer, notation, source)
            mask = self._mask()  # some faults show only here
            self._try_a_token(mask)
        self._channel.send(Kind.READY, b"%d" % (psutil.Process().memory_info().vms - before))
        self._send_mask(mask)

    def _advance(self, seconds: float, token: int) -> None:
        with _killed_after(seconds):
            self._matcher.consume_token(token)
            mask = self._mask()
        self._send_mask(mask)

    def _send_mask(self, mask: bytes) -> None:
        # Measuring is slow, and only a page fault can add to a process's private memory.
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        if faults - self._faults_at_last_size >= _FAULTS_BETWEEN_SIZES:
            self._channel.send(Kind.SIZE, b"%d" % psutil.Process().memory_full_info().uss)
            self._faults_at_last_size = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        self._channel.send(Kind.MASK, mask)

    def _mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        check_matcher(self._matcher)
        return mask

    def _try_a_token(self, mask: bytes) -> None:
        """A lexer that the first mask has exhausted says so only in the second."""
        trial = self._matcher.deep_copy()
        trial.consume_token(int.from_bytes(mask, "little").bit_length() - 1)
        trial.compute_bitmask()
        check_matcher(trial)

    def _fork(self, channel: Channel) -> None:
        with channel.socket:
            try:
                is_child = os.fork() == 0
            except OSError as error:
                with suppress(OSError):
                    channel.send(Kind.REFUSAL, f"no process could be started: {error}".encode())
                return
            if is_child:
                self._serve_as_child(channel)

    def _serve_as_child(self, channel: Channel) -> NoReturn:
        try:
            self._channel.socket.close()
            self._channel, self._faults_at_last_size = channel, 0
            self.serve()
            channel.socket.close()
            os.wait()  # for all children, since SIGCHLD is ignored; orphans might never be reaped
        finally:
            os._exit(0)


def _confine(address_space: int) -> None:
    """Forks inherit all of this."""
    inherited, _ = resource.getrlimit(resource.RLIMIT_AS)
    if inherited == resource.RLIM_INFINITY or address_space < inherited:
        resource.setrlimit(resource.RLIMIT_AS, (address_space, address_space))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    prefer_for_oom_kill()
    with Path(os.devnull).open("w") as nowhere:  # Rust's last words may quote the grammar
        os.dup2(nowhere.fileno(), sys.stderr.fileno())


@contextmanager
def _killed_after(seconds: float) -> Iterator[None]:
    """SIGALRM has no handler, so the kernel ends the process wherever it is."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    _Worker(Channel(socket.socket(fileno=int(sys.argv[1])))).serve()
    # The shard has gone, perhaps killed. A busy descendant would not notice by itself.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
