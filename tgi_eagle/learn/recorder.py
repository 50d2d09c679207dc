"""Keeps the states of what an engine serves, at little cost to its thread."""

from dataclasses import dataclass

from torch import Tensor

from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.learn.recorder_sample import PendingSample
from tgi_eagle.learn.recorder_window import StateWindow
from tgi_eagle.learn.recorder_writer import SampleWriter
from tgi_eagle.learn.state_cache import StateCache
from tgi_eagle.learn.traffic import LOOKBACK, MAX_ANSWER_TOKENS, TrafficStore
from tgi_eagle.loading.target import Target

MIN_ANSWER_TOKENS = 4  # fewer are not worth their prompt's rows; TGI's health check asks for one
RECORDING_BYTES = 512 << 20  # of the answers under way; further ones are not recorded
CACHE_BYTES = 128 << 20

_CLOSE_SECONDS = 3.0


@dataclass
class _Recording:
    window: StateWindow
    reserved_bytes: int
    answer_start: int  # the logical position at which its next sample's answer begins
    part: int = 0


class TrafficRecorder:
    """A `CommitObserver`. From now until `close`, only its own thread may write to the store."""

    def __init__(self, target: Target, store: TrafficStore) -> None:
        self.aux_layer_ids = (*store.aux_layer_ids, len(target.spec.layers))
        self._backend = target.backend
        self._store = store
        self._row_bytes = 2 * len(self.aux_layer_ids) * target.spec.hidden_size
        self._cache = StateCache(CACHE_BYTES // (self._row_bytes * target.backend.page_size))
        self._recordings: dict[Sequence, _Recording | None] = {}  # None: there was no room
        self._reserved_bytes = 0
        self._writer = SampleWriter(store, target.decoder.final_norm)

    def on_commit(self, sequence: Sequence, start: int, aux: Tensor) -> None:
        if sequence not in self._recordings:
            self._recordings[sequence] = self._begin(sequence)
        if (recording := self._recordings[sequence]) is None:
            return
        window = recording.window
        try:
            window.extend(start, aux)
            while window.stop >= (stop := recording.answer_start + MAX_ANSWER_TOKENS):
                self._submit(sequence, recording, stop)
        except Exception:
            self._release(sequence)  # its rows may be incomplete
            self._recordings[sequence] = None
            raise
        window.drop_before(recording.answer_start - LOOKBACK)

    def on_end(self, sequence: Sequence) -> None:
        """An aborted answer is kept as far as it came. One that failed is not."""
        if sequence not in self._recordings:
            return
        recording = self._release(sequence)
        if sequence.error:
            return
        if recording is not None:
            recording.window.offer_pages()  # for the chat's next turn
            with self._backend.stepping():
                self._submit(sequence, recording, recording.window.stop)
        elif len(sequence.answer) > MIN_ANSWER_TOKENS:
            self._store.count_drop()

    def flush(self, timeout: float | None = None) -> bool:
        """Waits until the answers that have ended are written, and returns whether they are."""
        return self._writer.flush(timeout)

    def close(self) -> None:
        """Writes what is queued, for a few seconds at most. The store stays open."""
        self._writer.close(_CLOSE_SECONDS)

    def _begin(self, sequence: Sequence) -> _Recording | None:
        prompt = len(sequence.prompt.tokens)
        rows = min(prompt, LOOKBACK) + min(sequence.request.max_new_tokens, MAX_ANSWER_TOKENS)
        size = (rows + 2 * self._backend.page_size) * self._row_bytes
        is_full = self._reserved_bytes and self._reserved_bytes + size > RECORDING_BYTES
        if is_full or not self._writer.wants_more:
            return None
        self._reserved_bytes += size
        return _Recording(StateWindow(sequence, self._cache), size, answer_start=prompt)

    def _release(self, sequence: Sequence) -> _Recording | None:
        if (recording := self._recordings.pop(sequence)) is not None:
            self._reserved_bytes -= recording.reserved_bytes
        return recording

    def _submit(self, sequence: Sequence, recording: _Recording, stop: int) -> None:
        window = recording.window
        answer = range(max(recording.answer_start, window.start + 1), stop)
        if len(answer) >= MIN_ANSWER_TOKENS:
            device = self._backend.device
            self._writer.submit(PendingSample.cut(sequence, window, answer, recording.part, device))
        recording.answer_start = stop
        recording.part += 1
