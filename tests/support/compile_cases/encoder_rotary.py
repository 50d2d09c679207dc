import torch

from tests.support.compile_cases import meta
from tgi_eagle.backends.base import Rotation
from tgi_eagle.backends.cuda.kernels.encoder_rotary import rotate_queries_and_keys


def usual():
    angles = meta(10_764, 40, dtype=torch.float32)  # Qwen2.5-VL's tower, for 1080p
    rotate_queries_and_keys(meta(10_764, 3, 16, 80), Rotation(angles, angles))
