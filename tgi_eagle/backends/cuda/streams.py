"""The side stream on a GPU, whose kernels run beside those of the steps."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from tgi_eagle.backends.streams import Launched, SideStream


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
