"""Holds an answer to a JSON schema, a regular expression or a Lark grammar, with llguidance.

llguidance can overflow its stack or run away, while it compiles and again at any token. A thread
cannot be stopped and shares its crash, so llguidance runs only in the processes of
`grammar_worker`: one for each grammar, and a fork of that for each answer.
"""

import json
import math
import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections import OrderedDict
from contextlib import suppress
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from tgi_eagle.core.errors import RequestError
from tgi_eagle.engine.grammar_channel import Channel, Kind
from tgi_eagle.loading.target import Target

MAX_GRAMMAR_CHARACTERS = 1_000_000
MAX_GRAMMAR_BYTES = 256 << 20
MAX_ALL_GRAMMARS_BYTES = 1 << 30
MAX_GRAMMAR_SECONDS = 5.0  # to compile it, and again for any one token
MAX_MEAN_TOKEN_SECONDS = 0.25

Notation = Literal["json", "regex", "lark"]

# How long a step may wait for one answer's masks: at once, and for each token in the long run.
_MAX_PAUSE_SECONDS = 0.1
_MEAN_PAUSE_SECONDS = 0.005
_CACHED_GRAMMARS = 32
_CACHED_BYTES = 128 << 20
_START_SECONDS = 60.0
_WORKER_MODULE = "tgi_eagle.engine.grammar_worker"


class _Ledger:
    """The private memory of the workers that descend from one. Safe across threads."""

    def __init__(self) -> None:
        self._sizes: weakref.WeakKeyDictionary[_Worker, int] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def record(self, worker: "_Worker", size: int) -> None:
        """Past the limit, only those above an equal share are refused, so modest ones go on."""
        with self._lock:
            self._sizes[worker] = size
            total, share = sum(self._sizes.values()), MAX_ALL_GRAMMARS_BYTES / len(self._sizes)
            if total > MAX_ALL_GRAMMARS_BYTES and size > share:
                del self._sizes[worker]
                limit = f"{MAX_ALL_GRAMMARS_BYTES >> 20} MiB"
                raise _unusable(f"it needs more than its share of the limit of {limit} for all")


class _Worker:
    """A process, which ends once nothing refers to this."""

    def __init__(self, end: socket.socket, parent: "_Worker | None" = None) -> None:
        end.settimeout(_START_SECONDS)
        self._channel = Channel(end)
        self._parent = parent  # it reaps this process, so it must stay
        self._ledger: _Ledger = _Ledger() if parent is None else parent._ledger
        self._deadline = math.inf
        self._seconds = _START_SECONDS
        weakref.finalize(self, end.close)

    @classmethod
    def start(cls) -> "_Worker":
        ours, theirs = socket.socketpair()
        worker = cls(ours)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", _WORKER_MODULE, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "TOKENIZERS_PARALLELISM": "false"},  # threads do not fork
                start_new_session=True,  # Ctrl-C must not end the answers that are draining
            )
        weakref.finalize(worker, _reap, ours, process)
        return worker

    @property
    def is_alive(self) -> bool:
        """Only for a worker that owes no reply."""
        return not self._channel.is_readable()

    def fork(self) -> "_Worker":
        try:
            ours, theirs = socket.socketpair()
        except OSError as error:
            raise _unusable(f"no process could be started: {error}") from error
        with theirs, suppress(OSError):  # the fork's first reply will tell
            self._channel.send_fork(theirs)
        return _Worker(ours, parent=self)

    def ask(self, kind: Kind, seconds: float, *arguments: object) -> None:
        self._deadline, self._seconds = time.monotonic() + seconds, seconds
        with suppress(OSError):  # the reply will tell
            self._channel.send(kind, json.dumps([seconds, *arguments]).encode())

    def has_replied(self, within_seconds: float) -> bool:
        """Also once its time is up, when `reply` fails."""
        return self._channel.is_readable(within_seconds) or time.monotonic() > self._deadline

    def reply(self) -> bytearray:
        # A reply that was sent in time may be read late.
        self._channel.socket.settimeout(max(self._deadline - time.monotonic(), 1.0))
        try:
            kind, body, _ = self._channel.receive()
            if kind == Kind.SIZE:
                self._ledger.record(self, int(body))
                kind, body, _ = self._channel.receive()
        except OSError:
            raise _unusable(self._cause_of_silence()) from None
        if kind == Kind.REFUSAL:
            raise _unusable(body.decode())
        return body

    def _cause_of_silence(self) -> str:
        if time.monotonic() < self._deadline:
            limit = f"{MAX_GRAMMAR_BYTES >> 20} MiB"
            return f"it is nested too deeply, or needs more memory than the limit of {limit}"
        if self._seconds < MAX_GRAMMAR_SECONDS:
            return f"it takes longer than the limit of {MAX_MEAN_TOKEN_SECONDS:g} seconds a token"
        return f"it takes longer than the limit of {self._seconds:g} seconds"


