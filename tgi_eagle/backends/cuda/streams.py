"""A GPU's two streams: one for the steps, and a side stream whose kernels give way to theirs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from tgi_eagle.backends.streams import Launched, SideStream

STEP_PRIORITY = -1  # above the default, which is the lowest that there is


class StepStream:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    @contextmanager
    def entered(self) -> Iterator[None]:
        """In order with the caller's own stream, so that tensors may pass between the two."""
        # Each thread has its own current device, which is where Triton launches.
        with torch.cuda.device(self._device):
            outer = torch.cuda.current_stream()
            self._stream.wait_stream(outer)
            try:
                with torch.cuda.stream(self._stream):
                    yield
            finally:
                outer.wait_stream(self._stream)

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device, STEP_PRIORITY)


class CudaSideStream(SideStream):
    """PyTorch caches freed memory for each stream apart, so this one's adds to the steps'."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def launch(self, work: Callable[[], Tensor]) -> Launched:
        stream = self._stream
        stream.wait_stream(torch.cuda.current_stream(self._device))  # which loaded the weights
        with torch.cuda.stream(stream):
            tensor = work()
        return _InFlight(tensor, stream.record_event())

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)


class _InFlight(Launched):
    def __init__(self, tensor: Tensor, event: torch.cuda.Event | torch.Event) -> None:
        super().__init__(tensor)
        self._event = event

    def is_done(self) -> bool:
        return self._event.query()

    def result(self) -> Tensor:
        self._event.synchronize()
        # Or once it is freed, the next launch could take its memory while the caller still reads.
        self._tensor.record_stream(torch.cuda.current_stream(self._tensor.device))
        return self._tensor
