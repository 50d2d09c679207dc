"""What the kernels ask of a tensor's layout."""

from torch import Tensor


def dense_rows(rows: Tensor) -> Tensor:
    """`rows`, or a copy if the elements of a row are not next to each other."""
    return rows if rows.stride(-1) == 1 else rows.contiguous()
