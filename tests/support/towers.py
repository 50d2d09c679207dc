"""A side stream whose work takes time, and a count of what a vision tower asks of a GPU."""

from contextlib import ExitStack
from unittest import mock

import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.gpu import cuda_target
from tgi_eagle.backends.streams import Launched, SideStream
from tgi_eagle.engine.encoder_queue import encode_images
from tgi_eagle.inputs.prompt import PlacedImage, Prompt


class SlowStream(SideStream):
    """A launch is done after so many polls. To ask for its result sooner counts as a wait."""

    def __init__(self, polls):
        self.polls, self.launches, self.waits = polls, 0, 0

    def launch(self, work):
        self.launches += 1
        return _Slow(work(), self)


class _Slow(Launched):
    def __init__(self, tensor, stream):
        super().__init__(tensor)
        self._stream, self._polls = stream, stream.polls

    def is_done(self):
        self._polls -= 1
        return self._polls < 0

    def result(self):
        self._stream.waits += self._polls >= 0
        return super().result()


class _AttentionCalls(TorchDispatchMode):
    """Of any of PyTorch's kernels, or flash-attn's. On a CPU it skips flash's arithmetic."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += "attention" in operator.name() or "attn" in operator.name()
        if operator is torch.ops.aten._flash_attention_forward.default and args[0].is_cpu:
            return torch.zeros(args[0].shape, dtype=args[0].dtype), *[torch.empty(0)] * 4
        return operator(*args, **kwargs or {})


def tower_attention_calls_a_layer(zoo, place="cpu", pictures=1):
    """In Qwen2.5-VL's tower, for 1080p pictures. Only on a GPU do the kernels run."""
    target = cuda_target(zoo, "qwen2_5_vl", place)
    picture = Image.new("RGB", (1932, 1092))  # as the published processor resizes 1920 x 1080
    images = [target.vision.prepare(picture) for _ in range(pictures)]
    prompt = Prompt([], [PlacedImage(image, list(range(69 * 39))) for image in images])
    with ExitStack() as stack:
        if place == "cpu":
            stack.enter_context(mock.patch("triton.runtime.interpreter.InterpretedFunction.run"))
        calls = stack.enter_context(_AttentionCalls())
        encode_images(target, prompt)
    assert not any(image.tiles for image in images)
    return calls.count / target.config.vision_config.depth
