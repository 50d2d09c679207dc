"""Work that runs beside the steps. Without a GPU there are no streams, and it runs at once."""

from collections.abc import Callable

from torch import Tensor


class Launched:
    """A tensor that a side stream may still be computing."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def is_done(self) -> bool:
        """Never waits."""
        return True

    def result(self) -> Tensor:
        """Waits if it must. The caller's stream may then read the tensor, and free it."""
        return self._tensor


class SideStream:
    def launch(self, work: Callable[[], Tensor]) -> Launched:
        """`work` uploads its own inputs, and reads nothing that a step writes or frees."""
        return Launched(work())
