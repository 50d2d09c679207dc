"""Checks that a hostile request harms nobody else, and leaves nothing behind."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil

from integration.support.asking import chat, streamed_text
from integration.support.processes import wait_until

MIB = 1 << 20
_BUSY_SHARE = 0.1  # of a core


def _family(server):
    router = psutil.Process(server.process.pid)
    return [router, *router.children(recursive=True)]


def _total(server, measure):
    total = 0
    for process in _family(server):
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # it has just ended
            total += measure(process)
    return total


def resident_bytes(server):
    """Of the router, the shard and whatever they have started."""

    def own_bytes(process):
        if server.process.pid in (process.pid, process.ppid()):
            return process.memory_info().rss
        return process.memory_full_info().uss  # forks share most of their pages

    return _total(server, own_bytes)


def is_resting(server):
    def cpu_seconds():
        return _total(server, lambda process: sum(process.cpu_times()[:2]))

    before = cpu_seconds()
    time.sleep(0.5)
    return abs(cpu_seconds() - before) < 0.5 * _BUSY_SHARE


def _bystander_text(server):
    return streamed_text(chat(server, ["bystander"], stream=True))


@contextmanager
def unharmed(server, seconds=60, peak_bytes=1024 * MIB, kept_bytes=200 * MIB):
    """Streams run beside the block. The caps on time and added memory only catch runaways."""
    solo_text, shard_id = _bystander_text(server), server.shard_process.pid
    assert solo_text
    logged = len(server.log.read_text())
    idle_bytes, started, is_over = resident_bytes(server), time.monotonic(), threading.Event()

    def stream():
        texts = [_bystander_text(server)]
        while not is_over.wait(0.1):
            texts.append(_bystander_text(server))
        return texts

    def enforce_caps():
        while not is_over.wait(0.05):
            added, elapsed = resident_bytes(server) - idle_bytes, time.monotonic() - started
            if added > peak_bytes or elapsed > seconds:
                for process in _family(server):
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                raise AssertionError(f"killed with {added // MIB} MiB more, after {elapsed:.0f} s")

    with ThreadPoolExecutor(2) as threads:
        streams, caps = threads.submit(stream), threads.submit(enforce_caps)
        try:
            yield
        finally:
            is_over.set()
            caps.result()
    assert set(streams.result()) == {solo_text}
    assert server.shard_process.pid == shard_id
    wait_until(lambda: is_resting(server) and server.shard.is_idle(), 20)
    wait_until(lambda: resident_bytes(server) - idle_bytes < kept_bytes, 20)
    assert "Traceback" not in server.log.read_text()[logged:]
