"""Tells a machine without an NVIDIA GPU from one whose GPU PyTorch cannot use.

PyTorch gives the same answer for both, so this asks the driver itself.
"""

import os
import re
from ctypes import CDLL, byref, c_int
from pathlib import Path
from typing import NamedTuple

import torch

_DEVICE_FOLDER = Path("/dev")
_VERSION_FILE = Path("/proc/driver/nvidia/version")
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
# By CUDA's major version, from NVIDIA's table of minor version compatibility.
_DRIVERS_NEEDED = {12: "525 or newer", 13: "580 or newer"}


class Driver(NamedTuple):
    cuda_version: tuple[int, int]  # the newest that it supports
    status: int  # of `cuInit`; 0 if there is a GPU that works


def driver_fault() -> str | None:
    """Why PyTorch's CUDA cannot run on a GPU that is there, if the driver is to blame."""
    if torch.version.cuda is None or _gpus_are_hidden():
        return None
    driver = _load_driver()
    if driver is None:
        if not has_gpu_device():
            return None
        return (
            "there is an NVIDIA GPU, but the driver's libcuda.so.1 is missing; "
            "install the driver, or start the container with --gpus all"
        )
    if driver.status == _NO_DEVICE or (driver.status and not has_gpu_device()):
        return None
    needed, (major, minor) = int(torch.version.cuda.partition(".")[0]), driver.cuda_version
    if 0 < major < needed:  # a driver that fails may not tell its version
        name = f"NVIDIA driver {release}" if (release := driver_release()) else "the NVIDIA driver"
        wanted = _DRIVERS_NEEDED.get(needed, "a newer one")
        return (
            f"{name} supports CUDA up to {major}.{minor}, and this PyTorch is built for CUDA "
            f"{torch.version.cuda}; update the driver to {wanted}, "
            f"or install a PyTorch for CUDA {major}"
        )
    if driver.status:
        return f"the NVIDIA driver fails with CUDA error {driver.status}; see what nvidia-smi says"
    return None


def has_gpu_device() -> bool:
    """Whether a GPU is meant for us. A container without one still sees the host's driver."""
    return not _gpus_are_hidden() and any(_DEVICE_FOLDER.glob("nvidia[0-9]*"))


def driver_release() -> str | None:
    """Such as 550.54.15."""
    try:
        found = re.search(r"\b\d{3}(\.\d+)+", _VERSION_FILE.read_text())
    except OSError:
        return None
    return found[0] if found else None


def _gpus_are_hidden() -> bool:
    """CUDA stops reading the list at the first entry that is neither a number nor an id."""
    return not re.match(r"\s*(\d|GPU-|MIG-)", os.getenv("CUDA_VISIBLE_DEVICES", "0"))


def _load_driver() -> Driver | None:
    try:
        library = CDLL("libcuda.so.1")
    except OSError:
        return None
    version = c_int()  # 12040 for 12.4
    library.cuDriverGetVersion(byref(version))
    return Driver((version.value // 1000, version.value % 1000 // 10), library.cuInit(0))