def _reap(end: socket.socket, process: subprocess.Popen[bytes]) -> None:
    end.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(MAX_GRAMMAR_SECONDS)


class Constraint:
    """A grammar, and how far one answer has got in it."""

    def __init__(self, worker: _Worker, mask: bytearray, eos_token_ids: frozenset[int]) -> None:
        self._worker = worker
        self._mask: bytearray | None = mask  # None while the worker computes it
        self._eos_token_ids = eos_token_ids
        self._seconds_left = MAX_GRAMMAR_SECONDS  # before the answer fails
        self._pause_left = _MAX_PAUSE_SECONDS  # before steps go on without it
        self._missed_at: float | None = None  # when the mask was last found not to be there

    def has_mask(self, within_seconds: float = 0) -> bool:
        """Whether `bitmask` would return at once."""
        if self._mask is not None:
            return True
        started = time.monotonic()
        has_replied = self._worker.has_replied(within_seconds)
        if not has_replied and self._missed_at is not None:
            started = self._missed_at
        self._missed_at = None if has_replied else time.monotonic()
        self._seconds_left = max(0, self._seconds_left - (time.monotonic() - started))
        return has_replied

    def wait_briefly(self) -> bool:
        """As `has_mask`, after as long as the other answers of the step can be made to wait."""
        started = time.monotonic()
        has_mask = self.has_mask(self._pause_left)
        self._pause_left = max(0, self._pause_left - (time.monotonic() - started))
        return has_mask

    def copy(self) -> "Constraint":
        mask = self.bitmask()
        return Constraint(self._worker.fork(), mask, self._eos_token_ids)

    def bitmask(self) -> bytearray:
        """A bit for each token that may come next, the lowest first. It waits for the worker."""
        if self._mask is None:
            self._mask = self._worker.reply()
        return self._mask

    def masked(self, logits: Tensor) -> Tensor:
        """`[vocab_size]`, with minus infinity for each token that may not come next."""
        bits = np.frombuffer(self.bitmask(), dtype=np.uint8)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        return logits.masked_fill(torch.from_numpy(allowed == 0), -math.inf)

    def advance(self, token: int) -> None:
        """Does not wait: the next mask is computed while the model runs."""
        if token not in self._eos_token_ids:
            self.bitmask()
            self._mask = None
            earned = self._seconds_left + MAX_MEAN_TOKEN_SECONDS
            self._seconds_left = min(earned, MAX_GRAMMAR_SECONDS)
            self._pause_left = min(self._pause_left + _MEAN_PAUSE_SECONDS, _MAX_PAUSE_SECONDS)
            self._worker.ask(Kind.ADVANCE, self._seconds_left, token)


class GrammarCompiler:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._first_worker: _Worker | None = None
        self._start_lock, self._cache_lock = threading.Lock(), threading.Lock()
        # Each constraint comes with its bytes of memory.
        self._cache: OrderedDict[tuple[Notation, str], tuple[Constraint, int]] = OrderedDict()

    def compile(self, notation: Notation, source: str) -> Constraint:
        """The result is shared, so an answer advances a copy."""
        if len(source) > MAX_GRAMMAR_CHARACTERS:
            raise _unusable(f"it exceeds the limit of {MAX_GRAMMAR_CHARACTERS:,} characters")
        key = (notation, source)
        with self._cache_lock:
            if (cached := self._cache.get(key)) and cached[0]._worker.is_alive:
                self._cache.move_to_end(key)
                return cached[0]
        worker = self._with_tokenizer().fork()
        worker.ask(Kind.COMPILE, MAX_GRAMMAR_SECONDS, MAX_GRAMMAR_BYTES, notation, source)
        size = int(worker.reply())
        constraint = Constraint(worker, worker.reply(), self._target.eos_token_ids)
        with self._cache_lock:
            self._cache[key] = (constraint, size)
            self._cache.move_to_end(key)
            while len(self._cache) > 1 and self._is_overfull():
                self._cache.popitem(last=False)
        return constraint

    def _is_overfull(self) -> bool:
        total = sum(size for _, size in self._cache.values())
        return len(self._cache) > _CACHED_GRAMMARS or total > _CACHED_BYTES

    def _with_tokenizer(self) -> _Worker:
        """The worker that all others descend from. It starts when the first grammar comes."""
        target = self._target
        with self._start_lock:
            if self._first_worker is None or not self._first_worker.is_alive:
                try:
                    worker = _Worker.start()
                except OSError as error:
                    raise _unusable(f"no process could be started: {error}") from error
                worker.ask(
                    Kind.LOAD,
                    _START_SECONDS,
                    target.tokenizer.backend_tokenizer.to_str(),
                    max(target.spec.vocab_size, len(target.tokenizer)),
                    sorted(target.eos_token_ids),
                )
                worker.reply()
                self._first_worker = worker
            return self._first_worker


def _unusable(cause: str) -> RequestError:
    return RequestError(f"the grammar cannot be used: {cause}")
