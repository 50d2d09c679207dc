"""Whether training should multiply in bfloat16 on a device."""

import logging
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tgi_eagle.train.settings import TrainSettings

logger = logging.getLogger(__name__)

_CPU_FEATURES = ("avx512_bf16", "amx_bf16", "bf16")  # the last is Arm's
_PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm, torch.ops.aten.baddbmm)


def mixed_precision_pays(device: torch.device) -> bool:
    """Only where bfloat16 is multiplied in hardware. Emulation is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features = torch.cpu.get_capabilities()
    has_instructions = any(features.get(name) for name in _CPU_FEATURES)
    # PyTorch's fast products are oneDNN's, which its builds for macOS lack.
    return has_instructions and bool(torch.backends.mkldnn.is_available())


def with_chosen_precision(settings: TrainSettings, device: torch.device) -> TrainSettings:
    """Decides `mixed_precision` if the user has not."""
    pays = mixed_precision_pays(device)
    if settings.mixed_precision and not pays:
        logger.warning(
            "This processor does not multiply bfloat16, so --mixed-precision only slows learning"
        )
    if settings.mixed_precision is None:
        return replace(settings, mixed_precision=pays)
    return settings


def fast_products(settings: TrainSettings, device: torch.device) -> AbstractContextManager[Any]:
    """Without it, one update in bfloat16 can outlast a time limit on a CPU that emulates them."""
    if settings.mixed_precision and not mixed_precision_pays(device):
        return _WidenedProducts()  # type: ignore[no-untyped-call]
    return nullcontext()


class _WidenedProducts(TorchDispatchMode):
    """Multiplies bfloat16 as float32 and rounds the sums, which is what the hardware computes."""

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_product = function.overloadpacket in _PRODUCTS and "out" not in (kwargs or {})
        if not is_product or args[0].dtype != torch.bfloat16:
            return function(*args, **kwargs or {})
        widened = [each.float() if isinstance(each, Tensor) else each for each in args]
        return function(*widened, **kwargs or {}).bfloat16()
