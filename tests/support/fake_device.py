"""The state of a fake GPU: its memory, the order among its streams, and what the host waits for.

All work runs at once on the CPU. Each stream has a vector clock, which tells whether a real GPU
would have been bound to keep that order.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import torch

DEVICE = torch.device("cuda", 0)


class DeviceError(AssertionError):
    """What would fail on a GPU, or race."""


class Call(NamedTuple):
    kind: str  # "wait", "pageable", "upload", "download", "launch" or "replay"
    caller: str


class Stream(torch.Stream):
    """`record_stream` takes no other type."""

    device = DEVICE
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __new__(cls, gpu, priority=0):
        return super().__new__(cls, "cpu")

    def __init__(self, gpu, priority=0):
        self.gpu, self.priority = gpu, priority
        self.clock = Counter()  # how much of each stream's work comes before this one's next
        self.freed = []  # the last uses, on other streams, of memory that this one may reuse

    def record_event(self):
        return Event(self.gpu, self.clock.copy())

    def wait_stream(self, stream):
        self.clock |= stream.clock


class Event:
    def __init__(self, gpu, clock):
        self._gpu, self._clock, self._was_asked = gpu, clock, False

    def query(self):
        """Done from the second time on, so that callers meet both answers."""
        is_done, self._was_asked = self._was_asked, True
        if is_done:
            self._gpu.finished |= self._clock
        return is_done

    def synchronize(self):
        self._gpu.wait(self._clock)


class Use(NamedTuple):
    stream: Stream
    tick: int


class Block:
    """A storage on the device. It lives as long as that does."""

    def __init__(self, gpu, size):
        self.gpu, self.size, self.stream = gpu, size, gpu.stream
        self.last_use, self.recorded_streams = None, {gpu.stream}

    def __del__(self):
        self.gpu.allocated -= self.size
        if self.last_use and self.last_use.stream not in self.recorded_streams:
            self.stream.freed.append(self.last_use)


class Pinned:
    """A storage in pinned memory."""

    download = None  # the last `Use` that writes to it


class FakeGpu:
    def __init__(self, total_bytes):
        self.total_bytes, self.allocated, self.peak = total_bytes, 0, 0
        self.stream = self.default_stream = Stream(self)
        self.streams = [self.stream]
        self.finished = Counter()  # the work that the host has seen end
        self.captured = None  # during a capture, the blocks that the graph uses
        self.calls = []
        self.errors = []  # kept, since the engine survives a draft's exceptions

    def fail(self, message):
        self.errors.append(f"{message}, in {_caller()}")
        raise DeviceError(self.errors[-1])

    def note(self, kind):
        if self.captured is not None and kind != "launch":
            self.fail(f"a capture cannot hold this {kind}")
        self.calls.append(Call(kind, _caller()))

    def wait(self, clock=None):
        """For an event or else for the current stream."""
        self.note("wait")
        self.finished |= self.stream.clock if clock is None else clock

    def synchronize(self):
        everything = Counter()
        for stream in self.streams:
            everything |= stream.clock
        self.wait(everything)

    def new_stream(self, priority):
        self.streams.append(Stream(self, priority))
        return self.streams[-1]

    @contextmanager
    def on_stream(self, stream):
        outer, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = outer

    def allocate(self, size):
        freed, self.stream.freed = self.stream.freed, []
        if not all(map(self._follows, freed)):
            self.fail("this may reuse memory that another stream still uses")
        if self.allocated + size > self.total_bytes:
            raise torch.OutOfMemoryError(f"the fake GPU has no {size} bytes left")
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        return Block(self, size)

    def run(self, blocks):
        """Queues work on the current stream. Any use of a block is taken for a write."""
        self.stream.clock[self.stream] += 1
        use = Use(self.stream, self.stream.clock[self.stream])
        for block in blocks:
            if block.gpu is not self:
                self.fail("a tensor is left over from another fake GPU")
            if block.last_use and not self._follows(block.last_use):
                self.fail("two streams use a tensor in no fixed order")
            block.last_use = use
        if self.captured is not None:
            self.captured.update(blocks)
        return use

    def check_arrived(self, pinned):
        if (use := pinned.download) and self.finished[use.stream] < use.tick:
            self.fail("the host reads a copy that it has not waited for")

    def _follows(self, use):
        return max(self.stream.clock[use.stream], self.finished[use.stream]) >= use.tick


def _caller():
    """The innermost function that is neither a library's nor a double's."""
    frame = sys._getframe()
    while any(part in frame.f_code.co_filename for part in _NOT_CALLERS) and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_qualname


_NOT_CALLERS = ("/tests/support/", "/site-packages/", "/contextlib.py")
