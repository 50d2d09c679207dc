"""One function's CUDA graphs, one for each padded shape, with the buffers that they all share."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from tgi_eagle.backends.cuda import transfer
from tgi_eagle.backends.cuda.recorder import Recorder, Replay
from tgi_eagle.backends.cuda.transfer import Arrays
from tgi_eagle.core.kv_cache import KVCache

Shape = TypeVar("Shape", bound=Hashable)
Inputs = Mapping[str, Tensor]
Outputs = tuple[Tensor, ...]


class _Graph(NamedTuple):
    replay: Replay
    outputs: Outputs


class Graphs(Generic[Shape]):
    """The function gets the host's arrays, which come in one upload, and tensors from the device.

    In a graph, the heap and those tensors are longer than what was given, and end in stale data.
    Capture the largest shape first, so that the others fit in its memory.
    """

    def __init__(
        self,
        recorder: Recorder,
        packed: Tensor,  # [words], int64, for the arrays
        buffers: Inputs,  # for the tensors
    ) -> None:
        self._recorder = recorder
        self._packed, self._buffers = packed, buffers
        self._views: dict[tuple[str, int], Tensor] = {}  # of the buffers; a few lengths recur
        self._output_buffers: dict[int, Tensor] = {}
        self._graphs: dict[Shape, _Graph] = {}

    def capture(
        self, function: Callable[[Shape, Inputs], Outputs], shape: Shape, arrays: Arrays
    ) -> None:
        """`arrays` are run once, so they should hold only padding.

        `function` is not kept, since a cycle through its owner would keep a dropped KV cache.
        """
        self._copy_in(arrays, {})
        inputs = transfer.unpack(self._packed, arrays) | dict(self._buffers)
        work = partial(function, shape, inputs)
        outputs = self._static_outputs(self._recorder.warm_up(work))

        def work_and_keep() -> None:
            for kept, output in zip(outputs, work(), strict=True):
                kept.copy_(output)

        self._graphs[shape] = _Graph(self._recorder.capture(work_and_keep), outputs)

    def fits(self, arrays: Arrays, tensors: Inputs, spare_words: int) -> bool:
        if transfer.packed_words(arrays) + spare_words > len(self._packed):
            return False
        return all(len(tensor) <= len(self._buffers[name]) for name, tensor in tensors.items())

    def replay(self, shape: Shape, arrays: Arrays, tensors: Inputs) -> Outputs:
        """The outputs last until the next replay of any of these graphs."""
        self._copy_in(arrays, tensors)
        graph = self._graphs[shape]
        graph.replay()
        return graph.outputs

    def _copy_in(self, arrays: Arrays, tensors: Inputs) -> None:
        packed = transfer.pack(arrays, self._packed.device)
        self._packed[: len(packed)].copy_(packed, non_blocking=True)
        for name, tensor in tensors.items():
            if (view := self._views.get((name, len(tensor)))) is None:
                view = self._views[name, len(tensor)] = self._buffers[name][: len(tensor)]
            view.copy_(tensor)

    def _static_outputs(self, examples: Sequence[Tensor]) -> Outputs:
        """Outside the graphs' pool, where any replay could overwrite them."""
        outputs = []
        for index, example in enumerate(examples):
            buffer = self._output_buffers.get(index)
            if buffer is None or len(buffer) < example.numel():
                buffer = self._output_buffers[index] = example.new_empty(example.numel())
            outputs.append(buffer[: example.numel()].view(example.shape))
        return tuple(outputs)


def bucket(size: int, buckets: Iterable[int]) -> int | None:
    """The least that is large enough."""
    return min((each for each in buckets if each >= size), default=None)


def page_table_of(inputs: Inputs, width: int, cache: KVCache, page_size: int) -> Tensor:
    """`[sequences, width]`, from lists of pages that lie end to end in the heap.

    A row runs on into whatever follows, so the heap needs `width` words after the last start.
    """
    table = inputs["heap"].unfold(0, width, 1).index_select(0, inputs["page_starts"])
    return table.clamp_(0, max(1, cache.spare_slot // page_size) - 1)
